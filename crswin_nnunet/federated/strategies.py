"""How the sites' updates become the next global weights. Each strategy is a weighted mean and a step along it.

FedProx and FedBN differ from FedAvg at the sites only: see ``Learner`` and ``NetworkTensors``.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from crswin_nnunet.federated.messages import Tensors
from crswin_nnunet.federated.settings import Federation

_BETA_1, _BETA_2, _TAU = 0.9, 0.99, 1e-3  # FedAdam's, as Reddi et al. recommend them


class Work(NamedTuple):
    """What stands behind one update."""

    cases: int
    steps: int


class Aggregator:
    """``moments`` is FedAdam's state, which is changed in place."""

    def __init__(self, settings: Federation, trained: Collection[str], moments: Tensors) -> None:
        self.settings, self.trained, self.moments = settings, trained, moments

    def size(self, cases: int) -> float:
        return cases if self.settings.weighting == "cases" else 1

    def weight(self, work: Work) -> float:
        """FedNova averages each site's change per step, so that more steps do not mean more say."""
        return self.size(work.cases) / (work.steps if self.settings.aggregation == "fednova" else 1)

    def step(self, weights: Tensors, mean_change: Tensors, works: Sequence[Work]) -> Tensors:
        """Running statistics stop at the mean, since a longer step could make a variance negative."""
        stretch = self._effective_steps(works) if self.settings.aggregation == "fednova" else 1.0
        result = {}
        for name, weight in weights.items():
            change = mean_change[name]
            if name in self.trained:
                change = self._adam(name, change) if self.settings.aggregation == "fedadam" else stretch * change
            result[name] = (weight + change).to(weight.dtype)
        return result

    def _effective_steps(self, works: Sequence[Work]) -> float:
        """Wang et al. move by (sum p tau) (sum p change / tau). The mean has been divided by sum p / tau."""
        total = sum(self.size(work.cases) for work in works)
        return sum(self.size(work.cases) * work.steps for work in works) * sum(map(self.weight, works)) / total**2

    def _adam(self, name: str, change: torch.Tensor) -> torch.Tensor:
        """Algorithm 2 of Reddi et al., which has no bias correction."""
        change = change.float()
        first = self.moments.setdefault(f"first/{name}", torch.zeros_like(change))
        second = self.moments.setdefault(f"second/{name}", torch.full_like(change, _TAU**2))
        first.lerp_(change, 1 - _BETA_1)
        second.lerp_(change.square(), 1 - _BETA_2)
        return self.settings.server_learning_rate * first / (second.sqrt() + _TAU)
