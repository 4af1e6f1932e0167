"""Measures how long a training step takes, which tells the planner how many steps a limit in minutes allows."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from crswin_nnunet.cuda_graphs import GraphedFunction
from crswin_nnunet.devices import autocast, wait_for_device

_PROBE_EDGE = 64
_REPEAT_COUNT = 3


def measure_step_seconds(network: nn.Module, shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> float:
    """Return the time of an uncompiled forward and backward pass of ``network`` over a batch of ``shape``.

    A GPU replays the whole batch as a CUDA graph, as in training. Elsewhere, or if that fails, one small sample is
    timed and scaled by the number of voxels.
    """
    parameters = list(network.to(device).parameters())

    def run_pass(image: Tensor) -> Tensor:
        with autocast(device, dtype):
            loss = network(image).mean()
        return torch.autograd.grad(loss, parameters, materialize_grads=True)[0]

    if device.type == "cuda":
        try:
            return _time_calls(GraphedFunction(run_pass, parameters), torch.randn(*shape, device=device))
        except RuntimeError:  # The GPU that plans may be smaller than the one that trains.
            pass
    probe = torch.randn(1, shape[1], *(min(edge, _PROBE_EDGE) for edge in shape[2:]), device=device)
    return _time_calls(run_pass, probe) * math.prod(shape) / probe.numel()


def _time_calls(function: Callable[[Tensor], Tensor], image: Tensor) -> float:
    durations = []
    for _ in range(1 + _REPEAT_COUNT):
        start_time = time.perf_counter()
        function(image)
        wait_for_device(image.device)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:])
