"""Trains and validates one fold of a prepared workspace."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

from crswin_nnunet.brats.cases import describe_problems, find_cases
from crswin_nnunet.brats.datasets import DATASET_JSON
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import atomic_file, read_json, remove_partials
from crswin_nnunet.inference import Model, predict
from crswin_nnunet.inference.bundles import CHECKPOINT, PLANS_JSON
from crswin_nnunet.preprocessing.splits import SPLITS_JSON
from crswin_nnunet.progress import Progress
from crswin_nnunet.trainers.base import RunTrainer
from crswin_nnunet.workflows.methods import Method
from crswin_nnunet.workflows.workspace import DATASET, Workspace

ALL = "all"


@dataclass(frozen=True)
class TrainedFold:
    name: str
    steps: int
    minutes: float
    validation_cases: list[str]


def validation_cases(workspace: Workspace, fold: str) -> list[str]:
    splits = read_json(workspace.raw / SPLITS_JSON)
    if fold == ALL:
        return []
    if not fold.isdecimal() or int(fold) >= len(splits):  # nnU-Net would draw a split that ignores patients
        raise CrswinError(f"There is no fold {fold!r}. Choose from 0 to {len(splits) - 1}, or {ALL}.")
    trained = set(splits[int(fold)]["train"])
    return [name for name in splits[int(fold)]["val"] if name not in trained]


def train_fold(
    workspace: Workspace, method: Method, fold: str, device: torch.device, init: Model | None, progress: Progress
) -> TrainedFold:
    """Train from where the fold stands until its budget is spent, and put it into the model folder."""
    number = fold if fold == ALL else int(fold)
    trainer: RunTrainer = get_trainer_from_args(
        DATASET, method.configuration, number, method.trainer, method.plans, True, device
    )
    results, held_out = Path(trainer.output_folder), validation_cases(workspace, fold)
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    if init and not trainer.was_initialized:
        _start_from(init, trainer, fold)
    finished = (results / CHECKPOINT).is_file() and not (results / "checkpoint_latest.pth").exists()
    if not (finished and trainer.budget.spent):
        trainer.on_step = lambda budget: progress(f"Training fold {fold}", budget.progress)
        try:
            trainer.run_training()
        except torch.OutOfMemoryError:
            raise CrswinError("The GPU's memory ran out. Start in a new folder with a smaller --memory.") from None
    _publish(results, workspace.model)
    position = trainer.budget.position
    return TrainedFold(fold, position.step, position.seconds / 60, held_out)


def _start_from(init: Model, trainer: RunTrainer, fold: str) -> None:
    """Take the fold of the same name, which on the same data has not seen this fold's validation cases."""
    trainer.initialize()
    weights = init.weights(fold if fold in init.folds else init.folds[0])
    try:
        trainer.unwrapped_network().load_state_dict(weights)
    except RuntimeError:
        raise CrswinError(
            f"The weights in {init.folder} do not fit this network. Its trainer must be ours or nnU-Net's default, "
            "and --set must leave the architecture alone."
        ) from None


def _publish(results: Path, model: Path) -> None:
    files = (results / CHECKPOINT, results / "progress.png", results.parent / PLANS_JSON, results.parent / DATASET_JSON)
    for file in files:
        target = model / file.relative_to(results.parent)
        remove_partials(target.parent)
        if file.exists():
            with atomic_file(target) as partial:
                shutil.copyfile(file, partial)


def predict_held_out(workspace: Workspace, fold: TrainedFold, device: torch.device, progress: Progress) -> None:
    """Predict the validation cases that these weights have not done yet. Tuning needs plain masks and probabilities."""
    if not (held_out := set(fold.validation_cases)):
        return
    predictions = predict(
        [case for case in find_cases(workspace.raw / "imagesTr").cases if case.name in held_out],
        Model(workspace.model, [fold.name], device.type),
        workspace.validation,
        postprocess=False,
        probabilities=True,
        overwrite=True,
        mixed=True,
        progress=lambda done, total: progress(f"Validating fold {fold.name}", done / total),
    )
    if predictions.problems:
        raise CrswinError(f"The model is trained, but validation failed:\n{describe_problems(predictions.problems)}")
