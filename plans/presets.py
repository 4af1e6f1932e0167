"""Each network with its ``default`` and ``paper`` recipe. The two differ in data only."""

from dataclasses import dataclass, field
from typing import Any

from crswin_nnunet.networks.cr_swin2_vt_settings import PRESETS as CR_SWIN2_VT_ARCHITECTURES
from crswin_nnunet.networks.dense_unet_settings import PRESETS as DENSE_UNET_ARCHITECTURES
from crswin_nnunet.plans.settings import (
    CRSwin2VTRecipe,
    DenseUNetRecipe,
    OptimizerSettings,
    PlateauSettings,
    Recipe,
    UNetRecipe,
    UNetSettings,
    VATSettings,
)

CONFIGURATIONS = {3: "3d_fullres", 2: "2d"}  # nnU-Net's, by number of axes


@dataclass(frozen=True)
class Preset:
    network: str  # the stem of its trainer's name, and for our networks the class in crswin_nnunet.networks
    key: str  # the name of its sub-object in the "crswin" settings
    name: str
    recipe: Recipe
    dimensions: tuple[int, ...] = (3,)
    # What a paper fixes, and our default leaves to the planner.
    published: dict[str, Any] = field(default_factory=dict)
    slim: Any = None  # the architecture for a short run, if it has one of its own

    @property
    def network_class_name(self) -> str:
        return f"crswin_nnunet.networks.{self.network}"

    @property
    def option(self) -> str:
        """Its value of ``--network``."""
        return self.key.replace("_", "-")

    @property
    def _stem(self) -> str:
        return self.network + ("Paper" if self.name == "paper" else "")

    @property
    def trainer_name(self) -> str:
        return f"nnUNetTrainer{self._stem}"

    @property
    def planner_name(self) -> str:
        return f"{self._stem}Planner"

    @property
    def plans_name(self) -> str:
        return f"{self._stem}Plans"


CR_SWIN2_VT = Preset(
    network="CRSwin2VT",
    key="cr_swin2_vt",
    name="default",
    recipe=CRSwin2VTRecipe(
        architecture=CR_SWIN2_VT_ARCHITECTURES["default"],
        optimizer=OptimizerSettings(
            learning_rate=3e-3, weight_decay=0.1, warmup=0.05, gradient_clip=1, orthogonalize=True
        ),
        vat=VATSettings(weight=0.2, radius=0.1, target="labels", every=8),
        pretrained=None,
    ),
    slim=CR_SWIN2_VT_ARCHITECTURES["slim"],
)

CR_SWIN2_VT_PAPER = Preset(
    network="CRSwin2VT",
    key="cr_swin2_vt",
    name="paper",
    recipe=CRSwin2VTRecipe(
        architecture=CR_SWIN2_VT_ARCHITECTURES["paper"],
        optimizer=OptimizerSettings(learning_rate=1e-4, weight_decay=0, warmup=0, gradient_clip=None),
        vat=VATSettings(weight=0.2, radius=0.1, target="labels", every=1),
        pretrained="timm/swin_tiny_patch4_window7_224.ms_in22k",
    ),
    published={"normalization": "Percentile1To99Normalization", "patch_size": [128, 128, 128], "batch_size": 1},
)

DENSE_UNET = Preset(
    network="DoubleAttentionDenseUNet",
    key="dense_unet",
    name="default",
    recipe=DenseUNetRecipe(
        architecture=DENSE_UNET_ARCHITECTURES["default"],
        optimizer=OptimizerSettings(learning_rate=3e-3, weight_decay=0.01, warmup=0.05, gradient_clip=1),
    ),
    dimensions=(3, 2),
)

DENSE_UNET_PAPER = Preset(
    network="DoubleAttentionDenseUNet",
    key="dense_unet",
    name="paper",
    recipe=DenseUNetRecipe(
        architecture=DENSE_UNET_ARCHITECTURES["paper"],
        optimizer=OptimizerSettings(
            learning_rate=1e-4, weight_decay=0, warmup=0, gradient_clip=None, plateau=PlateauSettings()
        ),
        dice_weight=0,
    ),
    dimensions=(3, 2),
)

PRESETS = (CR_SWIN2_VT, CR_SWIN2_VT_PAPER, DENSE_UNET, DENSE_UNET_PAPER)  # those with a network and a planner of ours

NNUNET_FAST = Preset(
    network="Fast",
    key="nnunet_fast",
    name="default",
    recipe=UNetRecipe(architecture=UNetSettings(), optimizer=CR_SWIN2_VT.recipe.optimizer),
    dimensions=(3, 2),
)

RECIPE_PRESETS = (*PRESETS, NNUNET_FAST)  # those with a sub-object in the "crswin" settings
