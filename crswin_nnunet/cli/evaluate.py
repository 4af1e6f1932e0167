"""``crswin evaluate``."""

from pathlib import Path
from typing import Annotated

import typer

from crswin_nnunet.cli import scores
from crswin_nnunet.cli.display import console
from crswin_nnunet.cli.progress import counting


def evaluate(
    predictions: Annotated[
        Path, typer.Argument(metavar="PREDICTIONS", help="A folder of masks from any tool, or one.")
    ],
    references: Annotated[
        Path, typer.Argument(metavar="REFERENCES", help="A BraTS download, a folder of masks, or one.")
    ],
    output: scores.Output = None,
    protocol: scores.ProtocolName = None,
    labels: scores.Labels = None,
    prediction_labels: scores.OneSidesLabels = None,
    reference_labels: scores.OneSidesLabels = None,
    only_predicted: scores.OnlyPredicted = False,
    sites: scores.Sites = None,
    scans: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Scans for the overlays, if they are not with the references.")
    ] = None,
    overlays: Annotated[bool, typer.Option(help="Whether the report shows pictures of three patients' scans.")] = True,
    per_case: Annotated[bool, typer.Option("--per-case", help="Also print each case's Dice and HD95.")] = False,
    cross_check: Annotated[
        bool, typer.Option("--cross-check", help="Recompute overlap and pooled HD95 with MedPy; fail on a difference.")
    ] = False,
    overwrite: scores.Overwrite = False,
    workers: scores.Workers = None,
) -> None:
    """Score predictions as the official BraTS tools do. Exits with 1 if a case is missing or unusable."""
    from crswin_nnunet import evaluation

    with counting("Scoring") as progress:
        result = evaluation.evaluate(
            predictions,
            references,
            output,
            protocol=protocol,
            labels=labels,
            prediction_labels=prediction_labels,
            reference_labels=reference_labels,
            only_predicted=only_predicted,
            sites=sites,
            scans=scans,
            overlays=overlays,
            cross_check=cross_check,
            overwrite=overwrite,
            workers=workers,
            progress=progress,
        )
    scores.show_evaluation(result, per_case=per_case)
    if output is None:
        console.print("Add -o DIR for the scores of each case and a report.")
    raise typer.Exit(1 if result.problems else 0)
