"""The two kinds of transformer block. Tokens are (batch, depth, height, width, channels) throughout."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from crswin_nnunet.networks import kernels
from crswin_nnunet.networks.attention import attend
from crswin_nnunet.networks.kernels import Linear
from crswin_nnunet.networks.windows import Shape, map_windows


def _offset_index(window: Shape) -> Tensor:
    """For each pair of tokens in a window, the place of their offset in a flat bias table: (*window, *window)."""
    depth, height, width = window
    z, y, x = torch.meshgrid(torch.arange(depth), torch.arange(height), torch.arange(width), indexing="ij")
    place = ((z * (2 * height - 1) + y) * (2 * width - 1) + x).flatten()
    return (place[:, None] - place[None, :] + place[-1]).view(*window, *window)


class SwinAttention(nn.Module):
    """Attention in (shifted) windows with a relative position bias (Eq. 2)."""

    offset_index: Tensor

    def __init__(self, width: int, heads: int, window: Shape, shifted: bool) -> None:
        super().__init__()
        self.heads, self.window, self.shifted = heads, window, shifted
        self.qkv = Linear(width, 3 * width)
        self.proj = Linear(width, width)
        self.bias_table = nn.Parameter(0.02 * torch.randn(heads, *(2 * size - 1 for size in window)))
        self.register_buffer("offset_index", _offset_index(window), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.proj(map_windows(tokens, self.window, self.shifted, self.qkv, self._attend))

    def _attend(self, qkv: Tensor, shape: Shape, mask: Tensor | None) -> Tensor:
        d, h, w = shape
        index = self.offset_index[:d, :h, :w, :d, :h, :w].flatten()
        bias = self.bias_table.flatten(1).gather(1, index.expand(self.heads, -1))
        return attend(qkv, self.heads, bias.view(self.heads, math.prod(shape), -1), mask)


class StripeAttention(nn.Module):
    """One arm of the cross: attention in stripes, plus a depthwise convolution of V inside each (LePE, Eq. 3)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Linear(width, 3 * width // 2)
        self.lepe = nn.Conv2d(width // 2, width // 2, kernel_size=3, padding=1, groups=width // 2)

    def forward(self, tokens: Tensor, stripe: Shape) -> Tensor:
        return map_windows(tokens, stripe, False, self.qkv, self._attend)

    def _attend(self, qkv: Tensor, shape: Shape, mask: Tensor | None) -> Tensor:
        value = qkv[..., -self.lepe.in_channels :].contiguous().unflatten(1, shape[1:])
        position = self.lepe(value.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1, 2)
        return attend(qkv, self.heads, mask=mask) + position


class CSWinAttention(nn.Module):
    """Half the heads attend in horizontal stripes of a slice, half in vertical ones. Stripe width 0 is the slice."""

    def __init__(self, width: int, heads: int, stripe_width: int) -> None:
        super().__init__()
        self.stripe_width = stripe_width
        self.horizontal = StripeAttention(width, heads // 2)
        self.vertical = StripeAttention(width, heads // 2)
        self.proj = Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        height, width = tokens.shape[2:4]
        horizontal = self.horizontal(tokens, (1, self.stripe_width or height, width))
        vertical = self.vertical(tokens, (1, height, self.stripe_width or width))
        return self.proj(torch.cat([horizontal, vertical], dim=-1))


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = Linear(width, hidden), Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.fc1(tokens)
        if not (hidden.requires_grad and kernels.eager_on_cpu(hidden)):
            return self._finish(hidden)
        # GELU's output is a quarter of what a block would keep for its backward pass, and is cheap to make again.
        # A GPU stores it in half precision, and torch.compile chooses by itself what to recompute.
        return checkpoint(self._finish, hidden, use_reentrant=False, preserve_rng_state=False)

    def _finish(self, hidden: Tensor) -> Tensor:
        return self.fc2(F.gelu(hidden))


class Block(nn.Module):
    """Pre-norm attention and MLP, each with a residual connection (Eqs. 4 and 5) and stochastic depth."""

    def __init__(self, attention: nn.Module, width: int, mlp_ratio: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1 = nn.LayerNorm(width)
        self.attention = attention
        self.norm2 = nn.LayerNorm(width)
        self.mlp = MLP(width, mlp_ratio * width)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self._add(tokens, self.attention(self.norm1(tokens)))
        return self._add(tokens, self.mlp(self.norm2(tokens)))

    def _add(self, tokens: Tensor, branch: Tensor) -> Tensor:
        if not self.training or self.drop_path == 0:
            return tokens + branch
        kept = torch.rand(len(tokens), 1, 1, 1, 1, device=tokens.device) >= self.drop_path
        return torch.addcmul(tokens, branch, kept.to(tokens.dtype) / (1 - self.drop_path))
