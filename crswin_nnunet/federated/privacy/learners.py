"""Learners of which everything that leaves the site is either public or noised and charged."""

import functools
import itertools
import math
import secrets
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from crswin_nnunet.federated.learner import Batch, Learner, pseudo_dice
from crswin_nnunet.federated.local_data import LocalData
from crswin_nnunet.federated.messages import Refusal, Score, Task, Tensors, Train, Update
from crswin_nnunet.federated.privacy.accounting import Charge
from crswin_nnunet.federated.privacy.allowance import UPDATE_SENSITIVITY
from crswin_nnunet.federated.privacy.cohort import SCORE_NORM, Cohort
from crswin_nnunet.federated.privacy.errors import BudgetSpent
from crswin_nnunet.federated.privacy.mechanisms import clipped, noised, poisson_sample
from crswin_nnunet.federated.privacy.vectors import as_tensors, as_vector
from crswin_nnunet.federated.tensors import flattened


class PrivateLearner(Learner):
    """What both kinds of differential privacy treat alike."""

    def __init__(self, task: Task, data: LocalData, cohort: Cohort, device: torch.device) -> None:
        super().__init__(task, data, cohort.split, device)
        self.privacy, self.cohort, self.schedule = task.privacy, cohort, cohort.schedule

    def spend(self, planned: Charge, request: Train) -> float:
        return self.cohort.for_training.spend(planned, left=self.task.rounds - request.round + 1)

    def public_update(self, request: Train, weights: Tensors, batch_size: int) -> Update:
        """Without the loss, and without the true time and number of patches, which would count the patients."""
        epsilon = self.cohort.epsilon()
        return Update(tensors=weights, steps=request.steps, patches=request.steps * batch_size, epsilon=epsilon)

    def score(self, gradient: bool) -> Score:
        """The mean pseudo Dice of the held-out patients, from a noised sum and a noised count."""
        if not (size := self.cohort.sizes.held_out):
            raise Refusal("it has no validation cases")
        try:
            noise = self.cohort.for_scores.spend(self.schedule.each_round, left=1)
        except BudgetSpent:  # after repeated rounds; the training may still go on
            return Score(dice=None, loss=None, patches=0)
        self.trainer.network.eval()
        patches = math.ceil(self.trainer.num_val_iterations_per_epoch * self.trainer.batch_size / size)
        total = sum((self._patient_score(cases, patches) for cases in self.cohort.held_out.values()), torch.zeros(2))
        centred, half_count = noised(total, noise * SCORE_NORM).tolist()
        dice = float(np.clip(0.5 + centred / max(2 * half_count, 1), 0, 1))
        return Score(dice=dice, loss=None, patches=patches * size)

    @torch.no_grad()
    def _patient_score(self, cases: Sequence[str], patches: int) -> Tensor:
        names = enumerate(itertools.islice(itertools.cycle(cases), patches))
        batches = (self.validation.get_batch(number, case_names=[name]) for number, name in names)
        dice = pseudo_dice([self.trainer.validation_step(batch) for batch in batches])
        return torch.zeros(2) if dice is None else clipped(torch.tensor([dice - 0.5, 0.5]), SCORE_NORM)


class PatientLearner(PrivateLearner):
    """DP-SGD (Abadi et al.), with a patient as the unit."""

    def __init__(self, task: Task, data: LocalData, cohort: Cohort, device: torch.device) -> None:
        super().__init__(task, data, cohort, device)
        state = self.tensors.shared | self.tensors.local
        if not all(isinstance(tensor, nn.Parameter) for tensor in state.values()):
            raise Refusal("DP-SGD cannot protect BatchNorm's running statistics. Use a network with instance norm")
        self._weights = [weight for weight in state.values() if weight.requires_grad]
        self._planned = functools.lru_cache(1)(self.schedule.steps)
        self._noise = 0.0

    def get_step_batch_size(self) -> int:
        return 1

    @property
    def batch_size(self) -> int:
        return min(self.privacy.patients_per_step, self.cohort.sizes.training)

    @property
    def rate(self) -> float:
        return self.batch_size / self.cohort.sizes.training

    def train(self, request: Train) -> Update:
        self._noise = self.spend(self._planned(self.rate, request.steps), request)
        return self.public_update(request, super().train(request).tensors, self.batch_size)

    def batches(self, request: Train) -> Iterator[Batch]:
        for _ in range(request.steps):
            patients = poisson_sample(list(self.cohort.training.values()), self.rate)
            yield {"keys": [secrets.choice(cases) for cases in patients]}

    def step(self, batch: Batch) -> Tensor:
        """An empty batch is a step too."""
        mean = noised(self.clipped_sum(batch["keys"]), self._noise * self.privacy.clip).div_(self.batch_size)
        for weight, part in zip(self._weights, mean.split([w.numel() for w in self._weights]), strict=True):
            weight.grad = torch.empty_like(weight).copy_(part.view(weight.shape))
        self.trainer.optimizer.step()
        return torch.zeros(())  # the loss is not private, so nothing may depend on it

    def clipped_sum(self, cases: Sequence[str]) -> Tensor:
        total = torch.zeros(sum(weight.numel() for weight in self._weights), device=self.trainer.device)
        for case in cases:
            total += clipped(self._gradient(case), self.privacy.clip)
        return total

    def _gradient(self, case: str) -> Tensor:
        """Of one patch alone, so that batch Dice has no batch. Shared random numbers would tie it to the others."""
        patch = self.training.get_batch(secrets.randbits(64), case_names=[case])
        torch.manual_seed(secrets.randbits(63))
        self.trainer.compute_gradients(patch)
        return flattened(torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self._weights)


class UpdateLearner(PrivateLearner):
    """The paper's mechanism: ordinary training, and then the whole change is clipped and noised."""

    def train(self, request: Train) -> Update:
        noise = self.spend(self.schedule.each_round, request)
        start = as_vector(request.tensors)
        change = clipped(as_vector(self._trained(request)) - start, self.privacy.clip)
        weights = as_tensors(start + noised(change, noise * UPDATE_SENSITIVITY * self.privacy.clip), request.tensors)
        for name, tensor in weights.items():
            if name.endswith("running_var"):
                tensor.abs_()
        return self.public_update(request, weights, request.batch_size)

    def _trained(self, request: Train) -> Tensors:
        """Whether the training diverged depends on the data, so it must not show either."""
        try:
            return super().train(request).tensors if self.cohort.training else request.tensors
        except Refusal as refusal:
            print(f"This round sends noise alone, because {refusal}.")  # noqa: T201
            return request.tensors
