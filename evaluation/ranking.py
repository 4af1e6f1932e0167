"""Ranking several methods on the same cases, and testing whether they differ."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.columns import is_distance
from crswin_nnunet.evaluation.results import NO_SITE, Evaluation
from crswin_nnunet.evaluation.statistics import SEED, batches, describe, row_means
from crswin_nnunet.evaluation.voxels import Floats, Integers

PERMUTATIONS = 100_000
_DECIMALS = 9  # scores that differ only by rounding are tied


@dataclass(frozen=True)
class Standing:
    method: str
    place: int
    mean_rank: float  # rank for each case, region and metric, then average: the BraTS scheme
    rank_of_means: float  # average over cases, then rank for each region and metric, then average
    site_rank: float | None  # the BraTS scheme within each site, ranked again, then averaged: FeTS task 2


@dataclass(frozen=True)
class RankTest:
    better: str
    worse: str
    p_value: float


@dataclass(frozen=True)
class Difference:
    """The mean over cases of the first method's score minus the second's, with its 95% bootstrap interval."""

    first: str
    second: str
    region: str
    column: str
    cases: int
    mean: float
    ci_low: float
    ci_high: float


@dataclass(frozen=True)
class Comparison:
    evaluations: Mapping[str, Evaluation]
    standings: Sequence[Standing]  # best first
    tests: Sequence[RankTest]
    differences: Sequence[Difference]

    @property
    def leader(self) -> Evaluation:
        return self.evaluations[self.standings[0].method]

    @property
    def problems(self) -> list[str]:
        return [f"{method}: {line}" for method, result in self.evaluations.items() for line in result.problems]

    @property
    def notes(self) -> list[str]:
        """Each note once, under its method's name unless it holds for all."""
        results = self.evaluations.values()
        shared = [note for note in self.leader.notes if all(note in result.notes for result in results)]
        own = ((method, note) for method, result in self.evaluations.items() for note in result.notes)
        return shared + [f"{method}: {note}" for method, note in own if note not in shared]


def ranks(costs: Floats) -> Integers:
    """Ranks along the first axis, from 1 for the lowest cost. Ties share the lowest rank."""
    rounded = np.round(costs, _DECIMALS)
    return np.array([1 + (rounded < own).sum(axis=0) for own in rounded])


def _filled(values: Floats, column: str) -> Floats:
    """A score is undefined only where a region is rightly left empty, which nothing can beat."""
    return np.nan_to_num(values, nan=0.0 if is_distance(column) else 1.0)


def _costs(evaluation: Evaluation) -> Floats:
    """The ranked scores as (cases, regions x metrics), signed so that lower is better."""
    regions = len(evaluation.protocol.regions)
    return np.hstack(
        [
            _filled(evaluation.values(column)[:, :regions], column) * (1 if is_distance(column) else -1)
            for column in evaluation.protocol.ranked
        ]
    )


def permutation_p_values(advantages: Integers) -> Floats:
    """For each column of (cases, pairs): how often random swaps within cases give at least the observed advantage."""
    random, cases = np.random.default_rng(SEED), len(advantages)
    reached = np.zeros(advantages.shape[1])
    for size in batches(PERMUTATIONS, cases):
        swapped = np.unpackbits(random.integers(256, size=(size, -(-cases // 8)), dtype=np.uint8), axis=1, count=cases)
        # Swapping takes twice the swapped cases' advantage off the total. Whole numbers this small are exact.
        reached += (swapped.astype(np.float32) @ advantages.astype(np.float32) <= 0).sum(axis=0)
    return (reached + 1) / (PERMUTATIONS + 1)


def _site_ranks(case_ranks: Integers, members: Mapping[str, list[int]]) -> list[float | None]:
    within = [ranks(case_ranks[:, cases].mean(axis=1)) for site, cases in members.items() if site != NO_SITE]
    return np.mean(within, axis=(0, 2)).tolist() if within else [None] * len(case_ranks)


def _differences(evaluations: Mapping[str, Evaluation], first: str, second: str) -> Iterator[Difference]:
    for column in dict.fromkeys([*evaluations[first].headline, *evaluations[second].headline]):
        ours, theirs = evaluations[first].values(column), evaluations[second].values(column)
        regions = len(evaluations[first].protocol.regions)
        gaps = np.where(np.isnan(ours) & np.isnan(theirs), np.nan, _filled(ours, column) - _filled(theirs, column))
        gaps[:, regions:] = row_means(gaps[:, :regions])[:, None]
        for region, gap in zip(evaluations[first].regions, describe(gaps), strict=True):
            yield Difference(first, second, region, column, gap.count, gap.mean, gap.ci_low, gap.ci_high)


def rank_methods(evaluations: Mapping[str, Evaluation]) -> Comparison:
    """Compare evaluations of the same cases under the same protocol, keyed by the names of their methods."""
    methods, results = list(evaluations), list(evaluations.values())
    if len(results) < 2:
        raise CrswinError("A comparison needs at least two sets of predictions. To score one, use crswin evaluate.")
    if len({(result.protocol.name, *(case.name for case in result.cases)) for result in results}) > 1:
        raise CrswinError(f"{', '.join(methods)} were not scored on the same cases by one protocol. Score them alike.")
    costs = np.stack([_costs(result) for result in results])  # (methods, cases, regions x metrics)
    case_ranks = ranks(costs)
    mean_rank, rank_of_means = case_ranks.mean(axis=(1, 2)), ranks(costs.mean(axis=1)).mean(axis=1)
    figures = ranks(mean_rank).tolist(), mean_rank.tolist(), rank_of_means.tolist()
    standings = list(map(Standing, methods, *figures, _site_ranks(case_ranks, results[0].site_members)))

    order = np.argsort(mean_rank, kind="stable").tolist()
    pairs, cumulative = list(itertools.combinations(order, 2)), case_ranks.sum(axis=2)
    p_values = permutation_p_values(np.stack([cumulative[worse] - cumulative[better] for better, worse in pairs], 1))
    named = [(methods[better], methods[worse]) for better, worse in pairs]
    tests = [RankTest(*pair, p_value) for pair, p_value in zip(named, p_values.tolist(), strict=True)]
    differences = [difference for pair in named for difference in _differences(evaluations, *pair)]
    return Comparison(evaluations, [standings[index] for index in order], tests, differences)
