"""Muon (Jordan et al., 2024): momentum whose matrices are made orthogonal before they are applied.

A plain step is ruled by a few strong directions. With all singular values near 1, the rare ones learn as fast.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Jordan's polynomial, which five times over maps (0, 1] to about 1
_ITERATIONS = 5
_ADAM_RMS = 0.2  # the size of AdamW's steps, so that one learning rate serves both (Liu et al., 2025)
_SMALLEST_SIDE = 8  # leaves out classifiers, whose few rows should not be forced apart
_MAX_PADDED_ELEMENTS = 2**20  # a larger matrix saturates a GPU without batching


def hidden_matrices(network: nn.Module) -> list[Tensor]:
    """The weights of linear layers and of convolutions that mix their channels."""
    layers = (nn.Linear, nn.modules.conv._ConvNd)
    weights = [m.weight for m in network.modules() if isinstance(m, layers) and getattr(m, "groups", 1) == 1]
    return [weight for weight in weights if min(weight.flatten(1).shape) >= _SMALLEST_SIDE]


def orthogonalized(matrices: Tensor) -> Tensor:
    """About U V' for each U S V' of (matrices, rows, columns)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    result = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = result @ result.mT
        result = torch.baddbmm(result, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), result, beta=a)
    return result


class _MatrixBatch:
    """Weights that are orthogonalised in one call.

    If their shapes differ, each matrix is transposed to be wide, and padded with zeros. Zero rows and columns stay
    zero and do not change the rest of the result. Two index tables do the padding and its inverse in one gather each.
    """

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        shapes = [weight.flatten(1).shape for weight in weights]
        self._sizes = [weight.numel() for weight in weights]
        self._scales = [_ADAM_RMS * math.sqrt(max(shape)) for shape in shapes]
        self._shape = (len(weights), *shapes[0])
        self._indices: tuple[Tensor, Tensor] | None = None
        if len(set(shapes)) > 1:
            self._shape = (len(weights), max(map(min, shapes)), max(map(max, shapes)))
            self._indices = self._build_indices(shapes, weights[0].device)

    def _build_indices(self, shapes: list[torch.Size], device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the flat index of each padded element, where the last index is a zero, and the inverse table."""
        total_size = sum(self._sizes)
        slots = torch.arange(math.prod(self._shape), dtype=torch.int32, device=device).view(self._shape)
        submatrices = [slot[: min(shape), : max(shape)] for slot, shape in zip(slots, shapes, strict=True)]
        matrices = [part if part.shape == shape else part.T for part, shape in zip(submatrices, shapes, strict=True)]
        unpadding = torch.cat([matrix.flatten() for matrix in matrices])
        padding = torch.full_like(slots.flatten(), total_size)
        padding[unpadding] = torch.arange(total_size, dtype=torch.int32, device=device)
        return padding, unpadding

    def apply_update(self, directions: Sequence[Tensor], learning_rate: Tensor, dtype: torch.dtype | None) -> None:
        """Move each weight against its orthogonalised direction, which is computed in ``dtype`` if that is given."""
        flat = torch.cat([direction.flatten() for direction in directions]).to(dtype)
        if self._indices:
            flat = nn.functional.pad(flat, (0, 1)).index_select(0, self._indices[0])
        flat = orthogonalized(flat.view(self._shape)).flatten()
        if self._indices:
            flat = flat.index_select(0, self._indices[1])
        parts = (flat.to(learning_rate.dtype) * learning_rate).split(self._sizes)
        updates = [part.view(weight.shape) for part, weight in zip(parts, self.weights, strict=True)]
        torch._foreach_mul_(updates, self._scales)
        torch._foreach_sub_(self.weights, updates)


def _group_matrices(weights: Sequence[Tensor], pad: bool) -> list[_MatrixBatch]:
    """Group by shape, or with ``pad`` by the power of two above the shorter side."""
    groups = defaultdict(list)
    for weight in weights:
        shape = weight.flatten(1).shape
        is_padded = pad and weight.numel() <= _MAX_PADDED_ELEMENTS
        groups[(min(shape) - 1).bit_length() if is_padded else shape].append(weight)
    return [_MatrixBatch(group) for group in groups.values()]


class MuonAdamW(torch.optim.AdamW):
    """AdamW, but Muon for the groups marked ``orthogonalize``. PyTorch's own Muon takes no convolutions.

    Attributes:
        found_inf: None, or a float32 scalar on the device, as in PyTorch's fused optimisers. If it is 1, ``step``
            changes no weight and no moment. The gradients must be finite in either case.
        pad_matrices: Whether to trade arithmetic for fewer launches. The default is to do so off the CPU.
    """

    def __init__(self, groups: Sequence[dict[str, Any]], learning_rate: float, dtype: torch.dtype) -> None:
        super().__init__(groups, learning_rate, fused=True)
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else None
        self.found_inf: Tensor | None = None
        self.pad_matrices = any(weight.device.type != "cpu" for group in groups for weight in group["params"])
        self._batches: dict[tuple[int, ...], list[_MatrixBatch]] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                (self._step_muon if group.get("orthogonalize") else self._step_adamw)(weights, group)

    def _get_states(self, weights: list[Tensor], *moment_names: str) -> list[list[Tensor]]:
        """Return the step counts and then each named moment. AdamW loads no state that lacks a step count."""
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = weight.new_zeros((), dtype=torch.float32)
                state.update({name: torch.zeros_like(weight) for name in moment_names})
        return [[state[name] for state in states] for name in ("step", *moment_names)]

    def _step_adamw(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        step_counts, means, squares = self._get_states(weights, "exp_avg", "exp_avg_sq")
        gradients: Any = [weight.grad for weight in weights]
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1]}
        adamw(weights, gradients, means, squares, [], step_counts, fused=True, found_inf=self.found_inf, **options)

    def _step_muon(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        _, momenta = self._get_states(weights, "momentum")
        gradients: Any = [weight.grad for weight in weights]
        enabled = weights[0].new_ones(())
        if self.found_inf is not None:
            enabled -= self.found_inf
            gradients = torch._foreach_mul(gradients, enabled)
        learning_rate = group["lr"] * enabled
        torch._foreach_mul_(momenta, 1 - (1 - _MOMENTUM) * enabled)
        torch._foreach_add_(momenta, gradients, alpha=1 - _MOMENTUM)
        torch._foreach_mul_(weights, 1 - group["weight_decay"] * learning_rate)
        key = tuple(map(id, weights))
        directions = dict(zip(key, torch._foreach_lerp(gradients, momenta, _MOMENTUM), strict=True))
        if key not in self._batches:
            self._batches[key] = _group_matrices(weights, self.pad_matrices)
        for batch in self._batches[key]:
            batch.apply_update([directions[id(weight)] for weight in batch.weights], learning_rate, self.dtype)
