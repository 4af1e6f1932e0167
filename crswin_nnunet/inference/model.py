"""A trained model: a bundle, or an nnU-Net results folder of ours or of a stock trainer."""

import functools
import hashlib
import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from crswin_nnunet.brats.datasets import DATASET_JSON, read_dataset_json, sequences_of_dataset
from crswin_nnunet.devices import choose_device
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json
from crswin_nnunet.inference.allowed import READERS, check_plans, resolve_configuration
from crswin_nnunet.inference.building import build_network, move_network
from crswin_nnunet.inference.bundles import (
    CHECKPOINT,
    PLANS_JSON,
    Manifest,
    choose_folds,
    read_manifest,
    weights_name,
)
from crswin_nnunet.inference.outputs import Outputs
from crswin_nnunet.inference.plausibility import TrainingData
from crswin_nnunet.inference.postprocessing_files import Stored, read_postprocessing
from crswin_nnunet.inference.preprocessor import Channels, Preprocessor
from crswin_nnunet.inference.probabilities import Probabilities
from crswin_nnunet.inference.procedures import Procedures
from crswin_nnunet.inference.public import public_dataset_json, public_plans
from crswin_nnunet.inference.scans import Images, Scans
from crswin_nnunet.inference.tiles import mean_logits
from crswin_nnunet.inference.weights import Checkpoint, Weights, check_and_hash, read_checkpoint, read_weights

_OUT_OF_MEMORY = "The GPU's memory ran out. End other programs that use it, or use --device cpu."


class Model:
    """Some folds of one model. Loading runs none of its author's code, and needs none of nnU-Net's variables.

    ``fingerprint`` is the same for all copies of these folds, in either form.
    """

    def __init__(self, folder: Path | str, folds: Sequence[int | str] | None = None, device: str | None = None) -> None:
        self.folder = folder = Path(folder)
        self.device = choose_device(device)
        self.folds = choose_folds(folder, folds)
        if manifest := read_manifest(folder):
            manifest.verify(folder, PLANS_JSON)
            manifest.verify(folder, DATASET_JSON)
        self._checkpoints = {fold: _read_fold(folder, fold, manifest) for fold in self.folds}
        described = {(one.trainer, one.configuration, one.mirror_axes) for one in self._checkpoints.values()}
        if len(described) > 1:
            raise CrswinError(f"The folds in {folder} are of different trainers or configurations. Use --folds.")
        self.trainer, self.configuration_name, self.mirror_axes = described.pop()
        self.dataset_json = read_dataset_json(folder / DATASET_JSON)
        self.sequences = sequences_of_dataset(self.dataset_json)
        with self._understood():
            self.plans: dict[str, Any] = _current_format(read_json(folder / PLANS_JSON))
            check_plans(self.plans, folder, self.configuration_name, self.trainer)
            self.configuration = resolve_configuration(self.plans, self.configuration_name)
            self.outputs = Outputs.of(self.dataset_json)
            self._refuse_unsupported()
            self.preprocessor = Preprocessor(self.plans, self.configuration, self.sequences)
            self.procedures = Procedures.of(self.configuration, self.mirror_axes)
            self.training_data = TrainingData.of(self.plans)
            self.fingerprint = self._check_and_hash()
        self.convention = self.outputs.convention

    def weights(self, fold: int | str) -> Weights:
        """The state dict of one of ``folds``."""
        return self._checkpoints[str(fold)].weights

    @functools.cached_property
    def postprocessing(self) -> Stored:
        """What ``crswin tune`` chose, or a warning that it was for other weights."""
        return read_postprocessing(self.folder)

    @functools.cached_property
    def networks(self) -> list[torch.nn.Module]:
        """One for each fold, on the device."""
        architecture, channels = self.configuration["architecture"], (len(self.sequences), len(self.outputs.values))
        with self._understood():
            built = [build_network(architecture, self.trainer, channels, self.weights(fold)) for fold in self.folds]
        try:
            return [move_network(network, architecture, self.device) for network in built]
        except torch.OutOfMemoryError:
            raise CrswinError(_OUT_OF_MEMORY) from None

    def probabilities(self, images: Images, quality: str = "fast") -> Probabilities:
        """The probabilities on the grid of the first image. The folds' logits are averaged, as in nnU-Net."""
        scans = Scans.of_images(images, self.sequences)
        return self.probabilities_of(self.logits(self.preprocessor.network_input(scans), quality), scans)

    def logits(self, image: Channels, quality: str) -> Channels:
        """The one step that needs the device."""
        procedure = self.procedures.choose(quality, image.shape[1:], self.device)
        try:
            logits = mean_logits(self.networks, torch.from_numpy(image).to(self.device), procedure)
        except torch.OutOfMemoryError:
            raise CrswinError(_OUT_OF_MEMORY) from None
        if not logits.sum().isfinite():  # nnU-Net would write an empty mask
            raise CrswinError(
                f"The model in {self.folder} gave NaN or infinite outputs in {procedure.dtype}. "
                "Check the scans for extreme values; if all cases fail, train the model again."
            )
        return logits.cpu().numpy()

    def probabilities_of(self, logits: Channels, scans: Scans) -> Probabilities:
        # NumPy, because this runs in a thread beside the network, where PyTorch would start a second team of threads.
        logits = self.preprocessor.on_scans(logits, scans)
        with np.errstate(over="ignore"):
            if self.outputs.painted:
                values = np.exp(np.negative(logits, order="C"))
                np.reciprocal(np.add(values, 1, out=values), out=values)
            else:
                values = np.exp(np.subtract(logits, logits.max(axis=0), order="C"))
                values /= values.sum(axis=0)
        return Probabilities(values, scans.box, scans.grid, self.outputs)

    def _refuse_unsupported(self) -> None:
        labels = [*(value for values in self.outputs.values for value in values), *(self.outputs.painted or ())]
        for reason, applies in {
            "is the second stage of a cascade": self.configuration.get("previous_stage"),
            "is for pictures, not NIfTI volumes": self.plans["image_reader_writer"] not in READERS,
            "has labels outside 0 to 255": not 0 <= min(labels) <= max(labels) <= 255,
        }.items():
            if applies:
                raise CrswinError(f"{self.folder} {reason}. Use nnUNetv2_predict for it.")

    def _check_and_hash(self) -> str:
        described = [public_plans(self.plans, self.configuration_name), public_dataset_json(self.dataset_json)]
        digest = hashlib.sha256(json.dumps([*described, self.trainer, self.mirror_axes]).encode())
        for fold in self.folds:
            check_and_hash(self.weights(fold), digest, self.folder / f"fold_{fold}")
        return digest.hexdigest()

    @contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise CrswinError(
                f"The plans, labels and weights in {self.folder} do not fit together, or need a newer crswin "
                f"({type(error).__name__}: {' '.join(str(error).split())[:300]}). Copy the model again, or upgrade."
            ) from None


def _read_fold(folder: Path, fold: str, manifest: Manifest | None) -> Checkpoint:
    if manifest is None:
        return read_checkpoint(folder / f"fold_{fold}" / CHECKPOINT)
    weights = read_weights(manifest.verify(folder, weights_name(fold)))
    return Checkpoint(weights, manifest.trainer, manifest.configuration, manifest.mirror_axes)


def _current_format(plans: dict[str, Any]) -> dict[str, Any]:
    """Until its version 2.2, nnU-Net described a U-Net by other keys. It can still translate them."""
    if not any("UNet_class_name" in configuration for configuration in plans["configurations"].values()):
        return plans
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    with warnings.catch_warnings(action="ignore"):
        translated = {
            name: PlansManager(plans).get_configuration(name).configuration for name in plans["configurations"]
        }
    return plans | {"configurations": translated}
