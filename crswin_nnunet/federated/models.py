"""From a task to its trainer, and from the trainer to an ordinary model folder."""

from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from crswin_nnunet.brats.datasets import DATASET_JSON
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.messages import Refusal, Task
from crswin_nnunet.files import atomic_file, read_json, remove_partials, write_json
from crswin_nnunet.inference.bundles import CHECKPOINT, PLANS_JSON
from crswin_nnunet.trainers.base import RunTrainer

_RECORD = "federation.json"


def make_trainer(task: Task, plans: dict[str, Any], device: torch.device) -> RunTrainer:
    """nnU-Net's variables must be set."""
    trainer = recursive_find_trainer_class_by_name(task.trainer)
    if not issubclass(trainer, RunTrainer):
        raise Refusal(f"{task.trainer} is not one of crswin's trainers")
    fold = task.fold if task.fold == "all" else int(task.fold)
    return trainer(plans, task.configuration, fold, task.description.as_json(), device)


def write_model(folder: Path, task: Task, trainer: RunTrainer) -> None:
    """Write what nnU-Net's predictor reads, and nothing more. A model of another run is never replaced."""
    record = {"version": 1, "run": task.run}
    if any(folder.glob("[!.]*")) and not ((folder / _RECORD).exists() and read_json(folder / _RECORD) == record):
        raise CrswinError(f"{folder} holds another model. Move it away, and repeat the command.")
    write_json(folder / _RECORD, record)
    write_json(folder / PLANS_JSON, task.plans)
    write_json(folder / DATASET_JSON, task.description.as_json())
    trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()  # it sets the axes to mirror
    checkpoint = {
        "network_weights": trainer.unwrapped_network().state_dict(),
        "trainer_name": task.trainer,
        "init_args": {"configuration": task.configuration},
        "inference_allowed_mirroring_axes": trainer.inference_allowed_mirroring_axes,
    }
    remove_partials(fold := folder / f"fold_{task.fold}")
    with atomic_file(fold / CHECKPOINT) as partial, partial.open("wb") as file:
        torch.save(checkpoint, file)
