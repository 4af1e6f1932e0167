"""The fast paths against the paper's equations, written out over all pairs of tokens in float64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from crswin_nnunet.networks import attention, kernels
from crswin_nnunet.networks.blocks import CSWinAttention, SwinAttention
from crswin_nnunet.networks.head import FoldedHead


@pytest.fixture(params=["chunked", "many chunks", "fused", "padded", "padded, split calls"])
def path(request, monkeypatch):
    if request.param == "fused":
        monkeypatch.setattr(attention, "chunked_attention", attention.fused_attention)
    if request.param == "many chunks":
        monkeypatch.setattr(attention, "_CHUNK_ELEMENTS", 700)
    if request.param.startswith("padded"):
        monkeypatch.setattr(kernels, "eager_on_cpu", lambda tensor: False)
    if request.param.endswith("split calls"):
        monkeypatch.setattr(attention, "_MAX_WINDOWS_PER_CALL", 5)


def randomised(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return module.double()


def assert_same_values_and_gradients(module, naive, tokens):
    tokens.requires_grad_()
    fast, slow = module(tokens), naive(module, tokens)
    torch.testing.assert_close(fast, slow, rtol=1e-9, atol=1e-9)
    leaves, upstream = [tokens, *module.parameters()], torch.randn_like(slow)
    gradients = (torch.autograd.grad(output, leaves, upstream) for output in (fast, slow))
    torch.testing.assert_close(*gradients, rtol=1e-8, atol=1e-8)


def coordinates(grid):
    return torch.tensor(list(itertools.product(*map(range, grid))))


def equation_2(qkv, heads, allowed, bias=0):
    query, key, value = qkv.unflatten(-1, (3, heads, -1)).unbind(2)
    scores = torch.einsum("bihc,bjhc->bhij", query, key) / math.sqrt(query.shape[-1]) + bias
    return torch.einsum("bhij,bjhc->bihc", scores.masked_fill(~allowed, -math.inf).softmax(-1), value).flatten(2)


def naive_swin(module, tokens):
    """Swin's definition: pad, roll, partition, and mask what the roll wrapped round."""
    grid, window = torch.tensor(tokens.shape[1:4]), torch.tensor(module.window)
    shift = torch.where(grid > window, window // 2, 0) * module.shifted
    at = coordinates(tokens.shape[1:4])
    rolled = (at - shift) % (-(-grid // window) * window)
    identity = torch.cat([rolled // window, at < shift], dim=1)
    allowed = (identity[:, None] == identity[None]).all(-1)
    z, y, x = ((at[:, None] - at[None] + window - 1) * allowed[..., None]).unbind(-1)
    result = equation_2(module.qkv(tokens.flatten(1, 3)), module.heads, allowed, module.bias_table[:, z, y, x])
    return module.proj(result).view_as(tokens)


def naive_cswin(module, tokens):
    at, arms = coordinates(tokens.shape[1:4]), []
    for arm, axis in ((module.horizontal, 1), (module.vertical, 2)):
        stripe = at[:, axis] // (module.stripe_width or 10**6)
        allowed = (stripe[:, None] == stripe[None]) & (at[:, None, 0] == at[None, :, 0])
        qkv = arm.qkv(tokens.flatten(1, 3))
        offset = at[None, :, 1:] - at[:, None, 1:]
        neighbours = allowed & (offset.abs() <= 1).all(-1)
        y, x = (offset.clamp(-1, 1) + 1).unbind(-1)
        kernel = arm.lepe.weight[:, 0, y, x] * neighbours
        lepe = torch.einsum("cij,bjc->bic", kernel, qkv.chunk(3, -1)[2]) + arm.lepe.bias
        arms.append(equation_2(qkv, arm.heads, allowed) + lepe)  # Eq. 3
    return module.proj(torch.cat(arms, -1)).view_as(tokens)


def naive_head(module, tokens):
    batch, depth, height, width, channels = tokens.shape
    z, y, x = module.token_size
    features = module.expansion(tokens).view(batch, depth, height, width, z, y, x, channels)
    voxels = features.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(batch, depth * z, height * y, width * x, channels)
    classifier = module.seg_layers
    return F.conv3d(module.norm(voxels).movedim(-1, 1), classifier.weight[..., None, None, None], classifier.bias)


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    ("grid", "window"),
    [((9, 8, 3), (7, 7, 7)), ((8, 4, 8), (4, 4, 4)), ((5, 7, 10), (2, 3, 4)), ((1, 1, 1), (4, 4, 4))],
)
def test_swin_attention_is_equation_2(path, grid, window, shifted):
    module = randomised(SwinAttention(12, 3, window, shifted))
    assert_same_values_and_gradients(module, naive_swin, torch.randn(2, *grid, 12, dtype=torch.float64))


@pytest.mark.parametrize("stripe_width", [0, 1, 2, 3])
@pytest.mark.parametrize("grid", [(3, 5, 7), (2, 4, 4), (2, 1, 6)])
def test_cswin_attention_is_equation_3(path, grid, stripe_width):
    module = randomised(CSWinAttention(16, 4, stripe_width))
    assert_same_values_and_gradients(module, naive_cswin, torch.randn(2, *grid, 16, dtype=torch.float64))


@pytest.mark.parametrize("token_size", [(4, 4, 4), (2, 4, 4), (1, 3, 2)])
def test_folded_head_is_expansion_norm_and_classifier(token_size):
    module = randomised(FoldedHead(8, 3, token_size))
    tokens = torch.randn(2, 9, 7, 9, 8, dtype=torch.float64)  # more than two chunks, the last one short
    assert_same_values_and_gradients(module, naive_head, tokens)
