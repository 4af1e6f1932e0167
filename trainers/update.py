"""Clips the gradients and updates the weights. The condition for skipping a step is evaluated on the device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from crswin_nnunet.trainers.muon import MuonAdamW

_NORM_EPSILON = 1e-6  # as in clip_grad_norm_


def update_weights(
    optimizer: MuonAdamW, scaler: torch.amp.GradScaler, flat_gradient: Tensor, max_norm: float | None
) -> Tensor:
    """Unscale, clip to ``max_norm`` and step, unless a gradient is not finite.

    Args:
        optimizer: Its parameters' gradients are views of ``flat_gradient``.
        scaler: The scaler whose scale is in the gradients. It is updated.
        flat_gradient: All gradients as one vector.
        max_norm: The limit of the gradients' L2 norm, or None.

    Returns:
        A boolean scalar on the device, which is true if the step was skipped.
    """
    scaler.unscale_(optimizer)
    norm = torch.linalg.vector_norm(flat_gradient)
    is_skipped = ~norm.isfinite()
    if max_norm:
        flat_gradient.mul_((max_norm / (norm + _NORM_EPSILON)).clamp_max(1))
    flat_gradient.masked_fill_(is_skipped, 0)
    optimizer.found_inf = None if flat_gradient.is_mps else is_skipped.float()  # MPS's fused AdamW lacks it
    try:
        if optimizer.found_inf is not None or not is_skipped:
            optimizer.step()
    finally:
        optimizer.found_inf = None
    scaler.update()
    return is_skipped


def preserve_statistics(network: nn.Module) -> Callable[[Tensor], None]:
    """Copy the network's running statistics, and return a function that restores them if its argument is true."""
    buffers = [buffer for buffer in network.buffers() if buffer.is_floating_point()]
    if not buffers:
        return lambda condition: None
    original = torch.cat([buffer.flatten() for buffer in buffers])

    def restore_statistics(condition: Tensor) -> None:
        values = torch.where(condition, original, _flatten_dense_tensors(buffers))
        torch._foreach_copy_(buffers, _unflatten_dense_tensors(values, buffers))

    return restore_statistics
