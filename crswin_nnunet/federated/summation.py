"""The weighted mean of the sites' changes, built one update at a time."""

import torch

from crswin_nnunet.federated.messages import Refusal, Tensors, Update


def check_tensors(received: Tensors, expected: Tensors) -> None:
    if received.keys() != expected.keys():
        raise Refusal("its tensors have other names than the model's")
    for name, tensor in received.items():
        if (tensor.shape, tensor.dtype) != (expected[name].shape, expected[name].dtype):
            raise Refusal(f"{name} has the wrong shape or type")
        if not tensor.sum(dtype=torch.float64).isfinite():
            raise Refusal(f"{name} is not finite")


class Summation:
    """All that a strategy learns of the updates. Sums are in float64, so the order of arrival does not show."""

    def __init__(self, weights: Tensors) -> None:
        self.weights = weights
        self._sum: Tensors = {}
        self._total = 0.0

    def add(self, site: str, update: Update, weight: float) -> Tensors | None:
        """Return the site's weights if the server may see them. An unusable update raises ``Refusal``, unadded."""
        check_tensors(update.tensors, self.weights)
        for name, tensor in update.tensors.items():
            if name not in self._sum:
                self._sum[name] = torch.zeros_like(tensor, dtype=torch.float64)
            self._sum[name].add_(tensor, alpha=weight)
        self._total += weight
        return update.tensors

    def mean_change(self) -> Tensors:
        """The weighted mean of the sites' weights minus the global ones, in float64."""
        return {name: total / self._total - self.weights[name] for name, total in self._sum.items()}
