"""Each strategy against values worked out by hand from its paper."""

import pytest
import torch

from crswin_nnunet.federated.messages import Refusal, Train, Update, decode
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.federated.strategies import Aggregator, Work
from crswin_nnunet.federated.summation import Summation
from crswin_nnunet.inference import Model

START = {"weight": torch.tensor([1.0, 2.0]), "running_var": torch.tensor([1.0])}
# The changes of "weight" are (1, -2) and (8, 4).
SITES = [
    (Work(cases=30, steps=2), {"weight": torch.tensor([2.0, 0.0]), "running_var": torch.tensor([0.1])}),
    (Work(cases=10, steps=8), {"weight": torch.tensor([9.0, 6.0]), "running_var": torch.tensor([0.1])}),
]


def aggregator(**federation):
    names = {"trainer": "", "planner": "", "plans_name": "", "configuration": "2d"}
    return Aggregator(Federation(**names, **federation), {"weight"}, {})


def step(strategy, sites=SITES):
    summation = Summation(START)
    for work, tensors in sites:
        summation.add("", Update(tensors=tensors, steps=work.steps, patches=1), strategy.weight(work))
    return strategy.step(START, summation.mean_change(), [work for work, _ in sites])


@pytest.mark.parametrize(
    ("federation", "expected"),
    [
        ({"strategy": "fedavg"}, [0.75 * 2 + 0.25 * 9, 0.25 * 6]),  # McMahan et al., Algorithm 1
        ({"strategy": "rl-fedavg"}, [3.75, 1.5]),
        ({"strategy": "fedavg", "weighting": "uniform"}, [5.5, 3]),
        # Wang et al.: 0.75 * 2 + 0.25 * 8 = 3.5 effective steps, of 0.75 * (1, -2) / 2 + 0.25 * (8, 4) / 8 each
        ({"strategy": "fednova"}, [1 + 3.5 * 0.625, 2 - 3.5 * 0.625]),
    ],
)
def test_averages(federation, expected):
    result = step(aggregator(**federation))
    assert result["weight"].tolist() == pytest.approx(expected)
    assert result["running_var"].item() == pytest.approx(0.1)


def test_fednova_is_fedavg_at_equal_steps():
    equal = [(work._replace(steps=5), tensors) for work, tensors in SITES]
    assert step(aggregator(strategy="fednova"), equal)["weight"].tolist() == pytest.approx([3.75, 1.5])


def test_fedadam_follows_algorithm_2_of_reddi_et_al():
    strategy = aggregator(strategy="fedadam", server_learning_rate=0.1)
    # The change is (2.75, -0.5). m is 0.1 of it, then 0.19; v is 0.01 of its square, then 0.0199, plus about tau^2.
    first, second = step(strategy), step(strategy)
    assert first["weight"].tolist() == pytest.approx([1 + 0.0275 / 0.2760018, 2 - 0.005 / 0.0510099], rel=1e-6)
    assert second["weight"].tolist() == pytest.approx([1 + 0.05225 / 0.3889365, 2 - 0.0095 / 0.0715406], rel=1e-6)
    assert second["running_var"].item() == pytest.approx(0.1)


@pytest.mark.parametrize(
    "change",
    [
        {"weight": torch.tensor([1.0, torch.nan])},
        {"running_var": torch.tensor([torch.inf])},
        {"weight": torch.ones(1)},
        {"weight": torch.ones(2, dtype=torch.int64)},
        {"other": torch.ones(1)},
    ],
)
def test_a_bad_update_leaves_the_sum_untouched(change):
    summation = Summation(START)
    summation.add("good", Update(tensors=SITES[0][1], steps=1, patches=1), 1)
    with pytest.raises(Refusal):
        summation.add("bad", Update(tensors=START | change, steps=1, patches=1), 1)
    assert summation.mean_change()["weight"].tolist() == [1, -2]


def test_fedprox_descends_the_loss_plus_the_proximal_term(hospitals):
    """Li et al., Eq. 2. A site's gradients are compared with autograd's of that objective."""
    site, requests, seen = hospitals.site("north"), [], []

    def watched(name, answer):
        return lambda data: (requests.append(data) if name == "north" else None) or answer(data)

    hospitals.run(watched, strategy="fedprox", proximal=0.7, rounds=1)
    request = decode(requests[2], Train)
    state = site._take_up(request.task)
    learner, optimizer = state.learner, state.trainer.optimizer
    weights = learner.tensors.trained

    def of_loss(*_):
        seen.append({name: (weight.detach().clone(), weight.grad.clone()) for name, weight in weights.items()})

    optimizer.register_step_pre_hook(of_loss)  # which runs before FedProx's
    optimizer.register_step_post_hook(lambda *_: seen.append({name: w.grad.clone() for name, w in weights.items()}))
    with state.restored(request):
        learner.train(request)
    before, used = seen[-2:]
    pulls = []
    for name, (weight, gradient) in before.items():
        term = 0.7 / 2 * (weight.requires_grad_() - request.tensors[name]).square().sum()
        pulls.append(torch.autograd.grad(term, weight)[0])
        torch.testing.assert_close(used[name], gradient + pulls[-1], rtol=1e-5, atol=1e-8)
    assert max(pull.abs().max() for pull in pulls) > 1e-3


def test_fedbn_keeps_norms_at_the_sites_and_gives_each_its_model(hospitals):
    outcome = hospitals.run(strategy="fedbn")
    assert outcome.model is None and not (hospitals.server / "model").exists()
    north, south = (Model(hospitals.folder / name / "model") for name in ("north", "south"))
    layers = north.networks[0].named_modules()
    norms = {f"{name}.{key}" for name, layer in layers if "Norm" in type(layer).__name__ for key in layer.state_dict()}
    shared = hospitals.state().weights
    assert norms and shared.keys() == north.weights(0).keys() - norms
    assert all(torch.equal(model.weights(0)[name], shared[name]) for name in shared for model in (north, south))
    own = [name for name in norms if name.endswith(("weight", "running_mean"))]
    assert not any(torch.equal(north.weights(0)[name], south.weights(0)[name]) for name in own)
