"""The agent in a federation whose rewards are made up, with a best choice planted for each site."""

import numpy as np
import pytest

from crswin_nnunet.federated.control import Control
from crswin_nnunet.federated.pacing import Member
from crswin_nnunet.federated.records import Round, SiteRound
from crswin_nnunet.federated.rewards import gains
from crswin_nnunet.federated.settings import KNOBS, Federation, Limits
from crswin_nnunet.federated.state import Checkpoint

ROUNDS, SEEDS = 150, range(5)
WIDE = Limits(learning_rate=(0.05, 20), batch_size=(0.05, 20), epochs=(0.05, 20))
# Sites of one size, so that only their rewards tell them apart. Each setting is too high at one and too low at one.
PLANTED = {"a": np.log([4, 0.25, 3]), "b": np.log([0.25, 3, 3]), "c": np.log([3, 4, 0.25])}


def settings(strategy="rl-fedavg", **agent):
    return Federation(trainer="", planner="", plans_name="", configuration="2d", strategy=strategy, agent=agent)


def play(federation, gain, seed, limits=WIDE, shuffled=False):
    """The log multipliers by round, site and setting."""
    members = {site: Member(cases=10, validates=True, limits=limits) for site in PLANTED}
    control, random = Control(federation, Checkpoint(members=members, steps={})), np.random.default_rng(seed)
    history, earned = [], []
    for number in range(ROUNDS):
        actions = control.choose(list(members), number / ROUNDS, random)
        history.append(np.log(list(actions.values())))
        rewards = [gain(site, np.log(action)) + random.normal(0, 0.1) for site, action in actions.items()]
        if shuffled:  # rewards that earlier choices have earned
            rewards, earned = random.choice(earned or [0.0], len(rewards)), earned + rewards
        sites = {
            site: SiteRound(steps=1, patches=round(100 * action.epochs), contribution=reward)
            for (site, action), reward in zip(actions.items(), rewards, strict=True)
        }
        control.learn(Round(fold="0", round=number + 1, sites=sites))
    return np.array(history)


def planted(site, logarithms):
    return -np.sum((logarithms - PLANTED[site]) ** 2)


def misses(**how):
    """By seed, site and setting: how far the last choices lie from the planted ones, as a logarithm."""
    ends = [play(settings(compute_cost=0), planted, seed, **how)[-20:].mean(axis=0) for seed in SEEDS]
    return np.abs(ends - np.array(list(PLANTED.values())))


def test_it_finds_each_sites_optimum_in_all_three_settings():
    assert misses().mean(axis=0).max() < 0.35  # from 1.1 to 1.4 at the start


def test_it_does_not_with_shuffled_rewards():
    assert misses(shuffled=True).mean(axis=(0, 1)).min() > 0.9


@pytest.mark.parametrize(("cost", "low", "high"), [(0, 3, 20), (1, 0.05, 0.5)])
def test_a_cost_for_compute_cuts_epochs_that_gain_little(cost, low, high):
    def diminishing(_, logarithms):
        return 5 * np.exp(0.3 * logarithms[KNOBS.index("epochs")])

    assert low <= np.exp(play(settings(compute_cost=cost), diminishing, 0)[-20:, :, 2].mean()) <= high


@pytest.mark.parametrize("strategy", ["rl-fedavg", "random"])
def test_choices_keep_to_the_limits_and_to_the_tuned_settings(strategy):
    limits = Limits(learning_rate=(0.5, 2))
    history = np.exp(play(settings(strategy, tunes=["learning_rate"]), planted, 0, limits))
    assert 0.5 <= history[..., 0].min() < 0.6 and 1.8 < history[..., 0].max() <= 2
    assert (history[..., 1:] == 1).all()


def test_the_own_and_the_shared_reward():
    def record(**sites):
        return Round(fold="0", round=1, sites={name: SiteRound(steps=1, **values) for name, values in sites.items()})

    before = record(a={"dice": 0.5, "loss": -0.2}, b={"dice": 0.3, "loss": -0.3}, wrong={"loss": 5}, single={})
    after = record(a={"own_dice": 0.6, "loss": -0.4}, b={"own_dice": 0.1, "loss": -0.3}, wrong={"loss": 6}, single={})
    sizes = {"a": 30, "b": 10, "wrong": 10, "single": 1}
    assert gains(settings(reward="own"), after, before, sizes) == pytest.approx({"a": 0.1, "b": -0.2})
    # The site whose loss is far above the others' has next to no say.
    assert gains(settings(reward="shared"), after, before, sizes) == pytest.approx(dict.fromkeys(sizes, 0.15), abs=1e-4)
