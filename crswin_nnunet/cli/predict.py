"""``crswin predict``."""

import gc
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from crswin_nnunet.cli import allocator, options
from crswin_nnunet.cli.display import console, messages
from crswin_nnunet.cli.progress import counting
from crswin_nnunet.errors import CrswinError

if TYPE_CHECKING:
    from crswin_nnunet.brats.cases import Case
    from crswin_nnunet.inference import Predictions

Scan = Annotated[Path | None, typer.Option(metavar="FILE", help="One case's scan, instead of INPUT.")]


def predict(
    model: Annotated[
        list[Path], typer.Option("--model", "-m", help="A bundle or a results folder. Several form an ensemble.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where CASE.nii.gz is written.")],
    source: Annotated[
        Path | None, typer.Argument(metavar="[INPUT]", help="A case's folder, a folder of cases, or an imagesTs.")
    ] = None,
    t1: Scan = None,
    t1ce: Scan = None,
    t2: Scan = None,
    flair: Scan = None,
    name: Annotated[str | None, typer.Option(help="The name of that case. The default comes from its files.")] = None,
    folds: options.Folds = None,
    quality: Annotated[
        str, typer.Option(help="fast; full, with nnU-Net's tiles and mirrorings; or exact, also in its precision.")
    ] = "fast",
    postprocess: Annotated[
        bool | None, typer.Option(help="Apply what crswin tune stored. The default is on, but off for exact.")
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="EDITION", help="The masks' labels, whatever the cases' names show.")
    ] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Write probabilities/CASE.npz.")] = False,
    overlays: Annotated[bool, typer.Option("--overlays", help="Write overlays/CASE.png.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace masks made in another way.")] = False,
    device: options.Device = None,
) -> None:
    """Segment each case, on its own grid and in the labels of its edition. A second run does what is missing."""
    cases = _input(source, {"t1": t1, "t1ce": t1ce, "t2": t2, "flair": flair}, name)
    _start_up(reuse_memory=quality != "fast")
    from crswin_nnunet import inference

    models = [inference.Model(folder, folds, device) for folder in model]
    for one in models:
        console.print(f"Model: {one.folder}, fold {', '.join(one.folds)}, on {one.device}")
    with counting("Predicting") as progress:
        result = inference.predict(
            cases,
            models,
            output,
            quality=quality,
            postprocess=postprocess,
            labels=labels,
            probabilities=probabilities,
            overlays=overlays,
            overwrite=overwrite,
            progress=progress,
        )
    _show(result, output)


def _input(source: Path | None, scans: dict[str, Path | None], name: str | None) -> "Path | list[Case]":
    from crswin_nnunet.brats.cases import case_of_files

    files = {sequence: path for sequence, path in scans.items() if path}
    if source and not (files or name):
        return source
    if files and not source:
        return [case_of_files(files, name)]
    raise CrswinError("Name either INPUT, or one case's files with --t1, --t1ce, --t2, --flair and perhaps --name.")


def _start_up(reuse_memory: bool) -> None:
    """Settings of the whole process, which a command may make and a library may not."""
    if reuse_memory:  # It costs 0.3 GB: a good trade for 64 passes, but not for three over a whole brain.
        allocator.reuse_all_blocks()
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # 1024 kernels would pile up, case by case
        os.environ.setdefault(cache, "128")
    gc.disable()  # importing PyTorch makes a million objects and no garbage
    try:
        import crswin_nnunet.inference.folders  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


def _show(result: "Predictions", output: Path) -> None:
    from crswin_nnunet.brats.cases import describe_problems

    kept = f", and kept {len(result.kept)} from an earlier run" if result.kept else ""
    console.print(f"Wrote {len(result.masks) - len(result.kept)} mask(s) to {output}{kept}")
    for convention, count in sorted(Counter(labels.name for labels in result.conventions.values()).items()):
        console.print(f"  {count} in the {convention} label convention")
    if result.masks:
        console.print(f"Post-processing: {result.postprocessing}")
        console.print(f"Volumes: {output / 'volumes.csv'}")
    if len(result.volumes_ml) == 1:
        (volumes,) = result.volumes_ml.values()
        console.print("  " + ", ".join(f"{region} {ml:.1f} mL" for region, ml in volumes.items()))
    if result.warnings:
        messages.print(f"Warning: check these before you use the masks:\n{describe_problems(result.warnings)}")
    if result.problems:
        raise CrswinError(f"These cases were not predicted:\n{describe_problems(result.problems)}")
