"""``crswin export``."""

from pathlib import Path
from typing import Annotated

import typer

from crswin_nnunet.cli import options
from crswin_nnunet.cli.display import console, messages


def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A run's model folder, or an nnU-Net results folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder for the bundle.")],
    folds: options.Folds = None,
) -> None:
    """Write a model as a bundle to hand to others: safe to load, and without case ids, paths or host names."""
    from crswin_nnunet import inference

    loaded = inference.Model(model, folds, "cpu")
    inference.export(loaded, output)
    if loaded.postprocessing.warning:
        messages.print(f"Warning: {loaded.postprocessing.warning}", style="yellow")
    console.print(f"Wrote fold {', '.join(loaded.folds)} to {output}")
    console.print(f"Post-processing: {loaded.postprocessing.settings.describe()}")
    console.print(f"Before you share it, add the data's source and licence to {output / 'README.md'}")
