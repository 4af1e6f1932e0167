"""``crswin submit``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from crswin_nnunet.cli import options
from crswin_nnunet.cli.display import console, messages
from crswin_nnunet.cli.progress import counting
from crswin_nnunet.cli.run import FoldsCommand

if TYPE_CHECKING:
    from collections.abc import Sequence

    from crswin_nnunet.submission.checking import Checked

submit = typer.Typer(
    help="Archives and containers for BraTS 2020-2026 and FeTS 2022.", no_args_is_help=True, rich_markup_mode=None
)

ChallengeName = Annotated[
    str,
    typer.Option(
        "--challenge",
        metavar="P",
        help="2020, 2021, 2022, fets, 2023-{GLI,MEN,MET,PED,SSA}, 2024-{GLI,MET,PED,SSA,MEN-RT,GoAT}, "
        "2025-{GLI,MEN,MET,PED,SSA,MEN-RT,GoAT} or 2026-{MET,PED,GoAT}.",
    ),
]
Inputs = Annotated[
    Path, typer.Option(metavar="DATA", help="The organisers' download, whose cases are to be handed in.")
]


@submit.command()
def pack(
    predictions: Annotated[Path, typer.Argument(metavar="PREDICTIONS", help="A folder of masks from any tool.")],
    inputs: Inputs,
    challenge: ChallengeName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.zip", help="The archive to write.")],
    labels: Annotated[
        str | None,
        typer.Option(metavar="EDITION", help="What the masks' values mean, if no record or dataset.json says."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an archive that exists.")] = False,
) -> None:
    """Convert the labels, name the files, check them, and write the zip to upload."""
    from crswin_nnunet.submission import packing

    with counting("Packing") as progress:
        checked = packing.pack(
            predictions,
            inputs,
            challenge,
            output,
            labels=labels,
            overwrite=overwrite,
            progress=progress,
        )
    _show(checked, output)


@submit.command()
def check(
    archive: Annotated[Path, typer.Argument(metavar="FILE.zip", help="An archive from any tool.")],
    inputs: Inputs,
    challenge: ChallengeName,
    trust_labels: Annotated[
        bool, typer.Option("--trust-labels", help="Only warn of legal labels that look swapped.")
    ] = False,
) -> None:
    """Check a zip's names, completeness, labels and geometry. Exits with 1 if it has a problem."""
    from crswin_nnunet.submission import checking

    with counting("Checking") as progress:
        checked = checking.check(
            archive,
            inputs,
            challenge,
            trust_labels=trust_labels,
            progress=progress,
        )
    _show(checked, archive)


@submit.command(cls=FoldsCommand)
def container(
    models: Annotated[
        list[Path], typer.Option("--model", "-m", metavar="MODEL", help="As for predict. Several form an ensemble.")
    ],
    challenge: ChallengeName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder.")],
    folds: options.Folds = None,
    quality: Annotated[str, typer.Option(help="As for predict.")] = "fast",
    image: Annotated[str | None, typer.Option(metavar="NAME", help="The name that the image will have.")] = None,
    algorithm: Annotated[str, typer.Option(metavar="ID", help="For 2020, whose masks are named by it.")] = "crswin",
) -> None:
    """Write everything that docker build needs for the challenge's container."""
    from crswin_nnunet.inference import Model
    from crswin_nnunet.submission.container import container as write_context

    loaded = [Model(folder, folds, "cpu") for folder in models]
    context = write_context(loaded, challenge, output, image=image, quality=quality, algorithm=algorithm)
    _warn(context.warnings)
    console.print(f"Build context for {context.challenge.name}: {output}")
    console.print(f"{output / 'README.md'} has the commands to build it and try it.")


def _warn(warnings: "Sequence[str]") -> None:
    for warning in warnings:
        messages.print(f"Warning: {warning}", style="yellow")


def _show(checked: "Checked", archive: Path) -> None:
    from crswin_nnunet.brats.cases import describe_problems

    for note in checked.notes:
        console.print(note)
    _warn(checked.warnings)
    if checked.problems:
        messages.print(f"{archive} has {len(checked.problems)} problem(s):", style="red")
        messages.print(describe_problems(checked.problems), style="red")
        raise typer.Exit(1)
    console.print(
        f"{archive} holds all {checked.cases} case(s), named, labelled and placed as {checked.challenge.name} needs."
    )
