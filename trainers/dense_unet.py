"""The trainers of the Double Attention Dense-U-Net."""

from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import Tensor, nn

from crswin_nnunet.plans.presets import DENSE_UNET, DENSE_UNET_PAPER
from crswin_nnunet.plans.resolve import StoredPlans
from crswin_nnunet.trainers.recipe import RecipeTrainer


class BothOutputsLoss(nn.Module):
    """The mean loss of the two U-Nets. nnU-Net's deep supervision would give the last output a weight of 0."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, logits: Tensor | list[Tensor], target: Tensor) -> Tensor:
        if isinstance(logits, Tensor):  # validation, which is of the prediction alone
            return self.loss(logits, target)
        second, first = logits
        return (self.loss(second, target) + self.loss(first, target)) / 2


class nnUNetTrainerDoubleAttentionDenseUNet(RecipeTrainer):
    preset = DENSE_UNET

    def resolve(
        self, plans: dict, configuration: dict, dataset_json: dict, stored: StoredPlans | None
    ) -> dict[str, Any]:
        resolved = super().resolve(plans, configuration, dataset_json, stored)
        # The second U-Net's input depends on how the first one's logits are read, and the builder sees no labels.
        resolved["architecture"]["arch_kwargs"]["regions"] = (
            PlansManager(plans).get_label_manager(dataset_json).has_regions
        )
        return resolved

    def initialize(self) -> None:
        super().initialize()
        self.unwrapped_network().deep_supervision = True

    def _build_loss(self) -> nn.Module:
        return BothOutputsLoss(super()._build_loss())


class nnUNetTrainerDoubleAttentionDenseUNetPaper(nnUNetTrainerDoubleAttentionDenseUNet):
    preset = DENSE_UNET_PAPER
