"""``crswin demo``."""

from pathlib import Path
from typing import Annotated

import typer

from crswin_nnunet.cli import options
from crswin_nnunet.cli.progress import stages
from crswin_nnunet.cli.run import show_run


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder.")] = Path("crswin-demo"),
    device: options.Device = None,
) -> None:
    """Train and score a model on synthetic phantoms, offline, in a minute or two."""
    from crswin_nnunet.workflows.demo import demo as demo_workflow

    with stages() as progress:
        result = demo_workflow(output, device, progress)
    show_run(result)
