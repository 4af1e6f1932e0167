"""Chooses the patch, the batch and the architecture of one configuration for the memory and the time that it has."""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from crswin_nnunet.devices import compute_dtype, get_device_name
from crswin_nnunet.environment import available_cores
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import digest
from crswin_nnunet.plans.memory import MemoryModel
from crswin_nnunet.plans.presets import Preset
from crswin_nnunet.plans.resolve import architecture_entry, resolve_recipe, run_settings
from crswin_nnunet.plans.settings import KEY
from crswin_nnunet.plans.step_time import measure_step_seconds

_EDGE_STEP = 16  # one window of four tokens, or four halvings
_PROBE_EDGE = 64
_SMALLEST_BATCH, _LARGEST_BATCH = 2, 32
_SHARE_OF_DATASET = 0.05  # nnU-Net's limit on a batch
# nnU-Net's load on BraTS. More voxels a step would only make each of a fixed number of steps slower.
_STEP_VOXELS_PER_GB = 2 * 128**3 / 8
_SHORT_RUN_STEPS = 25_000  # a tenth of nnU-Net's
_REMOTE_GPU_STEP_SECONDS = 0.08  # assumed only by a federation's server that has no GPU to measure on
MEASURED_STEP = "measured_step"  # the key of the full-size step's time in a configuration


@dataclass(frozen=True)
class Sizing:
    preset: Preset
    budget_gb: float
    classes: int
    dataset_voxels: float
    device: torch.device | None  # None if the training device is on another machine

    def fit(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        """In a short run more steps are worth more than larger ones, so it gets a slim network and a batch of 1."""
        full = self._fit_to_memory(configuration)
        if not self.preset.slim:
            return full
        settings = run_settings(full)
        step_count: float = settings.epochs * settings.iterations_per_epoch
        if step_count >= _SHORT_RUN_STEPS and settings.minutes:
            step_seconds = _REMOTE_GPU_STEP_SECONDS
            if self.device:
                full[MEASURED_STEP] = self._time_step(full, self.device)
                step_seconds = full[MEASURED_STEP]["seconds"]
            step_count = 60 * settings.minutes / step_seconds
        if step_count >= _SHORT_RUN_STEPS:
            return full
        explicit = configuration.get(KEY, {}).get(self.preset.key, {})
        chosen = explicit.get("architecture") or explicit.get("pretrained")  # both are meant for the full size
        return (self if chosen else self._with_architecture(self.preset.slim))._described(full, batch=1)

    def _with_architecture(self, architecture: Any) -> "Sizing":
        recipe = self.preset.recipe.model_copy(update={"architecture": architecture})
        return replace(self, preset=replace(self.preset, recipe=recipe))

    def _time_step(self, configuration: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
        """Measure a step, unless earlier plans have its time on this device. So planning twice gives one plan."""
        name = get_device_name(device) + (f", {available_cores()} cores" if device.type == "cpu" else "")
        shape = [configuration["batch_size"], len(configuration["normalization_schemes"]), *configuration["patch_size"]]
        dtype = compute_dtype(device, resolve_recipe(self.preset, configuration).precision)
        subject = {"device": name, "shape": shape, "dtype": str(dtype), "architecture": configuration["architecture"]}
        identity = {"device": name, "digest": digest(json.dumps(subject, sort_keys=True))}
        if identity.items() <= configuration.get(MEASURED_STEP, {}).items():
            return configuration[MEASURED_STEP]
        network = _build_network(configuration["architecture"], shape[1], self.classes)
        return identity | {"seconds": measure_step_seconds(network, shape, device, dtype)}

    def _fit_to_memory(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        """Take the largest patch that the budget allows, then spend what is left on the batch."""
        published = self.preset.published
        patch = _median_patch(configuration["median_image_size_in_voxels"])
        patch = list(map(min, patch, published.get("patch_size", patch)))
        fitted = {**configuration, "patch_size": patch}
        batch = published.get("batch_size", _SMALLEST_BATCH)
        while math.prod(patch) * batch > (room := self._room(fitted)):
            self._shrink(patch, configuration["spacing"])
        if "batch_size" not in published:
            fitting = int(min(room, _SHARE_OF_DATASET * self.dataset_voxels) / math.prod(patch))
            batch = max(batch, min(fitting, _LARGEST_BATCH))
        return self._described(fitted, batch)

    def _described(self, configuration: Mapping[str, Any], batch: int) -> dict[str, Any]:
        peak = self._memory(configuration).peak(configuration["patch_size"], batch)
        sized = {"batch_size": batch, "architecture": self._architecture(configuration)}
        return {**configuration, **sized, "estimated_memory_gb": round(peak / 1e9, 1)}

    def _room(self, configuration: Mapping[str, Any]) -> float:
        """How many voxels a step may have."""
        in_memory = self._memory(configuration).voxels_within(self.budget_gb * 1e9)
        return (
            in_memory if "patch_size" in self.preset.published else min(in_memory, self.budget_gb * _STEP_VOXELS_PER_GB)
        )

    def _shrink(self, patch: list[int], spacing: list[float]) -> None:
        """Shorten the edge that is longest in mm."""
        axes = [axis for axis, edge in enumerate(patch) if edge > _EDGE_STEP]
        if not axes:
            raise CrswinError(f"No patch fits into {self.budget_gb} GB. Raise -gpu_memory_target, or --memory.")
        patch[max(axes, key=lambda axis: patch[axis] * spacing[axis])] -= _EDGE_STEP

    def _architecture(self, configuration: Mapping[str, Any]) -> dict[str, Any]:
        return architecture_entry(self.preset, resolve_recipe(self.preset, configuration).architecture)

    def _memory(self, configuration: Mapping[str, Any]) -> MemoryModel:
        probe_size = tuple(min(edge, _PROBE_EDGE) for edge in configuration["patch_size"])
        channels = len(configuration["normalization_schemes"])
        return _measure(json.dumps(self._architecture(configuration)), channels, self.classes, probe_size)


@functools.cache
def _measure(architecture: str, channels: int, classes: int, probe_size: tuple[int, ...]) -> MemoryModel:
    return MemoryModel.of(_build_network(json.loads(architecture), channels, classes), channels, probe_size)


def _build_network(entry: Mapping[str, Any], channel_count: int, class_count: int) -> torch.nn.Module:
    return get_network_from_plans(entry["network_class_name"], entry["arch_kwargs"], [], channel_count, class_count)


def _median_patch(median_shape: list[float]) -> list[int]:
    """The median scan in multiples of 16, or of 4 along a thin axis. Slices round up, so that most need one tile."""
    rounded = math.ceil if len(median_shape) == 2 else round
    steps = [_EDGE_STEP if size >= _EDGE_STEP else 4 for size in median_shape]
    return [step * max(1, rounded(size / step)) for size, step in zip(median_shape, steps, strict=True)]
