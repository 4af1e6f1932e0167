"""Rounds against a simulated clock."""

import itertools

import pytest

from crswin_nnunet.federated.pacing import Member, Pacer, Spent
from crswin_nnunet.federated.records import Action, Round, SiteRound, convergence_score
from crswin_nnunet.federated.settings import Federation, Limits

MEMBERS = {name: Member(cases=n, validates=True, limits=Limits()) for name, n in (("a", 30), ("b", 15), ("c", 5))}
SECONDS_PER_PATCH, OVERHEAD = 0.1, 1


def pacer(**limits):
    return Pacer(Federation(trainer="", planner="", plans_name="", configuration="2d", **limits), MEMBERS, 250, 4)


def simulate(pacer, action=Action(), reward_patches=0):  # noqa: B008
    spent, stretches = Spent(), []
    while not pacer.is_over(spent):
        sites, works = {}, pacer.assign(spent, dict.fromkeys(MEMBERS, action))
        stretches.append((pacer.progress(spent), pacer.progress(spent, sum(w[0] * w[1] for w in works.values()))))
        for name, (steps, size, seconds) in works.items():
            in_time = 1 + int(seconds / size / SECONDS_PER_PATCH) if seconds else steps
            sites[name] = SiteRound(patches=min(steps, in_time) * size, reward_patches=reward_patches)
        training = SECONDS_PER_PATCH * sum(site.patches for site in sites.values())
        spent.add(Round(fold="0", round=spent.rounds + 1, seconds=training + OVERHEAD, sites=sites), training)
    return spent, stretches


def test_a_round_is_one_epoch_shared_by_size():
    actions = {"a": Action(), "b": Action(batch_size=0.5), "c": Action(epochs=2)}
    assert [work[:2] for work in pacer().assign(Spent(), actions).values()] == [(150, 4), (150, 2), (50, 4)]
    assert [work.steps for work in pacer(local_steps="uniform").assign(Spent(), actions).values()] == [83, 166, 166]


def test_the_schedule_spans_all_rounds():
    assert simulate(pacer(rounds=4))[1] == [(0, 0.25), (0.25, 0.5), (0.5, 0.75), (0.75, 1)]


@pytest.mark.parametrize("epochs", [0.3, 1, 1.7])
def test_patches_include_those_of_the_reward(epochs):
    spent, stretches = simulate(pacer(patches=10_000), Action(epochs=epochs), reward_patches=20)
    assert 9900 < spent.patches <= 10_000 and stretches[-1][1] > 0.99


@pytest.mark.parametrize("minutes", [0.5, 10, 600])
def test_a_limit_in_minutes_gets_many_rounds_and_is_kept(minutes):
    spent, stretches = simulate(pacer(minutes=minutes))
    assert 60 * minutes - 3 < spent.seconds < 60 * minutes + 1 and spent.rounds >= 7
    assert all(end == pytest.approx(start, abs=0.07) for (_, end), (start, _) in itertools.pairwise(stretches))


def test_convergence_is_the_mean_best_dice_over_the_slowest_sites_time():
    rounds = [
        Round(fold="0", round=1, dice=dice, sites={str(s): SiteRound(training_seconds=s) for s in seconds})
        for dice, seconds in ((0.2, (1, 2)), (0.6, (5, 1)), (0.5, (3, 2)))
    ]
    assert convergence_score(rounds) == pytest.approx((0.2 * 2 + 0.6 * 5 + 0.6 * 3) / 10)
