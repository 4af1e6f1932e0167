"""Softmax attention inside windows (Eqs. 1 and 2)."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from crswin_nnunet.networks import kernels

# Attention maps are made this many elements at a time, so that they stay in the processor's cache.
_CHUNK_ELEMENTS = 2**19
_MAX_WINDOWS_PER_CALL = 65_535  # CUDA's limit on the grid axis that the fused kernels use for the batch
# cuDNN's attention is excluded, because it builds a graph for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(qkv: Tensor, heads: int, bias: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
    """Map (batch * windows, tokens, 3 * channels) to (batch * windows, tokens, channels).

    Args:
        qkv: Queries, keys and values.
        heads: The number of attention heads.
        bias: (heads, tokens, tokens), added to the scores of every window.
        mask: (windows, tokens, tokens), true for the pairs that must not attend to each other.
    """
    qkv = qkv.unflatten(-1, (3, heads, -1))
    bias = None if bias is None else bias.to(qkv.dtype).contiguous()
    if mask is None and kernels.eager_on_cpu(qkv) and (torch.is_grad_enabled() or qkv.dtype != torch.float32):
        return chunked_attention(qkv, bias).flatten(2)
    return fused_attention(qkv, bias, mask).flatten(2)


def fused_attention(qkv: Tensor, bias: Tensor | None, mask: Tensor | None = None) -> Tensor:
    """PyTorch's kernels. Maps (windows, tokens, 3, heads, head width) to (windows, tokens, heads, head width)."""
    offsets = None if bias is None else bias[None]
    if mask is not None:
        mask = mask[None, :, None].expand(len(qkv) // len(mask), -1, -1, -1, -1)
        offsets = torch.where(mask, -math.inf, qkv.new_zeros(()) if bias is None else bias).flatten(0, 1)
    if len(qkv) <= _MAX_WINDOWS_PER_CALL:
        return _call_kernel(qkv, offsets)
    results = []
    for start in range(0, len(qkv), _MAX_WINDOWS_PER_CALL):
        part = slice(start, start + _MAX_WINDOWS_PER_CALL)
        results.append(_call_kernel(qkv[part], offsets if offsets is None or mask is None else offsets[part]))
    return torch.cat(results)


def _call_kernel(qkv: Tensor, offsets: Tensor | None) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
    with sdpa_kernel(_BACKENDS):
        return F.scaled_dot_product_attention(query, key, value, offsets).transpose(1, 2)


def chunked_attention(qkv: Tensor, bias: Tensor | None) -> Tensor:
    """The same for CPUs, where PyTorch's kernel has no gradient for a bias and is slow in bfloat16."""
    return _ChunkedAttention.apply(qkv, bias)


def _chunks(qkv: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield a range of windows and its (3, windows, heads, tokens, head width), with the queries already scaled."""
    windows, tokens, _, heads, head_width = qkv.shape
    step = max(1, _CHUNK_ELEMENTS // (heads * tokens * tokens))
    for start in range(0, windows, step):
        part = slice(start, start + step)
        chunk = qkv[part].permute(2, 0, 3, 1, 4).clone(memory_format=torch.contiguous_format)
        chunk[0] *= head_width**-0.5
        yield part, chunk


def _attention_maps(query: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
    scores = query @ key.mT
    if bias is not None:
        scores += bias
    return torch.softmax(scores, -1, out=scores)


class _ChunkedAttention(torch.autograd.Function):
    """Keeps no attention map: the backward pass makes each chunk of them again."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(qkv, bias)
        output = torch.empty_like(qkv[:, :, 0], memory_format=torch.contiguous_format)
        for part, (query, key, value) in _chunks(qkv):
            output[part] = (_attention_maps(query, key, bias) @ value).transpose(1, 2)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor | None]:
        qkv, bias = ctx.saved_tensors
        d_qkv = torch.empty_like(qkv, memory_format=torch.contiguous_format)
        d_query, d_key, d_value = d_qkv.permute(2, 0, 3, 1, 4)
        d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.promote_types(bias.dtype, torch.float32))
        for part, (query, key, value) in _chunks(qkv):
            maps = _attention_maps(query, key, bias)
            d_result = d_output[part].transpose(1, 2).contiguous()
            d_scores = torch.ops.aten._softmax_backward_data(d_result @ value.mT, maps, -1, maps.dtype)
            d_query[part] = (d_scores @ key).mul_(query.shape[-1] ** -0.5)
            d_key[part] = d_scores.mT @ query
            d_value[part] = maps.mT @ d_result
            if d_bias is not None:
                d_bias += d_scores.sum(0)
        return d_qkv, d_bias
