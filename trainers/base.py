"""nnU-Net's trainer with our run settings: a budget in steps or minutes, a seed, and checkpoints that survive."""

import math
import os
import secrets
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.file_path_utilities import get_output_folder
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels

from crswin_nnunet.devices import autocast, autotune_convolutions, compute_dtype, seed_generators
from crswin_nnunet.environment import environment
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import atomic_file, remove_partials
from crswin_nnunet.plans.resolve import StoredPlans, configuration_of, run_settings
from crswin_nnunet.plans.settings import KEY
from crswin_nnunet.trainers.data_loader import (
    WORKERS_VARIABLE,
    BatchStream,
    derive_seed,
    disable_blur_benchmark,
    get_worker_count,
)
from crswin_nnunet.trainers.losses import DistributedBatchDiceLoss
from crswin_nnunet.trainers.schedule import Budget, Position, Schedule

CUDA = torch.device("cuda")
_MAX_NON_FINITE_STEPS = 20
_MAX_NON_FINITE_AT_END = 3
_WORTH_COMPILING_MINUTES, _WORTH_COMPILING_STEPS = 30, 5000
_POSITION = "crswin_position"
_WEIGHTS, _STEPS, _TRAINING_BATCHES, _VALIDATION_BATCHES = range(4)  # independent random streams


class RunTrainer(nnUNetTrainer):
    """The base of all our trainers."""

    # nnU-Net looks these parameter names up among its own locals, so a trainer can take no others.
    def __init__(
        self, plans: dict, configuration: str, fold: int | str, dataset_json: dict, device: torch.device = CUDA
    ) -> None:
        plans = {"continue_training": False, **deepcopy(plans)}
        self.continuing = plans["continue_training"]
        resolved = configuration_of(plans, configuration)
        self.settings = run_settings(resolved)
        folder = get_output_folder(plans["dataset_name"], type(self).__name__, plans["plans_name"], configuration)
        stored = StoredPlans.find(Path(folder), configuration)
        resolved = self.resolve(plans, resolved, dataset_json, stored)
        if stored:
            stored.refuse_contradictions(plans, resolved)
        resolved[KEY] = resolved.get(KEY, {}) | self.settings.model_dump()
        plans["configurations"][configuration] = resolved  # nnU-Net stores these plans with the results
        super().__init__(plans, configuration, fold, dataset_json, device)

        self.num_epochs = self.settings.epochs
        self.num_iterations_per_epoch = self.settings.iterations_per_epoch
        self.num_val_iterations_per_epoch = self.settings.validation_iterations
        # nnU-Net forces foreground into the last third of a batch, which of one sample is nothing.
        self.probabilistic_oversampling = self.configuration_manager.batch_size == 1
        self.budget = Budget(self.settings, self.device)
        self.on_step: Callable[[Budget], None] = lambda budget: None
        seed = secrets.randbits(32) if self.settings.seed is None else self.settings.seed
        self._entropy = (seed, 0 if fold == "all" else int(fold) + 1, self.local_rank)
        self._non_finite_steps = 0
        self._unread_losses: list[torch.Tensor] = []
        self._epoch_losses: list[float] = []
        self._saved_at = 0.0
        self._split: tuple[list[str], list[str]] | None = None

    def train_as_site(self, stream: int, training: list[str], validation: list[str]) -> None:
        """Take these cases, and the random numbers of a federation's site. Site 0 has those of a plain run."""
        self._entropy = (*self._entropy[:2], stream)
        self._split = training, validation or training  # nnU-Net's loader needs some cases

    def do_split(self) -> tuple[list[str], list[str]]:
        return self._split or super().do_split()

    def resolve(
        self, plans: dict, configuration: dict, dataset_json: dict, stored: StoredPlans | None
    ) -> dict[str, Any]:
        """Return ``configuration`` with every setting of this trainer written out. Runs before nnU-Net's set-up."""
        raise NotImplementedError

    def initialize(self) -> None:
        torch.manual_seed(derive_seed(*self._entropy, _WEIGHTS))
        super().initialize()

    def initial_network(self) -> torch.nn.Module:
        """The network as ``initialize`` makes it, on the CPU and without any data."""
        torch.manual_seed(derive_seed(*self._entropy, _WEIGHTS))
        managers = self.plans_manager, self.configuration_manager
        channels = determine_num_input_channels(*managers, self.dataset_json), self.label_manager.num_segmentation_heads
        return self.build_network_architecture(*managers, *channels, self.enable_deep_supervision)

    def prepare_steps(self, batch_size: int | None = None) -> None:
        """Do the one-time work that precedes the first step, for batches of ``batch_size`` or else of the plans."""

    def release_step_memory(self) -> None:
        """Free the device memory that is kept from one step to the next."""
        self.optimizer.zero_grad(set_to_none=True)

    def compute_gradients(self, batch: dict[str, Any]) -> None:
        """Set the parameters' gradients to those of ``batch``, with no loss scale, clipping or step."""
        self.optimizer.zero_grad(set_to_none=True)
        target = batch["target"]
        target = [part.to(self.device) for part in target] if isinstance(target, list) else target.to(self.device)
        unscaled = self.device.type == "cuda" and compute_dtype(self.device) == torch.bfloat16
        with autocast(self.device, torch.bfloat16 if unscaled else torch.float32):
            loss = self.loss(self.network(batch["data"].to(self.device)), target)
        loss.backward()

    def _do_i_compile(self) -> bool:
        """Compiling can take minutes, which a short run would lose from its budget."""
        short = self.budget.seconds < 60 * _WORTH_COMPILING_MINUTES or self.budget.steps < _WORTH_COMPILING_STEPS
        return super()._do_i_compile() and (not short or "nnUNet_compile" in os.environ)

    def _build_loss(self) -> torch.nn.Module:
        loss = super()._build_loss()
        if self.is_ddp and self.configuration_manager.batch_dice:
            compound_loss = loss.loss if self.enable_deep_supervision else loss
            compound_loss.dc = DistributedBatchDiceLoss(compound_loss.dc)
        return loss

    def unwrapped_network(self) -> Any:
        """The network inside DDP and torch.compile."""
        network = self.network.module if self.is_ddp else self.network
        return getattr(network, "_orig_mod", network)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Schedule]:
        optimizer, _ = super().configure_optimizers()
        return optimizer, Schedule(optimizer, self.initial_lr, self.budget)

    def get_dataloaders(self) -> tuple[BatchStream, BatchStream]:
        workers = get_worker_count(self.device)
        pin = self.device.type == "cuda"
        with environment({WORKERS_VARIABLE: "0"}):  # nnU-Net's loaders, without its workers
            training, validation = (augmenter.data_loader for augmenter in super().get_dataloaders())
        if self.settings.seed is not None:
            disable_blur_benchmark(training.transforms)
        validated = self.current_epoch * self.num_val_iterations_per_epoch
        channel_count = determine_num_input_channels(self.plans_manager, self.configuration_manager, self.dataset_json)
        target_bytes = len(self.label_manager.foreground_regions) + 2 if self.label_manager.has_regions else 3
        options = (pin, 4 * channel_count + target_bytes)
        return (
            BatchStream(training, (*self._entropy, _TRAINING_BATCHES), self.budget.position.step, workers, *options),
            BatchStream(validation, (*self._entropy, _VALIDATION_BATCHES), validated, workers // 2, *options),
        )

    def run_training(self) -> None:
        """nnU-Net's loop and hooks, but the budget may end it, and a checkpoint be due, in the middle of an epoch."""
        if self.local_rank == 0:
            remove_partials(Path(self.output_folder))
        self.on_train_start()
        try:
            with autotune_convolutions(True):
                if not self.budget.spent:
                    self.prepare_steps()
                self.budget.start_clock()
                while not self.budget.spent:
                    self.run_epoch()
        finally:
            self.release_step_memory()
            self.dataloader_train.close()
            self.dataloader_val.close()
        position = self.budget.position
        if self._non_finite_steps >= min(_MAX_NON_FINITE_AT_END, position.step):
            raise self._diverged(f"the loss was not finite in the last {self._non_finite_steps} steps")
        self._non_finite_steps = 0
        self.print_to_log_file(f"Trained for {position.step} steps in {position.seconds / 60:.1f} minutes.")
        self.on_train_end()

    def run_epoch(self) -> None:
        self.on_epoch_start()
        self.on_train_epoch_start()
        position = self.budget.position
        self._epoch_losses.clear()
        self.run_step()
        while position.step_in_epoch < self.num_iterations_per_epoch and not self.budget.spent:
            self._save_if_due()
            self.run_step()
        self._read_losses()
        self.on_train_epoch_end([{"loss": loss} for loss in self._epoch_losses])
        share, position.step_in_epoch = position.step_in_epoch / self.num_iterations_per_epoch, 0
        with torch.no_grad():
            self.on_validation_epoch_start()
            batches = range(math.ceil(share * self.num_val_iterations_per_epoch))
            self.on_validation_epoch_end([self.validation_step(next(self.dataloader_val)) for _ in batches])
        self.on_epoch_end()
        self.budget.read_clock()
        if not self.budget.spent:
            self._save_if_due()

    def begin_step(self) -> None:
        """Set the random state and the learning rate of the step that is about to be taken."""
        seed_generators(derive_seed(*self._entropy, _STEPS, self.budget.position.step), self.device)
        self.lr_scheduler.step()

    def run_step(self) -> None:
        """Train on the next batch."""
        batch = next(self.dataloader_train)
        self.begin_step()
        self._unread_losses.append(torch.as_tensor(self.train_step(batch)["loss"]))
        if len(self._unread_losses) >= self.budget.sync_interval:
            self._read_losses()
        self.budget.count_step()
        self.on_step(self.budget)

    def _read_losses(self) -> None:
        """Wait for the losses that are still on the device, and stop a run that has diverged."""
        losses = torch.stack(self._unread_losses).tolist() if self._unread_losses else []
        self._unread_losses.clear()
        self._epoch_losses += losses
        for loss in losses:
            self._non_finite_steps = 0 if math.isfinite(loss) else self._non_finite_steps + 1
            if self._non_finite_steps >= _MAX_NON_FINITE_STEPS:
                raise self._diverged(f"the loss was not finite for {self._non_finite_steps} steps in a row")

    def _diverged(self, cause: str) -> CrswinError:
        return CrswinError(
            f"Training stopped at step {self.budget.position.step}: {cause}. The checkpoints in {self.output_folder} "
            "are from before that. Check the scans for extreme values or train with a lower learning rate."
        )

    def _save_if_due(self) -> None:
        interval = min(60 * self.settings.checkpoint_minutes, max(self.budget.seconds / 10, 30))
        if self.budget.position.seconds - self._saved_at >= interval:
            self._saved_at = self.budget.position.seconds
            self.current_epoch -= 1  # nnU-Net saves at the end of an epoch, and stores the number of the next one
            self.save_checkpoint(str(Path(self.output_folder) / "checkpoint_latest.pth"))
            self.current_epoch += 1

    def save_checkpoint(self, filename: str) -> None:
        self._read_losses()
        if self._non_finite_steps:
            return
        if not torch.stack([weight.isfinite().all() for weight in self.network.state_dict().values()]).all():
            raise self._diverged("some weights are not finite")
        if self.local_rank != 0 or self.disable_checkpointing:
            return
        # PyTorch's schedulers keep their state in the parameter groups too, and nnU-Net saves those.
        self.optimizer.param_groups[0][_POSITION] = asdict(self.budget.position)
        with atomic_file(Path(filename)) as partial:
            super().save_checkpoint(str(partial))

    def load_checkpoint(self, filename_or_checkpoint: str | Path) -> None:
        checkpoint = Path(filename_or_checkpoint)
        latest = checkpoint.with_name("checkpoint_latest.pth")
        # A run that ends deletes its latest checkpoint. One that is still there is of a later, unfinished run.
        if self.continuing and checkpoint.name == "checkpoint_final.pth" and latest.is_file():
            checkpoint = latest
        super().load_checkpoint(str(checkpoint))
        self.budget.position = Position(**self.optimizer.param_groups[0][_POSITION])
        self._saved_at = self.budget.position.seconds
        for values in self.logger.get_checkpoint().values():
            del values[self.current_epoch :]  # an unfinished epoch logs its start again
