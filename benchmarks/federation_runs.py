"""Prepares the cases of ``federation.py`` once, and trains and scores one run on them."""

import contextlib
import functools
import io
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from federation_network import MULTIPLE, RememberingLearner, SmallUNetTrainer
from federation_studies import ALONE, ARMS, CORRUPTED, CORRUPTED_SITE, POOLED, RATE, TOO_LOW, Run, Study
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from crswin_nnunet.brats.sites import read_sites
from crswin_nnunet.federated.agreement import AGREEMENT, agree
from crswin_nnunet.federated.division import by_listing
from crswin_nnunet.federated.embedded import EmbeddedTransport
from crswin_nnunet.federated.local_data import DATASET, LocalData, Split
from crswin_nnunet.federated.loop import federate
from crswin_nnunet.federated.messages import Task
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.federated.site import Site, SiteSpec
from crswin_nnunet.federated.transport import Channel
from crswin_nnunet.files import read_json
from crswin_nnunet.inference import Model
from crswin_nnunet.plans.settings import merged
from crswin_nnunet.preprocessing.splits import split_by_patient
from crswin_nnunet.workflows.federate_settings import federation_settings

_MIXED_UP = "-mixed-up"


@dataclass(frozen=True)
class Cases:
    """All sites read one preprocessed folder, each only its own cases."""

    data: LocalData
    plans: dict[str, Any]
    folder: Path
    sites: dict[str, Split]
    scored: list[str]


class _Share(LocalData):
    def __init__(self, whole: LocalData, split: Split) -> None:
        vars(self).update(vars(whole), cases={name: whole.cases[name] for name in (*split.training, *split.validation)})
        self._split = split

    def split(self, fold: str) -> Split:
        return self._split


def prepare(train: Path, test: Path | None, sites_file: Path, configuration: str, work: Path) -> Cases:
    """Sites train and validate on their fold 0. Without ``test``, their fold 1 is held out and scored."""
    work /= "reported" if test else "held-out"
    data, sites, scored = LocalData(train, work / "train"), {}, []
    for site, names in by_listing(read_sites(sites_file), data.cases, sites_file).items():
        first, second = split_by_patient(names)[:2]
        scored += [] if test else second["val"]
        sites[site] = Split([name for name in first["train"] if name not in scored], first["val"])
    site = Site(SiteSpec(name="all", data=train, work=work / "train"), data)
    settings = federation_settings("dense-unet", configuration=configuration)
    if (work / AGREEMENT).exists():  # its plan saves taking the fingerprint again
        settings = settings.model_copy(update={"plans": read_json(work / AGREEMENT)["plans"]})
    agreement = agree(settings, Channel(EmbeddedTransport({"all": site.answer}), 3600), work, lambda _: None)
    own = [name for part in list(sites.values())[CORRUPTED_SITE] for name in part]
    for name, other in zip(own, [*own[1:], own[0]], strict=True):  # each scan gets the next patient's mask
        data.cases[name + _MIXED_UP] = data.cases[name]._replace(label=data.cases[other].label)
    if test:
        scored = list(unseen := LocalData(test, work / "test").cases)
        data.cases.update(unseen)
    identifier = data.prepare(agreement.tasks("0")["all"])["configurations"][configuration]["data_identifier"]
    return Cases(data, agreement.plans, data.root / "nnUNet_preprocessed" / DATASET / identifier, sites, scored)


def _learner(data: LocalData, split: Split, task: Task, device: torch.device) -> RememberingLearner:
    return RememberingLearner(task, data, split, device)


def _splits(run: Run, sites: dict[str, Split]) -> dict[str, Split]:
    if run.arm == POOLED:
        return {POOLED: Split([name for split in sites.values() for name in split.training], [])}
    if run.arm.startswith(ALONE):
        return {run.arm: sites[run.arm.removeprefix(ALONE)]}
    if run.condition != CORRUPTED:
        return sites
    site, split = list(sites.items())[CORRUPTED_SITE]
    return sites | {site: Split(*([name + _MIXED_UP for name in part] for part in split))}


def _settings(run: Run, study: Study, cases: Cases, changes: dict[str, Any]) -> Federation:
    arm = ARMS.get(run.arm, ARMS["fedavg"])  # with one site, that is plain training
    rate = RATE / (10 if run.condition == TOO_LOW else 1)
    recipe = {
        "precision": "float32",
        "optimizer": {"learning_rate": rate, "orthogonalize": False, "weight_decay": 0.01},
    }
    budget = {"patches": round(arm.budget * study.patches), "rounds": 10**6, "evaluate_every": 10**6, "memory_gb": 64}
    chosen = merged(arm.federation | budget | {"seed": run.seed, "plans": cases.plans}, changes.get("federation", {}))
    settings = merged(study.sizes | {"dense_unet": recipe}, changes) | {"federation": chosen}
    federation = federation_settings("dense-unet", configuration=study.configuration, settings=settings)
    return federation.model_copy(update={"trainer": SmallUNetTrainer.__name__})


def train_and_score(run: Run, study: Study, cases: Cases, device: str, changes: dict[str, Any]) -> dict[str, Any]:
    began, settings, splits = time.process_time(), _settings(run, study, cases, changes), _splits(run, cases.sites)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        sites = {}
        for index, (name, split) in enumerate(splits.items()):
            spec = SiteSpec(name=name, data=cases.data.source, work=Path(folder, str(index)), device=device)
            sites[name] = Site(spec, share := _Share(cases.data, split))
            sites[name].guard.learner = functools.partial(_learner, share, split)
        transport = EmbeddedTransport({name: site.answer for name, site in sites.items()})
        try:
            outcome = federate(settings, transport, Path(folder, "server"))
        except Exception as error:
            raise RuntimeError([site.log.read_text()[-1500:] for site in sites.values() if site.error]) from error
        trained = time.process_time()
        models = [outcome.model] if outcome.model else [site.spec.work / "model" for site in sites.values()]
        sizes = [1] if outcome.model else [len(split.training) for split in splits.values()]
        dice = np.average([_dice(Model(model, device=device), cases) for model in models], axis=0, weights=sizes)
    rounds = [record.sites for record in outcome.rounds]
    return {
        "dice": dice.mean(),
        "cases": dice.mean(axis=1).round(4).tolist(),
        "patches": sum(record.patches for record in outcome.rounds),
        "steps": sum(site.steps for record in rounds for site in record.values()),
        "failures": [site.failure for record in rounds for site in record.values() if site.failure],
        "seconds": [round(trained - began, 1), round(time.process_time() - trained, 1)],
        "schedule": [{name: [round(x, 3) for x in site.action or ()] for name, site in r.items()} for r in rounds],
    }


@functools.cache
def _loaded(folder: Path, case: str) -> tuple[np.ndarray, np.ndarray]:
    image, labels, _, _ = nnUNetDatasetBlosc2(str(folder), [case]).load_case(case)
    return image[:], labels[0]


@torch.no_grad()
def _logits(model: Model, image: torch.Tensor) -> torch.Tensor:
    """Whole slices or scans in one pass, where tiles and mirroring would take as long as the training."""
    padded = torch.nn.functional.pad(image, [n for edge in image.shape[:0:-1] for n in (0, -edge % MULTIPLE)])
    if len(model.configuration["patch_size"]) == 3:
        logits = model.networks[0](padded[None])[0]
    else:
        logits = torch.cat([model.networks[0](slices) for slices in padded.transpose(0, 1).split(8)]).transpose(0, 1)
    return logits[:, *map(slice, image.shape[1:])]


def _dice(model: Model, cases: Cases) -> np.ndarray:
    """By case and region. A region that is rightly left empty scores 1, as in BraTS."""
    scores = []
    for image, reference in (_loaded(cases.folder, case) for case in cases.scored):
        logits = _logits(model, torch.from_numpy(image).to(model.device)).cpu().numpy()
        mask = np.zeros_like(reference)
        for channel, value in zip(logits, model.outputs.painted or (), strict=True):
            mask[channel > 0] = value
        regions = [(np.isin(mask, values), np.isin(reference, values)) for values in model.outputs.values]
        scores.append([2 * (a & b).sum() / size if (size := a.sum() + b.sum()) else 1 for a, b in regions])
    return np.array(scores)
