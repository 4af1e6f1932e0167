"""Chooses the kernel and the precision in which a tensor is computed."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def eager_on_cpu(tensor: Tensor) -> bool:
    """Whether hand-written CPU paths apply. On a GPU and under torch.compile, PyTorch's own kernels are the better."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def full_precision(tensor: Tensor) -> Tensor:
    """Undo autocast's narrowing, so that sums and squares neither overflow nor lose digits."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``, but as a 1x1 convolution in float32 on a CPU: on AMD's, oneDNN is twice as fast as MKL."""
    if not eager_on_cpu(tokens) or tokens.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return F.linear(tokens, weight, bias)
    column = tokens.reshape(1, -1, 1, tokens.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(column, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*tokens.shape[:-1], -1)


class Linear(nn.Linear):
    def forward(self, tokens: Tensor) -> Tensor:
        return linear(tokens, self.weight, self.bias)
