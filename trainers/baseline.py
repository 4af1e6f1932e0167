"""Stock nnU-Net under our run settings, for comparisons at equal time or steps."""

from typing import Any

from crswin_nnunet.plans.resolve import StoredPlans, check_stock_network
from crswin_nnunet.trainers.base import RunTrainer


class nnUNetTrainerBaseline(RunTrainer):
    """nnU-Net's network, loss, optimiser, precision, sampling and augmentation."""

    def resolve(
        self, plans: dict, configuration: dict, dataset_json: dict, stored: StoredPlans | None
    ) -> dict[str, Any]:
        check_stock_network(plans, configuration)
        return configuration
