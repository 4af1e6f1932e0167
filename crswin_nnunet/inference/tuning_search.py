"""The settings that are tried, each case's score under them, and the choice among them.

Each region is scored with one threshold and one size for all regions. That takes a few scorings a case where all
combinations would take thousands. The combination that is chosen is then scored as it is, on held-out cases.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from crswin_nnunet.evaluation.protocols import Protocol
from crswin_nnunet.evaluation.scoring import Scorer, Scores
from crswin_nnunet.evaluation.voxels import Array, Floats
from crswin_nnunet.inference.postprocessing import PLAIN_THRESHOLD, Components, Postprocessing
from crswin_nnunet.inference.tuning_cases import THRESHOLDS, LoadedCase, relabelled

SIZES_MM3 = (0, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
# A few large tumours would let a filter grow until it drops the true lesions of others. Inner regions are smaller.
_LARGEST_MM3, _LARGEST_ELSE_MM3 = {"WT": 5000, "ET": 500}, 1000
LEAST_ENHANCING_MM3 = (0, 20, 50, 100, 200, 300, 500, 750)
_NEGLIGIBLE = 0.0005  # of Dice

Table: TypeAlias = Mapping[str, Floats]  # by region: (..., threshold, size, least enhancing volume)


def objective(scores: Scores, protocol: Protocol) -> float:
    """The mean of the first ranked score, a Dice. In 2026 it is undefined where there is nothing to get wrong."""
    return float(np.nan_to_num([row[protocol.ranked[0]] for row in scores.regions.values()], nan=1).mean())


def score_table(case: LoadedCase, protocol: Protocol) -> Table:
    regions = [region for region in protocol.regions if region.name in protocol.convention.region_names]
    scorers = {region.name: case.scorer(replace(protocol, regions=(region,)), surfaces=False) for region in regions}
    tried = THRESHOLDS if case.has_thresholds else (PLAIN_THRESHOLD,)
    layers = [_scores_by_size(case.components(dict.fromkeys(scorers, threshold)), scorers) for threshold in tried]
    return {name: np.stack([layer[name] for layer in layers] * (len(THRESHOLDS) // len(tried))) for name in scorers}


def _scores_by_size(components: Components, scorers: Mapping[str, Scorer]) -> Table:
    known: dict[tuple[str, int], float] = {}

    def score(region: str, labels: Array, count: int) -> float:
        if (region, count) not in known:  # A filter only removes, so the count of voxels tells masks apart.
            mask = relabelled(components.labelled, labels)
            scorer = scorers[region]
            known[region, count] = objective(scorer.score(mask, labels=components.convention), scorer.protocol)
        return known[region, count]

    table = {name: np.empty((len(SIZES_MM3), len(LEAST_ENHANCING_MM3) if name == "ET" else 1)) for name in scorers}
    for row, size in enumerate(SIZES_MM3):
        labels = components.labels_after(Postprocessing.model_validate({"smallest_mm3": dict.fromkeys(scorers, size)}))
        for region, scores in table.items():
            count = sum(int(np.count_nonzero(labels == value)) for value in components.convention.values_of(region))
            scores[row] = score(region, labels, count)
            if region == "ET" and (emptied := count * components.voxel_mm3 < np.array(LEAST_ENHANCING_MM3)).any():
                scores[row, emptied] = score(region, np.zeros_like(labels), 0)
    return table


def _smoothed_over_sizes(scores: Floats) -> Floats:
    """The next patient's specks are a little larger or smaller than these, so a size shares its neighbours' scores."""
    smoothed = scores.copy()
    larger = np.concatenate([scores[:, :, 2:], scores[:, :, -1:]], axis=2)
    smoothed[:, :, 1:] = (scores[:, :, :-1] + 2 * scores[:, :, 1:] + larger) / 4
    return smoothed


def _best_place(scores: Floats, region: str) -> tuple[int, ...]:
    """The threshold, size and least volume that suit the patients of the first axis.

    A threshold moves the edge of every tumour, so it leaves 0.5 only for a gain of more than one standard error.
    """
    sizes = SIZES_MM3.index(_LARGEST_MM3.get(region, _LARGEST_ELSE_MM3)) + 1
    scores = _smoothed_over_sizes(scores)[:, :, :sizes]
    flat = scores.reshape(len(scores), -1)
    losses = flat[:, [flat.mean(axis=0).argmax()]] - flat
    loss, error = losses.mean(axis=0), losses.std(axis=0, ddof=1) / math.sqrt(len(flat))
    threshold, size, least = np.indices(scores.shape[1:]).reshape(3, -1)
    too_poor = loss > np.maximum(error, _NEGLIGIBLE) + 1e-9  # One patient's gain is exactly one standard error.
    chosen = threshold[np.lexsort((loss, abs(threshold - THRESHOLDS.index(PLAIN_THRESHOLD)), too_poor))[0]]
    loss[threshold != chosen] = np.inf
    mildest = np.lexsort((loss, size + least, loss > loss.min() + _NEGLIGIBLE))[0]
    return int(chosen), int(size[mildest]), int(least[mildest])


def choose(table: Table, protocol: Protocol) -> Postprocessing:
    """The settings for a table whose first axis is patients."""
    chosen = {name: _best_place(table[name], name) for name in protocol.convention.region_names if name in table}
    thresholds = {region: THRESHOLDS[place[0]] for region, place in chosen.items()}
    return Postprocessing.model_validate(
        {
            "thresholds": {region: value for region, value in thresholds.items() if value != PLAIN_THRESHOLD},
            "smallest_mm3": {region: SIZES_MM3[place[1]] for region, place in chosen.items() if place[1]},
            "least_enhancing_mm3": LEAST_ENHANCING_MM3[chosen["ET"][2]] if "ET" in chosen else 0,
            "protocol": protocol.name,
        }
    )
