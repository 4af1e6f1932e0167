"""Statistics over cases. NaN marks a score that is undefined, and is left out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from crswin_nnunet.evaluation.voxels import Floats

RESAMPLES = 2000
SEED = 0  # the same scores always give the same intervals and p-values
_BATCH_CELLS = 1 << 20


@dataclass(frozen=True)
class Statistics:
    count: int
    mean: float = math.nan
    sd: float = math.nan  # of a sample
    median: float = math.nan
    q1: float = math.nan
    q3: float = math.nan
    ci_low: float = math.nan  # 95% percentile bootstrap interval of the mean
    ci_high: float = math.nan


def row_means(values: Floats) -> Floats:
    """``np.nanmean`` over the last axis, without its warning where nothing is defined."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=-1) / np.count_nonzero(~np.isnan(values), axis=-1)


def batches(repeats: int, cases: int) -> Iterator[int]:
    """Split ``repeats`` into parts whose (repeats, cases) arrays stay small."""
    step = max(_BATCH_CELLS // cases, 1)
    return (min(step, repeats - done) for done in range(0, repeats, step))


def _bootstrap_means(table: Floats) -> Floats:
    """The column means of resamples of the rows, as (resamples, columns)."""
    random, cases = np.random.default_rng(SEED), len(table)
    totals, defined = np.nan_to_num(table), (~np.isnan(table)).astype(float)
    means = []
    for size in batches(RESAMPLES, cases):
        drawn = random.integers(cases, size=(size, cases)) + cases * np.arange(size)[:, None]
        weights = np.bincount(drawn.ravel(), minlength=size * cases).reshape(size, cases).astype(float)
        with np.errstate(invalid="ignore"):
            means.append(weights @ totals / (weights @ defined))
    return np.concatenate(means)


def _of_column(values: Floats, resampled_means: Floats) -> Statistics:
    values = values[~np.isnan(values)]
    if not len(values):
        return Statistics(0)
    q1, median, q3 = np.percentile(values, (25, 50, 75)).tolist()
    if len(values) == 1:
        return Statistics(1, median, math.nan, median, q1, q3)
    low, high = np.nanpercentile(resampled_means, (2.5, 97.5)).tolist()
    return Statistics(len(values), float(values.mean()), float(values.std(ddof=1)), median, q1, q3, low, high)


def describe(table: Floats) -> list[Statistics]:
    """The statistics of each column of (cases, columns)."""
    return [_of_column(*column) for column in zip(table.T, _bootstrap_means(table).T, strict=True)]
