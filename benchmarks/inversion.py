"""The second paper's Table 12, on synthetic phantoms: what an attack recovers under each setting, and at what Dice.

    python benchmarks/inversion.py -o DIR

The attack gets its best case: one step on one small patch, at the first weights. See docs/privacy.md.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from inversion_attack import attack, gradient, psnr
from privacy_runs import kept, planned_for, train_and_score
from torch import Tensor

from crswin_nnunet.brats.editions import SEQUENCES
from crswin_nnunet.brats.volumes import read_scan
from crswin_nnunet.federated.agreement import agree
from crswin_nnunet.federated.embedded import EmbeddedTransport
from crswin_nnunet.federated.planning import server_trainer
from crswin_nnunet.federated.privacy.allowance import UPDATE_SENSITIVITY
from crswin_nnunet.federated.privacy.mechanisms import clipped, noised
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.federated.site import Site, SiteSpec
from crswin_nnunet.federated.transport import Channel
from crswin_nnunet.files import atomic_folder
from crswin_nnunet.plans.settings import merged
from crswin_nnunet.preprocessing.phantoms import write_phantoms
from crswin_nnunet.trainers.base import RunTrainer
from crswin_nnunet.workflows.federate import Sources, make_sites
from crswin_nnunet.workflows.federate_settings import federation_settings

SHAPE, PATCH, SITES, PATIENTS, UNSEEN = (20, 32, 32), (4, 16, 16), 3, 120, 12
ARCHITECTURE = {"depths": [1], "swin_heads": [2], "cswin_heads": [2], "stripe_widths": [1], "detail_widths": []}
MODEL = {
    "patch_size": PATCH,
    "batch_size": 8,
    "iterations_per_epoch": 24,
    "cr_swin2_vt": {
        "architecture": ARCHITECTURE | {"width": 24, "token_size": [4, 4, 4], "window": [1, 4, 4], "output_bias": -1},
        "optimizer": {"learning_rate": 0.01, "orthogonalize": False},
        "vat": {"weight": 0},
        "precision": "float32",
    },
    "federation": {"strategy": "fedavg", "rounds": 10, "seed": 0},
}
SETTINGS = {
    "No defence": {},
    "RL-FedAvg alone": {"strategy": "rl-fedavg"},
    "Secure aggregation": {"privacy": {"secure_aggregation": True}},
    "Updates, noise 0.00001": {"privacy": {"dp": "updates", "noise": 1e-5}},
    "Updates, noise 0.001": {"privacy": {"dp": "updates", "noise": 1e-3}},
    "Updates, epsilon 8": {"privacy": {"dp": "updates", "epsilon": 8}},
    "DP-SGD, epsilon 8": {"privacy": {"epsilon": 8}},
}


def central_patches(cases: list[Path]) -> tuple[Tensor, Tensor]:
    """Images, z-scored inside the brain as for training, and label maps."""
    centre = [slice((length - edge) // 2, (length + edge) // 2) for length, edge in zip(SHAPE, PATCH, strict=True)]
    images, labels = [], []
    for case in cases:
        *scans, mask = (read_scan(case / f"{case.name}_{role}.nii.gz").array for role in (*SEQUENCES, "seg"))
        images.append([((scan - scan[scan > 0].mean()) / scan[scan > 0].std())[*centre] for scan in scans])
        labels.append(mask[None, *centre])
    return torch.from_numpy(np.array(images, np.float32)), torch.from_numpy(np.array(labels, np.int64))


def tissue_means(labels: Tensor, known_images: Tensor, known_labels: Tensor) -> Tensor:
    """What the mask alone gives away: each label painted in its usual brightness."""
    guess = known_images.mean(0).expand(len(labels), -1, -1, -1, -1)
    for label in known_labels.unique():
        inside = known_labels == label
        usual = (known_images * inside).sum((0, 2, 3, 4), keepdim=True) / inside.sum()
        guess = torch.where(labels == label, usual, guess)
    return guess


def first_weights(settings: Federation, spec: SiteSpec) -> RunTrainer:
    with tempfile.TemporaryDirectory() as folder:
        channel = Channel(EmbeddedTransport({spec.name: Site(spec).answer}), 3600)
        trainer = server_trainer(agree(settings, channel, Path(folder), lambda _: None).tasks("0")[spec.name], True)
    trainer.loss = trainer._build_loss()
    return trainer


def observe(true: Tensor, settings: Federation, noise: float) -> Tensor:
    """What leaves a site for this gradient. An update is taken to be as long as the clip norm allows."""
    privacy = settings.privacy
    if privacy.dp == "updates":
        return noised(true * (privacy.clip / true.norm()), noise * UPDATE_SENSITIVITY * privacy.clip)
    return noised(clipped(true, privacy.clip), noise * privacy.clip) if privacy.dp else true


def attack_each(
    trainer: RunTrainer, settings: Federation, noise: float, victims: tuple[Tensor, Tensor, Tensor], steps: int
) -> dict[str, Any]:
    """One victim a site. Under secure aggregation the server has only the mean of their gradients."""
    group, scores, norms = SITES if settings.privacy.secure_aggregation else 1, [], []
    for images, masks, start in zip(*(part.split(group) for part in victims), strict=True):
        observed = observe(gradient(trainer, images, masks), settings, noise)
        scores += attack(trainer, observed, start, masks, images, steps).tolist()
        norms.append(observed.norm().item())
    return {"psnr": scores, "norm": float(np.mean(norms))}


def _decibels(scores: list[float]) -> str:
    return f"{np.mean(scores):.1f} ({min(scores):.1f}-{max(scores):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", "-o", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1000, help="of L-BFGS")
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments = parser.parse_args()
    folder = arguments.output
    for part, count, first in (("train", PATIENTS, 0), ("unseen", UNSEEN, PATIENTS)):
        if not (folder / part).exists():
            with atomic_folder(folder / part) as partial:
                write_phantoms(partial, count, SHAPE, first=first)
    specs = [
        s.model_copy(update={"device": "cpu"}) for s in make_sites(Sources([folder / "train"], split=SITES), folder)
    ]
    model = merged(MODEL, {"federation": {"fingerprint": planned_for(specs[0], {"public_shape": SHAPE})}})
    trainer = first_weights(federation_settings(settings=model), specs[0])
    known = central_patches(sorted((folder / "unseen").iterdir()))
    images, labels = central_patches(sorted((folder / "train").iterdir())[:SITES])
    masks = torch.cat([labels > 0, (labels == 1) | (labels == 4), labels == 4], dim=1)
    victims = images, masks, tissue_means(labels, *known)

    print("| Setting | PSNR, dB | Gradient norm | Dice | Epsilon |\n|---|---|---|---|---|")
    for name, guess in (("Mean image", known[0].mean(0)[None]), ("Mean of each tissue in the mask", victims[2])):
        print(f"| {name}, no attack | {_decibels(psnr(guess, images).tolist())} | | | |")
    for name in arguments.only:
        changes = merged(model, {"federation": SETTINGS[name]})
        settings = federation_settings(settings=changes)
        run = kept(folder, changes, functools.partial(train_and_score, settings, specs, folder / "unseen"))
        # The agent's choices only scale a step, so that row shares the attack with no defence. Its contribution
        # reward even sends such exact gradients, of the validation patches.
        key = [model, settings.privacy.model_dump(), arguments.steps]
        found = kept(
            folder, key, functools.partial(attack_each, trainer, settings, run["noise"], victims, arguments.steps)
        )
        cells = name, _decibels(found["psnr"]), f"{found['norm']:.3g}", f"{run['dice']:.2f}", f"{run['epsilon']:.3g}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
