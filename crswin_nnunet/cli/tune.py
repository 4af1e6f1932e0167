"""``crswin tune``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from crswin_nnunet.cli import scores
from crswin_nnunet.cli.display import console
from crswin_nnunet.cli.progress import stages

if TYPE_CHECKING:
    from crswin_nnunet.inference.tuning import Tuning


def tune(
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="A run's folder, an nnU-Net results folder, or a folder of masks.")
    ],
    references: Annotated[
        Path | None, typer.Argument(metavar="[REFERENCES]", help="For a folder of masks, or results that were moved.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option("--model", "-m", metavar="MODEL", help="Store the settings in this model.")
    ] = None,
    protocol: scores.ProtocolName = None,
    output: scores.Output = None,
    labels: scores.Labels = None,
    prediction_labels: scores.OneSidesLabels = None,
    reference_labels: scores.OneSidesLabels = None,
    only_predicted: scores.OnlyPredicted = False,
    masks_only: Annotated[
        bool, typer.Option("--masks-only", help="Read no probabilities; tune no thresholds.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Leave the model as it is.")] = False,
    overwrite: scores.Overwrite = False,
    workers: scores.Workers = None,
) -> None:
    """Choose a model's post-processing on cross-validation predictions, and report its gain on held-out cases."""
    from crswin_nnunet.workflows.tune import tune as tune_workflow

    with stages() as progress:
        tuned = tune_workflow(
            source,
            references,
            model=model,
            protocol=protocol,
            output=output,
            labels=labels,
            prediction_labels=prediction_labels,
            reference_labels=reference_labels,
            only_predicted=only_predicted,
            masks_only=masks_only,
            store=not dry_run,
            overwrite=overwrite,
            workers=workers,
            progress=progress,
        )
    console.print(f"{len(tuned.tuning.plain.cases)} case(s) under protocol {tuned.tuning.plain.protocol.name}")
    _show_gain(tuned.tuning)
    scores.show_remarks([*tuned.notes, tuned.tuning.verdict], [])
    if tuned.output:
        console.print(f"Report: {tuned.output / 'report.html'}")
    if tuned.model:
        console.print(f"Stored in {tuned.model}")
    elif not dry_run:
        console.print("Nothing was stored. Name the model with -m.")


def _show_gain(tuning: "Tuning") -> None:
    from crswin_nnunet.evaluation.columns import title_of
    from crswin_nnunet.evaluation.tables import cell
    from crswin_nnunet.reports.tables import Cell, Table

    regions, sides = tuning.plain.regions, (tuning.plain, tuning.held_out)
    rows = [
        [Cell(title_of(column)), *(cell(column, side.mean(column, region)) for side in sides for region in regions)]
        for column in tuning.plain.protocol.headline
    ]
    groups = [("", 1), ("Plain", len(regions)), ("Tuned on other patients", len(regions))]
    scores.show_table(Table(["Score", *regions * 2], rows, groups))
