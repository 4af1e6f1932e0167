"""From a folder of scans to a trained model and its scores."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crswin_nnunet.brats.datasets import DATASET_JSON, convention_of_dataset, read_dataset_json
from crswin_nnunet.brats.editions import Convention
from crswin_nnunet.brats.filenames import stem_of
from crswin_nnunet.devices import choose_device
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation import Evaluation, choose_protocol, evaluate, get_protocol
from crswin_nnunet.inference import Model
from crswin_nnunet.inference.bundles import trained_folds
from crswin_nnunet.inference.postprocessing import Postprocessing
from crswin_nnunet.inference.postprocessing_files import POSTPROCESSING_JSON, read_postprocessing
from crswin_nnunet.preprocessing.raw_datasets import NIFTI_ENDINGS
from crswin_nnunet.progress import Progress
from crswin_nnunet.workflows.methods import choose_method
from crswin_nnunet.workflows.preparation import import_source, prepare
from crswin_nnunet.workflows.training import TrainedFold, predict_held_out, train_fold, validation_cases
from crswin_nnunet.workflows.tune import TUNING_JSON, Places, recorded_verdict, tune_in
from crswin_nnunet.workflows.workspace import Workspace

_SEEN_BEFORE = (
    "Training started from another model. If that was trained on these validation cases, the scores are too high."
)
_PLAIN_SCORES = (
    "The run's scores are of plain masks, which tuning cannot flatter. tuning/report.html has those with it."
)


@dataclass(frozen=True)
class Run:
    model: Path
    folds: list[TrainedFold]
    evaluation: Evaluation | None  # None if nothing was held out, or the data is not of BraTS
    notes: list[str]


def run(
    source: Path,
    output: Path,
    *,
    network: str | None = None,
    preset: str | None = None,
    configuration: str | None = None,
    folds: Sequence[int | str] = (0,),
    minutes: float | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    labels: str | None = None,
    protocol: str | None = None,
    init: Path | None = None,
    memory_gb: float = 8,
    device: str | None = None,
    notes: Sequence[str] = (),
    progress: Progress = lambda stage, done: None,
) -> Run:
    """Import, plan, preprocess, train, validate and tune in ``output``. Called again, it does only what is left.

    ``source`` is a BraTS download or an nnU-Net raw dataset, and ``notes`` head the report. nnU-Net starts worker
    processes, so a script must call this under ``if __name__ == "__main__":``.
    """
    limits = {"minutes": minutes, "epochs": epochs, "seed": seed}
    settings = {**(settings or {}), **{key: value for key, value in limits.items() if value is not None}}
    if protocol:
        get_protocol(protocol)
    chosen_device, fold_names = choose_device(device), list(dict.fromkeys(map(str, folds)))
    start = Model(init, trained_folds(init), "cpu") if init else None
    method, workspace = choose_method(network, preset, configuration, start), Workspace(output)
    method.check(settings)
    identity = {"labels": labels, "method": str(method), "memory_gb": memory_gb}
    with workspace.opened(source, identity | {"init": str(init.resolve()) if init else None}):
        remarks = [*notes, *import_source(source, workspace, labels, progress), *([_SEEN_BEFORE] if init else [])]
        for fold in fold_names:
            validation_cases(workspace, fold)
        progress("Planning and preprocessing", None)
        prepare(workspace, method, settings, memory_gb, start, chosen_device)
        convention = _scorable_convention(workspace)
        trained = []
        for fold in fold_names:
            trained.append(train_fold(workspace, method, fold, chosen_device, start, progress))
            if convention:
                predict_held_out(workspace, trained[-1], chosen_device, progress)
        held_out = {name for fold in trained for name in fold.validation_cases}
        tuned = _tune(workspace, protocol, convention, progress) if convention else []
        if not (convention and held_out):
            return Run(workspace.model, trained, None, [*remarks, _why_unscored(bool(convention), workspace), *tuned])
    progress("Scoring", None)
    evaluation = evaluate(
        workspace.validation,
        workspace.raw / "labelsTr",
        output,
        protocol=protocol or _fallback_protocol(held_out, convention),
        cases=held_out,
        overwrite=True,
        scans=workspace.raw / "imagesTr",
        title=f"Validation of {method}, fold {', '.join(fold.name for fold in trained if fold.validation_cases)}",
        notes=[*remarks, *tuned],
    )
    return Run(workspace.model, trained, evaluation, [])


def _tune(workspace: Workspace, protocol: str | None, convention: Convention, progress: Progress) -> list[str]:
    """Tune on the masks of all folds so far, unless the model has settings for its weights. Returns what to tell."""
    if not (names := [stem_of(mask) for mask in workspace.validation_masks]):
        return []
    settings = read_postprocessing(workspace.model).settings
    if settings == Postprocessing():  # Even settings that change nothing name their protocol.
        (workspace.model / POSTPROCESSING_JSON).unlink(missing_ok=True)
        if (workspace.tuning / TUNING_JSON).exists():
            shutil.rmtree(workspace.tuning)
        try:
            tuned = tune_in(Places.of_run(workspace), protocol or _fallback_protocol(names, convention), progress)
        except CrswinError as error:  # The model and its scores are of use without it.
            return [f"The model has no post-processing. {error}"]
        settings = tuned.tuning.settings
    verdict = recorded_verdict(workspace.tuning, settings) or f"Post-processing: {settings.describe()}."
    remarks = [verdict, *([_PLAIN_SCORES] if settings.changes else [])]
    if protocol and (wanted := get_protocol(protocol).name) != settings.protocol:  # The user may have chosen them.
        remarks.append(f"The tuning for {settings.protocol} was kept. crswin tune --protocol {wanted} replaces it.")
    return remarks


def _fallback_protocol(names: Collection[str], convention: Convention) -> str | None:
    """None if the names settle the protocol. Where they fit several years, the run still ends with scores."""
    try:
        choose_protocol(names, convention)
    except CrswinError:
        return choose_protocol(names, convention, oldest=True)[0].name
    return None


def _scorable_convention(workspace: Workspace) -> Convention | None:
    dataset_json = read_dataset_json(workspace.raw / DATASET_JSON)
    in_folders = "dataset" not in dataset_json and dataset_json["file_ending"] in NIFTI_ENDINGS
    return convention_of_dataset(dataset_json) if in_folders else None


def _why_unscored(scorable: bool, workspace: Workspace) -> str:
    if scorable:
        return "Every case was trained on, as in the fold 'all', so there is nothing to validate on."
    return (
        "The dataset is not NIfTI files with BraTS labels, so nothing was scored. For nnU-Net's own scores, point its "
        f"three variables to the folders in {workspace.raw.parent.parent} and run nnUNetv2_train with --val."
    )
