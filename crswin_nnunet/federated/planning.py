"""One plan for all sites, made by nnU-Net's planner from their summaries."""

import contextlib
import io
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from crswin_nnunet.brats.datasets import DATASET_JSON
from crswin_nnunet.environment import environment, nnunet_variables
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.fingerprints import merge
from crswin_nnunet.federated.local_data import DATASET
from crswin_nnunet.federated.messages import Description, Summary, Task
from crswin_nnunet.federated.models import make_trainer
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.federated.tensors import CPU
from crswin_nnunet.files import write_json
from crswin_nnunet.plans import planners
from crswin_nnunet.plans.configure import configured
from crswin_nnunet.plans.resolve import configuration_of
from crswin_nnunet.plans.settings import RunSettings
from crswin_nnunet.trainers.base import RunTrainer
from crswin_nnunet.trainers.pretrained import load_swin_t

ESTIMATE = "estimated_memory_gb"
_VALIDATION_BATCHES = 4  # a site and round
_ITERATIONS = RunSettings().iterations_per_epoch
_PUBLIC_CASES = 1000  # so many that nnU-Net does not shrink the batch for them


@contextlib.contextmanager
def _without_data() -> Iterator[Path]:
    """nnU-Net's planners and trainers want folders, and print."""
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):  # noqa: SIM117
        with environment(nnunet_variables(Path(root))):
            yield Path(root)


def common_description(summaries: Mapping[str, Summary]) -> Description:
    (first, model), *others = ((site, summary.description) for site, summary in summaries.items())
    for site, description in others:
        if difference := description.difference(model):
            raise CrswinError(
                f"The sites {first} and {site} have different {difference}, so no model is right for both. Make their "
                f"{DATASET_JSON} agree.\n  {first}: {model.as_json()}\n  {site}: {description.as_json()}"
            )
    return model


def make_plans(settings: Federation, summaries: Mapping[str, Summary], description: Description) -> dict[str, Any]:
    plans = settings.plans or _planned(settings, summaries, description)
    configuration = configuration_of(plans, settings.configuration)
    for key in ("inherits_from", "next_stage"):
        configuration.pop(key, None)
    plans = plans | {"dataset_name": DATASET, "configurations": {settings.configuration: configuration}}
    defaults = {"validation_iterations": _VALIDATION_BATCHES, "seed": settings.seed, "minutes": None}
    defaults["epochs"] = settings.rounds  # the planner has left one site's share here
    plans = configured(plans, settings.configuration, defaults | settings.overrides)
    if ESTIMATE in configuration:  # it was made before --set changed the patch or the batch
        final = plans["configurations"][settings.configuration]
        before, after = (math.prod(each["patch_size"]) * each["batch_size"] for each in (configuration, final))
        final[ESTIMATE] = round(configuration[ESTIMATE] * max(1, after / before), 1)
    return plans


def _planned(settings: Federation, summaries: Mapping[str, Summary], description: Description) -> dict[str, Any]:
    if silent := [site for site, summary in summaries.items() if not (summary.fingerprint or settings.fingerprint)]:
        raise CrswinError(f"These sites send no fingerprint: {', '.join(silent)}. Give a plan with --plans.")
    known = [(summary.fingerprint, summary.cases) for summary in summaries.values() if summary.fingerprint]
    fingerprints, cases = zip(
        *([(settings.fingerprint, _PUBLIC_CASES)] if settings.fingerprint else known), strict=True
    )
    nothing = {"dataset": {"none": {"images": ["none"], "label": "none"}}, "numTraining": sum(cases)}
    with _without_data() as root:
        preprocessed = root / "nnUNet_preprocessed" / DATASET
        write_json(root / "nnUNet_raw" / DATASET / DATASET_JSON, description.as_json() | nothing)
        write_json(preprocessed / "dataset_fingerprint.json", merge(fingerprints, cases))
        file, budget = preprocessed / f"{settings.plans_name}.json", _budget_of_a_site(settings, len(summaries))
        device: torch.device | None = CPU
        if all(summary.gpu for summary in summaries.values()):  # A server without a GPU cannot time their steps.
            device = torch.device("cuda") if torch.cuda.is_available() else None
        return planners.make_plans(settings.planner, file, settings.configuration, budget, settings.memory_gb, device)


def _budget_of_a_site(settings: Federation, sites: int) -> dict[str, Any]:
    """The planner slims the network for a short run, and the model moves about as far as one site does."""
    rounds: float = settings.rounds
    if settings.patches:
        rounds = min(rounds, settings.patches / settings.overrides.get("iterations_per_epoch", _ITERATIONS))
    limits = {"epochs": math.ceil(rounds / sites), "minutes": settings.minutes and settings.minutes / sites}
    return settings.overrides | limits


def resolved_plans(task: Task) -> dict[str, Any]:
    """The plans with every setting of the trainer written out, so that no site's own defaults count."""
    with _without_data():
        return make_trainer(task, task.plans, CPU).plans_manager.plans


def server_trainer(task: Task, untrained: bool) -> RunTrainer:
    """A trainer with a network and no data. An ``untrained`` one has the weights that plain training starts from."""
    with _without_data():
        trainer = make_trainer(task, task.plans, CPU)
        trainer.network = trainer.initial_network()
    trainer.print_to_log_file = lambda *_, **__: None  # its log is gone
    if untrained and (source := getattr(getattr(trainer, "recipe", None), "pretrained", None)):
        load_swin_t(trainer.network, source)
    return trainer
