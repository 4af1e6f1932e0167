from copy import deepcopy

import pytest
import torch
from torch import nn

from crswin_nnunet.trainers.muon import MuonAdamW, hidden_matrices, orthogonalized


@pytest.mark.parametrize("shape", [(2, 12, 40), (1, 40, 12)])
def test_the_singular_vectors_stay_and_the_values_go_to_about_one(shape):
    torch.manual_seed(0)
    matrices = torch.randn(shape, dtype=torch.float64) * torch.logspace(0, -1, shape[-1]) * 1e-5
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalized(matrices) @ right.mT
    torch.testing.assert_close(values, torch.diag_embed(values.diagonal(dim1=1, dim2=2)))
    assert (values.diagonal(dim1=1, dim2=2) - 1).abs().max() < 0.35
    assert not orthogonalized(torch.zeros(shape)).any()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch 2.9")
def test_steps_are_those_of_pytorchs_muon_and_adamw():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(16, 24), nn.Linear(24, 24), nn.Linear(24, 24), nn.Linear(24, 3))
    start, theirs = deepcopy(ours), deepcopy(ours)

    def parts(network):
        matrices = hidden_matrices(network)
        return matrices, [weight for weight in network.parameters() if weight not in set(matrices)]

    groups = [{"params": parts(ours)[0], "orthogonalize": True}, {"params": parts(ours)[1]}]
    optimizers = [
        MuonAdamW([group | {"weight_decay": 0.5} for group in groups], 0.01, torch.float32),
        torch.optim.Muon(parts(theirs)[0], 0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(parts(theirs)[1], 0.01, weight_decay=0.5),
    ]
    for _ in range(4):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert len(parts(ours)[0]) == 3
    for before, actual, expected in zip(start.parameters(), ours.parameters(), theirs.parameters(), strict=True):
        assert (actual - expected).norm() < 0.05 * (expected - before).norm()  # PyTorch's rounds to bfloat16


def test_a_step_hook_runs_once():
    weight, calls = nn.Parameter(torch.ones(3)), []
    torch.optim.AdamW([weight])  # PyTorch wraps a class's step when it is first used
    optimizer = MuonAdamW([{"params": [weight]}], 0.1, torch.float32)
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    weight.grad = torch.ones(3)
    optimizer.step()
    assert calls == [1]
    assert (weight < 1).all()


def test_it_goes_on_alike_from_its_state_dict():
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.ones(8, 9, 3)) for _ in range(2)]
    first, second = (MuonAdamW([{"params": [w], "orthogonalize": True}], 0.1, torch.float32) for w in weights)
    weights[0].grad = torch.randn(8, 9, 3)
    first.step()
    second.load_state_dict(deepcopy(first.state_dict()))
    weights[1].data.copy_(weights[0])
    weights[0].grad = weights[1].grad = torch.randn(8, 9, 3)
    first.step()
    second.step()
    assert torch.equal(*weights)


def build_optimizer(network, pad_matrices):
    matrices = hidden_matrices(network)
    others = [weight for weight in network.parameters() if weight not in set(matrices)]
    optimizer = MuonAdamW([{"params": others}, {"params": matrices, "orthogonalize": True}], 0.01, torch.float32)
    optimizer.pad_matrices = pad_matrices
    return optimizer


def take_step(network, optimizer, seed, found_inf=None):
    torch.manual_seed(seed)
    for weight in network.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer.found_inf = found_inf
    optimizer.step()


def test_padded_batches_give_the_steps_of_exact_shapes():
    torch.manual_seed(0)
    layers = [nn.Linear(16, 24), nn.Linear(24, 16), nn.Linear(9, 9), nn.Conv3d(2, 12, 3), nn.Linear(40, 17)]
    networks = [deepcopy(nn.Sequential(*layers)).double() for _ in range(2)]
    optimizers = [build_optimizer(network, pad) for network, pad in zip(networks, (True, False), strict=True)]
    for network, optimizer in zip(networks, optimizers, strict=True):
        for seed in range(3):
            take_step(network, optimizer, seed)
    assert [len(*optimizer._batches.values()) for optimizer in optimizers] == [2, 5]
    torch.testing.assert_close(networks[0].state_dict(), networks[1].state_dict(), rtol=0, atol=1e-12)


def test_found_inf_skips_the_step():
    torch.manual_seed(0)
    actual = nn.Sequential(nn.Linear(16, 24), nn.Linear(24, 3))
    expected = deepcopy(actual)
    for network, steps in ((actual, [(0, 0.0), (1, 1.0), (2, 0.0)]), (expected, [(0, None), (2, None)])):
        optimizer = build_optimizer(network, pad_matrices=True)
        for seed, found_inf in steps:
            take_step(network, optimizer, seed, None if found_inf is None else torch.tensor(found_inf))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
