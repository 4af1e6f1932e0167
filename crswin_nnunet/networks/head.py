"""From tokens to a logit for each voxel and class.

As published: a linear layer W_v gives each voxel v of a token x a feature vector, LayerNorm (scale g, shift b)
normalises it, and a classifier (A, a) reads it. At 128^3 those features take 400 MB, several times over in training.
With W_v centred over its rows, so that the features have zero mean, the same logits are

    logits_v = (A g W_v) x / sqrt(mean((W_v x)^2) + eps) + (A b + a)

The numerator is one small linear layer. Only the variance needs the features, and it takes them a chunk at a time.
"""

import math
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from crswin_nnunet.devices import autocast
from crswin_nnunet.networks import kernels
from crswin_nnunet.networks.kernels import full_precision, linear
from crswin_nnunet.networks.windows import Shape


def _tokens_per_chunk(tokens: Tensor) -> int:
    """A CPU wants a chunk to fit into its cache, and a GPU wants few kernel launches."""
    return 512 if kernels.eager_on_cpu(tokens) else 8192


class _SquaredNorms(torch.autograd.Function):
    """|W_v x|^2 for tokens (tokens, width) and weights (voxels, features, width), with no features kept."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        chunks = tokens.split(_tokens_per_chunk(tokens))
        features = (linear(chunk, weight.flatten(0, 1)).unflatten(1, weight.shape[:2]) for chunk in chunks)
        return torch.cat([torch.linalg.vector_norm(full_precision(part), dim=-1).square() for part in features])

    @staticmethod
    def backward(ctx: Any, d_norms: Tensor) -> tuple[Tensor, Tensor]:
        tokens, weight = ctx.saved_tensors
        with autocast(d_norms.device, torch.float32):  # torch.compile traces this under the forward's
            return _gradients(tokens, weight, d_norms)


def _gradients(tokens: Tensor, weight: Tensor, d_norms: Tensor) -> tuple[Tensor, Tensor]:
    """|W x|^2 = x' G x with G = W' W, so neither gradient needs the features."""
    gram = (weight.mT @ weight).flatten(1)  # (voxels, width * width)
    d_gram, d_tokens = torch.zeros_like(gram), []
    step = _tokens_per_chunk(tokens)
    for chunk, d_chunk in zip(tokens.split(step), d_norms.split(step), strict=True):
        mixed = linear(d_chunk, gram.T).unflatten(1, (chunk.shape[1], -1))
        d_tokens.append((chunk[:, None] @ mixed)[:, 0])
        d_gram.addmm_(d_chunk.T, (chunk[:, :, None] * chunk[:, None]).flatten(1))
    return 2 * torch.cat(d_tokens), 2 * weight @ d_gram.unflatten(1, (tokens.shape[1], -1))


class FoldedHead(nn.Module):
    """The final expansion, LayerNorm and 1x1x1 classifier."""

    def __init__(self, width: int, classes: int, token_size: Shape) -> None:
        super().__init__()
        self.token_size = token_size
        self.expansion = nn.Linear(width, math.prod(token_size) * width, bias=False)
        self.norm = nn.LayerNorm(width)
        # nnU-Net's -pretrained_weights leaves out layers of this name, so the classes may differ.
        self.seg_layers = nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        width, (z, y, x) = tokens.shape[-1], self.token_size
        weight = self.expansion.weight.view(-1, width, width)  # (voxels, features, width)
        weight = weight - weight.mean(1, keepdim=True)
        squares = _SquaredNorms.apply(tokens.reshape(-1, width), weight).view(*tokens.shape[:-1], 1, -1)
        with autocast(tokens.device, torch.float32):
            folded = torch.einsum("kf,vfc->kvc", self.seg_layers.weight * self.norm.weight, weight)
            logits = linear(tokens, folded.flatten(0, 1)).unflatten(-1, folded.shape[:2])  # (..., classes, voxels)
            offset = self.seg_layers(self.norm.bias)[:, None]
            logits = torch.addcmul(offset, logits, torch.rsqrt(squares / width + self.norm.eps))
        return rearrange(logits, "b d h w k (z y x) -> b k (d z) (h y) (w x)", z=z, y=y, x=x)
