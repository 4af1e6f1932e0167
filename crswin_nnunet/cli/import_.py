"""``crswin import``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from crswin_nnunet.cli.display import console, messages
from crswin_nnunet.cli.progress import counting

if TYPE_CHECKING:
    from crswin_nnunet.preprocessing.dataset_import import ImportSummary


def import_(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A BraTS, FeTS or Decathlon download, unpacked.")],
    dataset: Annotated[int, typer.Option(metavar="ID", help="A free nnU-Net dataset ID, up to 999.")],
    labels: Annotated[
        str | None,
        typer.Option(
            metavar="EDITION",
            help="What the label values mean, where names do not show it: 2021, 2023, nnunet, 2024-GLI, 2024-PED, "
            "MEN-RT, or an edition such as 2025-MET.",
        ),
    ] = None,
    sequences: Annotated[
        str | None, typer.Option(metavar="LIST", help="Import only some of t1,t1ce,t2,flair, with commas between.")
    ] = None,
    name: Annotated[str, typer.Option(help="The dataset's folder is DatasetID_NAME.")] = "BraTS",
    copy: Annotated[bool, typer.Option("--copy", help="Copy the scans instead of linking to them.")] = False,
) -> None:
    """Check a BraTS download and turn it into a region-based dataset under nnUNet_raw."""
    from crswin_nnunet.preprocessing.dataset_import import import_dataset
    from crswin_nnunet.preprocessing.raw_datasets import free_dataset_folder

    target = free_dataset_folder(dataset, name)
    with counting("Importing") as progress:
        summary = import_dataset(
            source,
            target,
            labels,
            sequences=sequences.replace(",", " ").split() if sequences else None,
            copy=copy,
            progress=progress,
        )
    _show(summary)
    console.print(
        f"Next: nnUNetv2_plan_and_preprocess -d {dataset} -fpe CRSwinFingerprintExtractor -pl CRSwin2VTPlanner"
    )


def _show(summary: "ImportSummary") -> None:
    read_as = ", ".join(f"{count} as {convention}" for convention, count in sorted(summary.read_as.items()))
    console.print(f"Imported {summary.cases} case(s) of {summary.patients} patient(s) into {summary.folder}")
    console.print(f"  Channels: {', '.join(summary.sequences)}")
    console.print(f"  Labels:   read {read_as}; stored as {summary.convention.name}")
    console.print(f"  Regions:  {', '.join(summary.convention.regions)}")
    if summary.unlabelled:
        console.print(f"  imagesTs: {summary.unlabelled} case(s) without labels")
    for note in summary.notes:
        messages.print(f"Note: {note}", style="yellow")
