"""``crswin compare``."""

from pathlib import Path
from typing import Annotated

import typer

from crswin_nnunet.cli import scores
from crswin_nnunet.cli.display import console
from crswin_nnunet.cli.progress import counting


def compare(
    predictions: Annotated[list[Path], typer.Argument(metavar="PREDICTIONS...", help="Two or more folders of masks.")],
    references: Annotated[Path, typer.Argument(metavar="REFERENCES", help="A BraTS download or a folder of masks.")],
    output: scores.Output = None,
    protocol: scores.ProtocolName = None,
    labels: scores.Labels = None,
    prediction_labels: scores.OneSidesLabels = None,
    reference_labels: scores.OneSidesLabels = None,
    only_predicted: scores.OnlyPredicted = False,
    sites: scores.Sites = None,
    overwrite: scores.Overwrite = False,
    workers: scores.Workers = None,
) -> None:
    """Rank several sets of predictions as BraTS does, and test whether they differ."""
    from crswin_nnunet.evaluation import comparison

    with counting("Scoring") as progress:
        result = comparison.compare(
            predictions,
            references,
            output,
            protocol=protocol,
            reference_labels=reference_labels or labels,
            prediction_labels=prediction_labels or labels,
            only_predicted=only_predicted,
            sites=sites,
            overwrite=overwrite,
            workers=workers,
            progress=progress,
        )
    leader = result.leader
    console.print(f"{len(predictions)} methods on {len(leader.cases)} case(s) under protocol {leader.protocol.name}")
    scores.show_table(comparison.ranking_table(result))
    scores.show_table(comparison.differences_table(result, leader.regions[-1:]))
    console.print("Paired differences, with their 95% bootstrap intervals.")
    scores.show_remarks(result.notes, result.problems)
    if output:
        console.print(f"Report: {output / 'comparison.html'}")
    raise typer.Exit(1 if result.problems else 0)
