"""How far a run has come, and the learning rate that follows from it."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from crswin_nnunet.devices import is_distributed
from crswin_nnunet.plans.settings import PlateauSettings, RunSettings

_DECAY_EXPONENT = 0.9
_GPU_SYNC_INTERVAL = 25


@dataclass
class Position:
    """What a checkpoint stores of the run's progress."""

    step: int = 0
    step_in_epoch: int = 0
    seconds: float = 0.0


class Budget:
    """Counts steps and seconds towards whichever limit comes first.

    Attributes:
        sync_interval: The number of steps between two readings from the device, each of which makes the host wait.
    """

    def __init__(self, settings: RunSettings, device: torch.device) -> None:
        self.steps = settings.epochs * settings.iterations_per_epoch
        self.seconds = settings.minutes * 60 if settings.minutes else float("inf")
        self.position = Position()
        self.sync_interval = 1 if device.type == "cpu" else _GPU_SYNC_INTERVAL
        self._device = device
        self._origin = 0.0
        self._stretch: tuple[float, float] | None = None

    def cover(self, start: float, end: float, steps: int) -> None:
        """Let the next ``steps`` take the progress from ``start`` to ``end``, as in a federation's round."""
        self.position.step_in_epoch = 0
        self._stretch = start, (end - start) / steps

    def start_clock(self) -> None:
        self._origin = time.monotonic() - self.position.seconds

    def read_clock(self) -> None:
        seconds = time.monotonic() - self._origin
        if is_distributed():
            # Rank 0's clock counts, so that all ranks use one learning rate and stop after the same step.
            shared = torch.tensor(seconds, dtype=torch.float64, device=self._device)
            dist.broadcast(shared, src=0)
            seconds = shared.item()
        self.position.seconds = seconds

    def count_step(self) -> None:
        self.position.step += 1
        self.position.step_in_epoch += 1
        if not is_distributed() or self.position.step % self.sync_interval == 0:
            self.read_clock()

    @property
    def progress(self) -> float:
        """From 0 to 1."""
        if self._stretch:
            return self._stretch[0] + self.position.step_in_epoch * self.progress_of_step
        return min(1.0, max(self.position.step / self.steps, self.position.seconds / self.seconds))

    @property
    def progress_of_step(self) -> float:
        return self._stretch[1] if self._stretch else 1 / self.steps

    @property
    def spent(self) -> bool:
        return self.progress >= 1


def polynomial_decay(budget: Budget) -> float:
    """nnU-Net's and CR-Swin2-VT's decay, as a share of the peak rate."""
    return (1 - budget.progress) ** _DECAY_EXPONENT


def plateau_decay(validation_losses: Iterable[float], settings: PlateauSettings) -> float:
    """Reduce-on-plateau, worked out from the history so that a checkpoint needs no state of it."""
    share, best, stalled = 1.0, math.inf, 0
    for loss in validation_losses:
        best, stalled = (loss, 0) if loss < best else (best, stalled + 1)
        if stalled > settings.patience:
            share, stalled = max(share * settings.factor, settings.floor), 0
    return share


@dataclass(frozen=True)
class Schedule:
    """Sets the rate before each step: a linear warm-up over a share of the run, times a decay."""

    optimizer: torch.optim.Optimizer
    peak: float
    budget: Budget
    warmup: float = 0
    decay: Callable[[Budget], float] = polynomial_decay

    def step(self, _epoch: int | None = None) -> None:
        # The ramp counts the step that is about to be taken, so that the first one moves the weights too.
        ramp = min(1.0, (self.budget.progress + self.budget.progress_of_step) / self.warmup) if self.warmup else 1.0
        for group in self.optimizer.param_groups:
            group["lr"] = self.peak * ramp * self.decay(self.budget)
