"""One of our trainers, driven a round at a time."""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from crswin_nnunet.devices import autotune_convolutions
from crswin_nnunet.environment import environment, nnunet_variables
from crswin_nnunet.federated.local_data import LocalData, Split
from crswin_nnunet.federated.messages import Refusal, Score, Task, Train, Update
from crswin_nnunet.federated.models import make_trainer
from crswin_nnunet.federated.tensors import CPU, NetworkTensors, copied

Batch = dict[str, Any]
_KEPT_PATCH_BYTES = 16 * 2**20  # validation patches are the same in each round, and up to this size are kept
_LAST_STEPS = 3  # training has diverged if none of these had a finite loss
_LOSS_SCALE = 1024  # keeps a validation gradient above float16's smallest number


def pseudo_dice(outputs: list[dict[str, Any]]) -> float | None:
    """The mean over regions of the Dice of all voxels in these validation steps."""
    found, extra, missed = (
        np.sum([output[key] for output in outputs], axis=0) for key in ("tp_hard", "fp_hard", "fn_hard")
    )
    sizes = 2 * found + extra + missed
    return float(np.mean(2 * found[sizes > 0] / sizes[sizes > 0])) if sizes.any() else None


class Learner:
    """Trains and scores whatever weights its network holds."""

    def __init__(self, task: Task, data: LocalData, split: Split, device: torch.device) -> None:
        self.task, self.split = task, split
        plans = data.prepare(task)
        # Compiling takes minutes, for which the server and the other sites would wait.
        with environment(nnunet_variables(data.root) | {"nnUNet_compile": os.environ.get("nnUNet_compile", "0")}):  # noqa: SIM112
            self.trainer = make_trainer(task, plans, device)
            self.trainer.train_as_site(task.stream, *split)
            self.trainer.initialize()
            self.training, self.validation = self.trainer.get_dataloaders()
            with autotune_convolutions(True):
                self.trainer.prepare_steps(self.get_step_batch_size())
        self.tensors = NetworkTensors(self.trainer.unwrapped_network(), task.local_norms)
        self._kept: list[Batch] = []

    def get_step_batch_size(self) -> int:
        """Return the number of patches in one pass through the network, as planned."""
        return self.trainer.batch_size

    @autotune_convolutions(True)
    def train(self, request: Train) -> Update:
        trainer, began = self.trainer, time.monotonic()
        trainer.budget.position.step = request.step
        trainer.budget.cover(*request.progress, request.steps)
        trainer.lr_scheduler = replace(trainer.lr_scheduler, peak=trainer.initial_lr * request.learning_rate)
        trainer.logger.get_checkpoint()["val_losses"][:] = request.losses
        trainer.network.train()
        device_losses = []
        patches = 0
        with self._proximal_term(request.proximal), contextlib.closing(self.batches(request)) as batches:  # type: ignore[type-var]
            for batch in batches:
                trainer.begin_step()
                device_losses.append(self.step(batch))
                trainer.budget.count_step()
                patches += len(batch["keys"])
                if request.seconds and time.monotonic() - began >= request.seconds:
                    break
        losses = torch.stack(device_losses).tolist()
        if not np.isfinite(losses[-_LAST_STEPS:]).any():
            raise Refusal("its training diverged")
        weights, loss = copied(self.tensors.shared, CPU), float(np.mean(losses, where=np.isfinite(losses)))
        return Update(tensors=weights, steps=len(losses), patches=patches, seconds=time.monotonic() - began, loss=loss)

    def batches(self, request: Train) -> Iterator[Batch]:
        """A generator of the round's batches. Each is drawn from its number, so a repeated round has the same."""
        yield from self.training.iter_batches(request.step, request.steps, request.batch_size)

    def step(self, batch: Batch) -> torch.Tensor:
        """Take one step, and return its loss without waiting for the device."""
        return torch.as_tensor(self.trainer.train_step(batch)["loss"])

    @contextlib.contextmanager
    def _proximal_term(self, mu: float) -> Iterator[None]:
        """FedProx adds mu/2 |w - w_global|^2 to the loss, and so mu (w - w_global) to the gradient."""
        anchors = [(weight, weight.detach().clone()) for weight in self.tensors.trained.values() if mu]

        @torch.no_grad()
        def pull(*_: Any) -> None:
            for weight, anchor in anchors:
                if weight.grad is not None:
                    weight.grad.add_(weight - anchor, alpha=mu)

        with self.trainer.optimizer.register_step_pre_hook(pull):
            yield

    def score(self, gradient: bool) -> Score:
        """nnU-Net's pseudo Dice and loss, on the same validation patches each time."""
        if not self.split.validation:
            raise Refusal("it has no validation cases")
        trainer, began = self.trainer, time.monotonic()
        trainer.network.eval()
        trainer.optimizer.zero_grad(set_to_none=True)
        norms = [layer for layer in trainer.network.modules() if isinstance(layer, _BatchNorm)]
        outputs = [self._validate(batch, gradient and not norms) for batch in self._validation_batches()]
        dice = pseudo_dice(outputs)
        if gradient and norms:
            # With its statistics held still, BatchNorm would blame the weights for shifts that the statistics undo.
            for norm in norms:
                norm.train()
            outputs = [self._validate(batch, gradient=True) for batch in self._validation_batches()]
        loss = float(np.mean([output["loss"] for output in outputs]))
        if not math.isfinite(loss):
            raise Refusal("its validation loss is not finite")
        weights = self.tensors.trained if gradient else {}
        sums = copied({k: torch.zeros_like(w) if w.grad is None else w.grad for k, w in weights.items()}, CPU)
        return Score(
            tensors={name: total.div_(_LOSS_SCALE * len(outputs)) for name, total in sums.items()},
            dice=dice,
            loss=loss,
            patches=len(outputs) * trainer.batch_size,
            seconds=time.monotonic() - began,
        )

    def _validate(self, batch: Batch, gradient: bool) -> dict[str, Any]:
        losses: list[torch.Tensor] = []  # nnU-Net's step returns the loss without its graph
        watch = self.trainer.loss.register_forward_hook(lambda _module, _inputs, loss: losses.append(loss))
        with watch, torch.set_grad_enabled(gradient):
            output = self.trainer.validation_step(batch)
        if gradient:
            (losses[-1] * _LOSS_SCALE).backward()
        return output

    def _validation_batches(self) -> Iterator[Batch]:
        trainer, cases = self.trainer, itertools.cycle(self.split.validation)
        for number in range(trainer.num_val_iterations_per_epoch):
            names = list(itertools.islice(cases, trainer.batch_size))
            is_cached = number < len(self._kept)
            batch = self._kept[number] if is_cached else self.validation.get_batch(number, case_names=names)
            # nnU-Net's step overwrites the ignore label in the batch that it is given.
            fits = (number + 1) * batch["data"].nbytes <= _KEPT_PATCH_BYTES
            if fits and number == len(self._kept) and not trainer.label_manager.has_ignore_label:
                self._kept.append(batch)
            yield batch
