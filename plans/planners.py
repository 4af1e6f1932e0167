"""Planners: nnU-Net's spacing, resampling and normalisation, with the patch, batch and architecture of our network."""

import contextlib
import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.paths import nnUNet_preprocessed
from nnunetv2.utilities.json_export import recursive_fix_for_json_export
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from crswin_nnunet.devices import choose_device
from crswin_nnunet.environment import ctrl_c_put_off
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json, write_json
from crswin_nnunet.plans.presets import (
    CONFIGURATIONS,
    CR_SWIN2_VT,
    CR_SWIN2_VT_PAPER,
    DENSE_UNET,
    DENSE_UNET_PAPER,
    Preset,
)
from crswin_nnunet.plans.settings import KEY
from crswin_nnunet.plans.sizing import MEASURED_STEP, Sizing

_PREPROCESSOR = "CRSwinPreprocessor"


class PresetPlanner(ExperimentPlanner):
    """Plans ``3d_fullres`` for one preset, and ``2d`` if its network has that form."""

    preset: ClassVar[Preset]

    def __init__(
        self,
        dataset_name_or_id: str | int,
        gpu_memory_target_in_gb: float = 8,
        preprocessor_name: str = "DefaultPreprocessor",
        plans_name: str | None = None,
        overwrite_target_spacing: Sequence[float] | None = None,
        suppress_transpose: bool = False,
    ) -> None:
        super().__init__(
            dataset_name_or_id,
            gpu_memory_target_in_gb,
            _PREPROCESSOR if preprocessor_name == "DefaultPreprocessor" else preprocessor_name,  # the command's default
            plans_name or self.preset.plans_name,
            overwrite_target_spacing,
            suppress_transpose,
        )
        self.lowres_creation_threshold = 0
        self.device: torch.device | None = choose_device()  # on which a step is timed if the run has a time limit
        self._report: list[str] = []
        self.plans_file = Path(nnUNet_preprocessed) / self.dataset_name / f"{self.plans_identifier}.json"

    @staticmethod
    def static_estimate_VRAM_usage(*_: Any) -> int:
        """nnU-Net's U-Net is planned only to be replaced, so building one to size it would be wasted."""
        return 1

    def determine_normalization_scheme_and_whether_mask_is_used_for_norm(self) -> tuple[list[str], list[bool]]:
        schemes, masks = super().determine_normalization_scheme_and_whether_mask_is_used_for_norm()
        # Only MRI's z-scores are replaced. CT and other named schemes mean something that a percentile would lose.
        replacement = self.preset.published.get("normalization", "ZScoreNormalization")
        return [replacement if scheme == "ZScoreNormalization" else scheme for scheme in schemes], masks

    def plan_experiment(self) -> dict[str, Any]:
        with contextlib.redirect_stdout(io.StringIO()):  # nnU-Net prints the U-Nets that save_plans replaces
            plans = super().plan_experiment()
        print(*self._report, f"Plans were saved to {self.plans_file}", sep="\n")  # noqa: T201 - as nnU-Net reports
        return plans

    def save_plans(self, plans: dict[str, Any]) -> None:
        recursive_fix_for_json_export(plans)
        stock = plans["configurations"]
        names = [name for n in self.preset.dimensions if (name := CONFIGURATIONS[n]) in stock]
        if not names:
            raise CrswinError(f"{self.dataset_name} has 2D images, and {self.preset.network} is a 3D network.")
        earlier = read_json(self.plans_file)["configurations"] if self.plans_file.is_file() else {}
        plans["configurations"] = {}
        for name in names:
            explicit = {key: value for key, value in earlier.get(name, {}).items() if key in (KEY, MEASURED_STEP)}
            ours = self._sizing().fit(stock[name] | explicit)
            ours["data_identifier"] = data_identifier(plans, ours)
            plans["configurations"] |= {name: ours, **self.baselines(name, ours)}
            self._report.append(
                f"{name}: {self.preset.network} ({self.preset.name}), patch {ours['patch_size']}, "
                f"batch {ours['batch_size']}, about {ours['estimated_memory_gb']} GB"
            )
        super().save_plans(plans)

    def baselines(self, name: str, configuration: dict[str, Any]) -> dict[str, Any]:
        """Further configurations, by name, that the paper compares ``configuration`` with."""
        return {}

    def _sizing(self) -> Sizing:
        labels = LabelManager(self.dataset_json["labels"], self.dataset_json.get("regions_class_order"))
        voxels = np.median(np.prod(self.dataset_fingerprint["shapes_after_crop"], axis=1))
        return Sizing(
            self.preset,
            self.UNet_vram_target_GB,
            labels.num_segmentation_heads,
            voxels * self.dataset_json["numTraining"],
            self.device,
        )


def data_identifier(plans: dict[str, Any], configuration: dict[str, Any]) -> str:
    """Name the preprocessed folder after all that decides its content.

    Preprocessing deletes that folder first. With such a name, plans share a folder only if their data is the same.
    """
    own = ("spacing", "normalization_schemes", "use_mask_for_norm", "preprocessor_name")
    shared = ("transpose_forward", "image_reader_writer", "foreground_intensity_properties_per_channel")
    resampling = {key: value for key, value in configuration.items() if key.startswith("resampling_fn")}
    content = [[configuration[key] for key in own], [plans[key] for key in shared], resampling]
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return f"crswin_{len(configuration['spacing'])}d_{digest[:10]}"


class CRSwin2VTPlanner(PresetPlanner):
    preset = CR_SWIN2_VT


class CRSwin2VTPaperPlanner(PresetPlanner):
    preset = CR_SWIN2_VT_PAPER


class DoubleAttentionDenseUNetPlanner(PresetPlanner):
    preset = DENSE_UNET


class DoubleAttentionDenseUNetPaperPlanner(PresetPlanner):
    preset = DENSE_UNET_PAPER

    def baselines(self, name: str, configuration: dict[str, Any]) -> dict[str, Any]:
        """The paper's plain U-Net, 32 to 512 wide with ReLU and dropout, as nnU-Net's own network."""
        halvings = configuration["architecture"]["arch_kwargs"]["settings"]["strides"][:4]
        axes, stages = len(halvings[0]), len(halvings) + 1
        layers = {
            "conv_op": f"torch.nn.Conv{axes}d",
            "norm_op": "torch.nn.BatchNorm2d" if axes == 2 else "torch.nn.InstanceNorm3d",
            "dropout_op": "torch.nn.Dropout",
            "nonlin": "torch.nn.ReLU",
        }
        arguments = {
            "n_stages": stages,
            "features_per_stage": [32 * 2**stage for stage in range(stages)],
            "kernel_sizes": [[3] * axes] * stages,
            "strides": [[1] * axes, *halvings],
            "n_conv_per_stage": 2,
            "n_conv_per_stage_decoder": 2,
            "conv_bias": True,
            "norm_op_kwargs": {"affine": True},
            "dropout_op_kwargs": {"p": 0.2},
        }
        architecture = {
            "network_class_name": f"{self.UNet_class.__module__}.{self.UNet_class.__name__}",
            "arch_kwargs": arguments | layers,
            "_kw_requires_import": list(layers),
        }
        return {f"{name}_plain_unet": {"inherits_from": name, "architecture": architecture}}


def make_plans(
    planner: str,
    plans_file: Path,
    configuration: str,
    settings: Mapping[str, Any],
    memory: float,
    device: torch.device | None,
) -> dict[str, Any]:
    """Run the named planner on the dataset of ``plans_file``, for a run with these ``settings`` on ``device``."""
    # Our planners size the network, patch and batch for the settings that they find in an earlier plans file.
    own = {key: value for key, value in settings.items() if key not in ("batch_size", "patch_size")}
    write_json(plans_file, {"configurations": {configuration: {KEY: own}}})
    kind = PlansManager({"experiment_planner_used": planner}).experiment_planner_class
    with ctrl_c_put_off():
        instance = kind(plans_file.parent.name, gpu_memory_target_in_gb=memory, preprocessor_name=_PREPROCESSOR)
    instance.device = device
    plans = instance.plan_experiment()
    if "patch_size" not in plans["configurations"][configuration]:
        raise CrswinError(f"These images have no {configuration} configuration. Try --configuration 2d.")
    return plans
