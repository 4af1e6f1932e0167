"""The plans' own U-Net, with our training step, loader and optimiser."""

from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn

from crswin_nnunet.networks.channels_last import convert_to_channels_last
from crswin_nnunet.plans.presets import NNUNET_FAST
from crswin_nnunet.plans.resolve import StoredPlans, check_stock_network, resolve_unet
from crswin_nnunet.plans.settings import KEY
from crswin_nnunet.trainers.recipe import RecipeTrainer


class nnUNetTrainerFast(RecipeTrainer):
    """Trains a plain or residual-encoder U-Net with nnU-Net's loss, deep supervision and augmentation."""

    preset = NNUNET_FAST
    has_deep_supervision = True

    def resolve(
        self, plans: dict, configuration: dict, dataset_json: dict, stored: StoredPlans | None
    ) -> dict[str, Any]:
        check_stock_network(plans, configuration)
        self.recipe, architecture = resolve_unet(configuration)
        return configuration | {
            "architecture": architecture,
            KEY: {self.preset.key: self.recipe.model_dump(mode="json")},
        }

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        network = nnUNetTrainer.build_network_architecture(
            plans_manager, configuration_manager, num_input_channels, num_output_channels, enable_deep_supervision
        )
        return convert_to_channels_last(network)

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        self.network.decoder.deep_supervision = enabled

    def list_muon_weights(self) -> list[Tensor]:
        """Leave the classifiers to AdamW, however many labels there are."""
        classifiers = set(self.network.decoder.seg_layers.parameters())
        return [weight for weight in super().list_muon_weights() if weight not in classifiers]
