"""Trains a network by a recipe, with a step that never makes the host wait for the device."""

import contextlib
import functools
import gc
import math
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from crswin_nnunet.cuda_graphs import release_graphs
from crswin_nnunet.devices import autocast, compute_dtype, move_to_device
from crswin_nnunet.plans.presets import Preset
from crswin_nnunet.plans.resolve import (
    StoredPlans,
    architecture_entry,
    departures,
    planned_architecture,
    resolve_recipe,
)
from crswin_nnunet.plans.settings import KEY, PlateauSettings, VATSettings
from crswin_nnunet.trainers.base import CUDA, RunTrainer
from crswin_nnunet.trainers.data_loader import BatchStream
from crswin_nnunet.trainers.gradients import ExecutionPath, GradientComputer, Objective
from crswin_nnunet.trainers.losses import MaskedDiceCrossEntropyLoss
from crswin_nnunet.trainers.muon import MuonAdamW, hidden_matrices
from crswin_nnunet.trainers.schedule import Budget, Schedule, plateau_decay, polynomial_decay
from crswin_nnunet.trainers.self_check import CheckResult, SelfCheck, generate_batch, list_paths
from crswin_nnunet.trainers.update import preserve_statistics, update_weights
from crswin_nnunet.trainers.vat import Divergence

DEPARTURES = "departures_from_paper"
_SECONDS_BETWEEN_PLOTS = 60


class RecipeTrainer(RunTrainer):
    """Works on any plans: the preset's network replaces the one that they describe."""

    network: Any
    preset: ClassVar[Preset]
    has_deep_supervision: ClassVar[bool] = False  # of nnU-Net's kind, with targets at several sizes

    def __init__(
        self, plans: dict, configuration: str, fold: int | str, dataset_json: dict, device: torch.device = CUDA
    ) -> None:
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.enable_deep_supervision = self.has_deep_supervision
        self.initial_lr = self.recipe.optimizer.learning_rate
        self.weight_decay = self.recipe.optimizer.weight_decay
        self.dtype = compute_dtype(self.device, self.recipe.precision)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.grad_scaler = self.scaler if self.scaler.is_enabled() else None  # what nnU-Net's checkpoints hold
        self._plotted_at = 0.0
        self.print_to_log_file(f"{self.preset.network}, {self.preset.name} preset, in {self.dtype}")
        for departure in self.configuration_manager.configuration.get(DEPARTURES, []):
            self.print_to_log_file(f"Departure from the paper: {departure}")

    def resolve(
        self, plans: dict, configuration: dict, dataset_json: dict, stored: StoredPlans | None
    ) -> dict[str, Any]:
        preset = self.preset
        base = stored.configuration["architecture"] if stored else planned_architecture(preset, plans, configuration)
        self.recipe = resolve_recipe(preset, configuration, base)
        resolved = configuration | {
            "architecture": architecture_entry(preset, self.recipe.architecture),
            KEY: {preset.key: self.recipe.model_dump(mode="json", exclude={"architecture"})},
        }
        if preset.name == "paper":
            resolved[DEPARTURES] = departures(preset, self.recipe, configuration)
        return resolved

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        """Resolved plans, which is what training and prediction pass, decide alone. Others are resolved first."""
        configuration = configuration_manager.configuration
        entry = configuration["architecture"]
        if entry["network_class_name"] != cls.preset.network_class_name:
            entry = architecture_entry(cls.preset, resolve_recipe(cls.preset, configuration).architecture)
        return get_network_from_plans(
            entry["network_class_name"], entry["arch_kwargs"], [], num_input_channels, num_output_channels
        )

    def initialize(self) -> None:
        super().initialize()
        if self.is_ddp:
            # DDP has broadcast rank 0's weights. From here on train_step averages the gradients in one call, which
            # leaves the passes whole for compilation and capture. nnU-Net still looks for the network under .module.
            self.network = self.network.module
            vars(self.network)["module"] = weakref.proxy(self.network)
            gc.collect()  # removes DDP's hooks
        self.gradient_computer = GradientComputer(self._build_objective(), ExecutionPath(self.dtype))

    def unwrapped_network(self) -> Any:
        return self.network

    def _do_i_compile(self) -> bool:
        """nnU-Net would compile the network alone. ``prepare_steps`` compiles it together with the loss."""
        return False

    def get_dataloaders(self) -> tuple[BatchStream, BatchStream]:
        streams = super().get_dataloaders()
        if not self.is_cascaded:  # a cascade's transforms run on a CPU only
            labels = self.label_manager
            label_values = [*labels.all_labels, *([labels.ignore_label] if labels.has_ignore_label else [])]
            for stream in streams:
                stream.enable_patch_sampler(self.device, list(map(int, label_values)), self.dtype != torch.float32)
        return streams

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        """Our own networks have no decoder with that switch."""

    def plot_network_architecture(self) -> None:
        """nnU-Net's plot needs an ONNX trace, which our attention does not have."""

    def on_epoch_end(self) -> None:
        """nnU-Net draws progress.png after each epoch, which takes as long as 50 of our steps on a GPU."""
        seconds = self.budget.position.seconds
        if self.budget.spent or seconds - self._plotted_at >= _SECONDS_BETWEEN_PLOTS:
            self._plotted_at = seconds
            super().on_epoch_end()
            return
        with _override_method(self.logger, "plot_progress_png", lambda output_directory: None):
            super().on_epoch_end()

    def list_muon_weights(self) -> list[Tensor]:
        return hidden_matrices(self.network)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Schedule]:
        settings = self.recipe.optimizer
        matrices = self.list_muon_weights() if settings.orthogonalize else []
        taken = set(matrices)
        weights = [weight for weight in self.network.parameters() if weight not in taken]
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
            {"params": matrices, "weight_decay": self.weight_decay, "orthogonalize": True},
        ]
        optimizer = MuonAdamW(groups, self.initial_lr, self.dtype)
        decay = functools.partial(_compute_decay, self.logger, settings.plateau)
        return optimizer, Schedule(optimizer, self.initial_lr, self.budget, settings.warmup, decay)

    def _build_loss(self) -> nn.Module:
        loss: Any = super()._build_loss()
        compound_loss = loss.loss if self.enable_deep_supervision else loss
        compound_loss.weight_dice = self.recipe.dice_weight
        if self.label_manager.has_ignore_label and not self.label_manager.has_regions:
            compound_loss = MaskedDiceCrossEntropyLoss(compound_loss)
        if not self.enable_deep_supervision:
            return compound_loss
        # torch.compile takes NumPy's floats for tensors, and could not skip the outputs of weight 0.
        return DeepSupervisionWrapper(compound_loss, list(map(float, loss.weight_factors)))

    def get_vat_settings(self) -> VATSettings | None:
        """Return the settings of the VAT term, if any step has one."""
        return None

    def _build_objective(self) -> Objective:
        labels = self.label_manager
        divergence = Divergence(labels.has_regions, labels.ignore_label) if self.get_vat_settings() else None
        has_sync_norm = any(isinstance(layer, nn.SyncBatchNorm) for layer in self.network.modules())
        has_collectives = self.is_ddp and (has_sync_norm or self.configuration_manager.batch_dice)
        return Objective(self.network, self.loss, divergence, has_collectives)

    def prepare_steps(self, batch_size: int | None = None) -> None:
        if self.device.type == "cuda":
            self.select_execution_path(super()._do_i_compile(), batch_size)

    def select_execution_path(self, can_compile: bool, batch_size: int | None = None) -> CheckResult:
        """Take the fastest path that passes the self-check, and log why any faster one did not."""
        start_time = time.monotonic()
        objective = self._build_objective()
        paths = list_paths(self.dtype, can_compile, self.device.type == "cuda" and not objective.has_collectives)
        if can_compile:
            self.print_to_log_file("Compiling the training step. This takes minutes, unless it is in the cache.")
        vat = self.get_vat_settings()
        step_kinds = [None] if vat is None else [vat] if vat.every == 1 else [None, vat]
        shape = (batch_size or self.batch_size, self.num_input_channels, *self.configuration_manager.patch_size)
        image, target = generate_batch(shape, self.label_manager, self._get_deep_supervision_scales())
        self.gradient_computer, result = SelfCheck(objective, image, target, step_kinds).select_path(self.dtype, paths)
        for failure in result.failures:
            self.print_to_log_file(failure)
        self.print_to_log_file(f"Training step: {result}. The check took {time.monotonic() - start_time:.0f} s.")
        return result

    def release_step_memory(self) -> None:
        super().release_step_memory()
        release_graphs()

    def train_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Take one step, or none if a gradient is not finite. The loss is returned as a tensor on the device."""
        loss_scale = self.scaler.scale(torch.ones((), device=self.device))
        restore_statistics = preserve_statistics(self.network)
        loss, flat_gradient = self._backward(self.gradient_computer, batch, loss_scale)
        if self.is_ddp:
            dist.all_reduce(flat_gradient.div_(dist.get_world_size()))
        is_skipped = update_weights(self.optimizer, self.scaler, flat_gradient, self.recipe.optimizer.gradient_clip)
        restore_statistics(is_skipped)  # one NaN would stay in BatchNorm's running means permanently
        # Overflows are routine while a loss scale can still fall.
        return {"loss": loss.masked_fill(is_skipped & (loss_scale <= 1), math.nan)}

    def compute_gradients(self, batch: dict[str, Any]) -> None:
        computer = self.gradient_computer
        if computer.path.dtype == torch.float16:  # which would need a loss scale
            computer = GradientComputer(self._build_objective(), ExecutionPath(torch.float32))
        self._backward(computer, batch, torch.ones((), device=self.device))

    def _backward(self, computer: GradientComputer, batch: dict[str, Any], loss_scale: Tensor) -> tuple[Tensor, Tensor]:
        self.optimizer.zero_grad(set_to_none=True)
        vat = self.get_vat_settings()
        has_vat = vat is not None and self.budget.position.step % vat.every == 0
        image, target = tree_map(lambda tensor: move_to_device(tensor, self.device), (batch["data"], batch["target"]))
        arguments = (image, target, vat if has_vat else None, loss_scale)
        try:
            return computer.backward(*arguments)
        except torch.OutOfMemoryError:  # A federation captures again in each round, and for other batch sizes.
            if not computer.path.graphed:
                raise
        release_graphs()
        self.gradient_computer = GradientComputer(self._build_objective(), replace(computer.path, graphed=False))
        self.print_to_log_file(f"Out of memory for CUDA graphs. Training step: {self.gradient_computer.path}.")
        return self.gradient_computer.backward(*arguments)

    def load_checkpoint(self, filename_or_checkpoint: str | Path) -> None:
        super().load_checkpoint(filename_or_checkpoint)
        for group in self.optimizer.param_groups[::2]:
            group["weight_decay"] = self.weight_decay  # the settings take precedence over the checkpoint

    def validation_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        with self._enforce_precision():
            return super().validation_step(batch)

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        with self._enforce_precision():
            super().perform_actual_validation(save_probabilities)

    def _enforce_precision(self) -> contextlib.AbstractContextManager[None]:
        """Run the network in the training precision, inside the float16 block that nnU-Net opens on CUDA."""
        forward = self.network.forward

        def run_network(image: Tensor) -> Any:
            with autocast(self.device, self.gradient_computer.path.dtype):
                return tree_map(Tensor.float, forward(image))

        return _override_method(self.network, "forward", run_network)


@contextlib.contextmanager
def _override_method(instance: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a method inside the block only. A lasting replacement would be a reference cycle."""
    setattr(instance, name, replacement)
    try:
        yield
    finally:
        delattr(instance, name)


def _compute_decay(logger: Any, plateau: PlateauSettings | None, budget: Budget) -> float:
    return plateau_decay(logger.get_value("val_losses", None), plateau) if plateau else polynomial_decay(budget)
