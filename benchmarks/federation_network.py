"""A very small nnU-Net, trained with AdamW by our recipe, so that two cores can afford hundreds of federations."""

from collections.abc import Iterator
from typing import Any, ClassVar

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from crswin_nnunet.discovery import CLASSES
from crswin_nnunet.federated.learner import Batch, Learner
from crswin_nnunet.federated.messages import Train
from crswin_nnunet.plans.presets import DENSE_UNET
from crswin_nnunet.trainers.recipe import RecipeTrainer

MULTIPLE = 4  # of which its input's edges must be


class SmallUNetTrainer(RecipeTrainer):
    preset = DENSE_UNET  # for its optimiser and loss
    build_network_architecture = staticmethod(nnUNetTrainer.build_network_architecture)

    def resolve(self, plans: dict, configuration: dict, dataset_json: dict, stored: Any) -> dict[str, Any]:
        axes = len(configuration["patch_size"])
        layers = {
            "conv_op": f"torch.nn.Conv{axes}d",
            "norm_op": f"torch.nn.BatchNorm{axes}d",
            "nonlin": "torch.nn.ReLU",
        }
        sizes = {
            "n_stages": 3,
            "features_per_stage": [8, 16, 24],
            "kernel_sizes": [[3] * axes] * 3,
            "strides": [[1] * axes, [2] * axes, [2] * axes],
            "n_conv_per_stage": [1, 1, 2],
            "n_conv_per_stage_decoder": [1, 1],
        }
        architecture = {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": sizes | layers | {"norm_op_kwargs": {}, "nonlin_kwargs": {"inplace": True}},
            "_kw_requires_import": list(layers),
        }
        return super().resolve(plans, configuration, dataset_json, stored) | {"architecture": architecture}


CLASSES[SmallUNetTrainer.__name__] = (CLASSES["nnUNetTrainerBaseline"][0], __name__)


class RememberingLearner(Learner):
    """The methods of one seed draw the same batches, which take as long as the steps. So each is made once."""

    _made: ClassVar[dict[int, dict[Any, Batch]]] = {}  # by seed, of which only the latest is kept

    def batches(self, request: Train) -> Iterator[Batch]:
        if (seed := self.trainer.settings.seed or 0) not in self._made:
            self._made.clear()
        made = self._made.setdefault(seed, {}) if request.batch_size == self.trainer.batch_size else {}
        source = (self.task.configuration, self.task.stream, *self.split.training)
        for number in range(request.step, request.step + request.steps):
            if (source, number) not in made:
                made[source, number] = self.training.get_batch(number, request.batch_size)
            yield made[source, number]
