"""From a source folder to preprocessed data and plans, inside an opened workspace."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from crswin_nnunet.brats.datasets import DATASET_JSON, read_dataset_json, sequences_of_dataset
from crswin_nnunet.environment import ctrl_c_put_off, usable_workers
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json, write_json
from crswin_nnunet.inference import Model
from crswin_nnunet.inference.outputs import Outputs
from crswin_nnunet.plans.configure import configure
from crswin_nnunet.plans.planners import make_plans
from crswin_nnunet.plans.settings import KEY, differences
from crswin_nnunet.preprocessing.dataset_import import import_dataset
from crswin_nnunet.preprocessing.fingerprint import CRSwinFingerprintExtractor
from crswin_nnunet.preprocessing.preprocessor import CRSwinPreprocessor
from crswin_nnunet.preprocessing.raw_cases import check_dataset
from crswin_nnunet.preprocessing.raw_datasets import case_files, is_raw_dataset, link_dataset
from crswin_nnunet.preprocessing.splits import SPLITS_JSON
from crswin_nnunet.progress import Progress
from crswin_nnunet.workflows.methods import Method
from crswin_nnunet.workflows.workspace import DATASET, Workspace

_LIMITS = ("epochs", "minutes", "checkpoint_minutes")
_VALIDATION_ITERATIONS = 10  # they only draw nnU-Net's curve: the scores come from whole cases


def import_source(source: Path, workspace: Workspace, labels: str | None, progress: Progress) -> list[str]:
    """Fill the raw folder unless it is there, and return what the user should know about it."""
    if workspace.raw.exists() and workspace.notes.exists():
        return read_json(workspace.notes)
    shutil.rmtree(workspace.raw, ignore_errors=True)  # it holds only links and converted copies
    if is_raw_dataset(source):
        notes = _link(source, workspace, labels)
    else:
        notes = import_dataset(
            source, workspace.raw, labels, progress=lambda n, of: progress("Importing", n / of)
        ).notes
    write_json(workspace.notes, notes)
    return list(notes)


def _link(source: Path, workspace: Workspace, labels: str | None) -> tuple[str, ...]:
    check_dataset(source, read_dataset_json(source / DATASET_JSON), labels)
    link_dataset(source, workspace.raw)
    overlap = any(set(fold["train"]) & set(fold["val"]) for fold in read_json(workspace.raw / SPLITS_JSON))
    return ("Cases that a fold both trains and validates on are left out of its scores.",) if overlap else ()


def prepare(
    workspace: Workspace,
    method: Method,
    settings: Mapping[str, Any],
    memory: float,
    init: Model | None,
    device: torch.device,
) -> None:
    """Plan and preprocess, each unless it is done, and write ``settings`` into the plans."""
    plans_file = workspace.preprocessed / f"{method.plans}.json"
    if not workspace.planned.exists():
        shutil.rmtree(workspace.preprocessed, ignore_errors=True)  # nnU-Net's writes there are not atomic
        with ctrl_c_put_off():
            extractor = CRSwinFingerprintExtractor(DATASET, usable_workers())
        extractor.show_progress_bar = False
        extractor.run()
        if init:
            _adopt_plans(init, workspace, method, plans_file)
        else:
            make_plans(method.planner, plans_file, method.configuration, settings, memory, device)
        configure(plans_file, method.configuration, {"validation_iterations": _VALIDATION_ITERATIONS})
        workspace.planned.touch()
    if any(workspace.results.glob("*/fold_*/checkpoint_*.pth")):
        _refuse_changes(workspace, configure(plans_file, method.configuration, {}), settings)
    configure(plans_file, method.configuration, settings)
    if not (done := workspace.preprocessed / ".preprocessed").exists():
        _preprocess(workspace, plans_file, method.configuration)
        done.touch()


def _preprocess(workspace: Workspace, plans_file: Path, configuration: str) -> None:
    dataset_json = read_json(workspace.raw / DATASET_JSON)
    cases, plans = case_files(workspace.raw, dataset_json), PlansManager(read_json(plans_file))
    CRSwinPreprocessor(False).write(cases, workspace.preprocessed, plans, configuration, dataset_json)
    (references := workspace.preprocessed / "gt_segmentations").mkdir(exist_ok=True)  # for nnUNetv2_train --val
    for name, files in cases.items():
        shutil.copyfile(files.label, references / f"{name}{dataset_json['file_ending']}")


def _of_networks(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if isinstance(value, Mapping)}


def _refuse_changes(workspace: Workspace, current: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """A finished fold would not be trained again, and its old scores would pass for those of the new settings."""
    if changed := differences({key: value for key, value in settings.items() if key not in _LIMITS}, current):
        raise CrswinError(
            f"Training in {workspace.folder} began with other settings: now {'; '.join(changed)}. "
            f"Only {', '.join(_LIMITS)} can change. Choose a new folder."
        )


def _adopt_plans(init: Model, workspace: Workspace, method: Method, plans_file: Path) -> None:
    """Fine-tuning keeps the model's spacing, normalisation, patch and architecture, but not its run settings."""
    dataset_json = read_json(workspace.raw / DATASET_JSON)
    ours = (sequences_of_dataset(dataset_json), list(map(sorted, Outputs.of(dataset_json).meanings)))
    theirs = (init.sequences, list(map(sorted, init.outputs.meanings)))
    if ours != theirs:
        raise CrswinError(
            f"{init.folder} maps {theirs[0]} to the labels {theirs[1]}, but this data has {ours[0]} and {ours[1]}. "
            "To change the outputs, use nnUNetv2_train with -pretrained_weights."
        )
    configuration = init.configuration | {"preprocessor_name": CRSwinPreprocessor.__name__}
    configuration[KEY] = _of_networks(configuration.get(KEY, {}))
    configuration.pop("next_stage", None)
    names = {"dataset_name": DATASET, "plans_name": method.plans, "experiment_planner_used": method.planner}
    write_json(plans_file, init.plans | names | {"configurations": {method.configuration: configuration}})
    for file in workspace.raw.glob("*.json"):
        shutil.copy(file, workspace.preprocessed)
