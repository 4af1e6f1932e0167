"""The geometry of box plots, which ``parts.html`` draws as SVG. Matplotlib would double a small job's time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

WHISKER_REACH = 1.5  # interquartile ranges, after Tukey


@dataclass(frozen=True)
class Mark:
    height: float  # 0 at the bottom of the axis, 1 at its top
    text: str


@dataclass(frozen=True)
class Box:
    low: Mark
    q1: Mark
    median: Mark
    q3: Mark
    high: Mark
    mean: Mark
    outliers: list[Mark]


@dataclass(frozen=True)
class BoxPlot:
    title: str
    ticks: list[Mark]
    boxes: dict[str, Box | None]  # None where a group has no values


def linear_ticks(low: float, high: float) -> list[float]:
    """At most six round steps that cover the range."""
    if high - low < 1e-9:
        low, high = min(low, 0), max(high, 1)
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [round(step * index, 12) for index in range(first, last + 1)]


def _logarithmic_ticks(high: float) -> list[float]:
    ticks = [0.0, 1.0]
    while ticks[-1] < high:
        ticks.append(ticks[-1] * (3 if len(ticks) % 2 == 0 else 10 / 3))
    return [round(tick) for tick in ticks]


def _box(values: NDArray[np.float64], names: Sequence[str], height: Callable[[float], float]) -> Box | None:
    defined = values[np.isfinite(values)]
    if not len(defined):
        return None
    q1, median, q3 = np.percentile(defined, (25, 50, 75))
    reach = WHISKER_REACH * (q3 - q1)
    inside = defined[(defined >= q1 - reach) & (defined <= q3 + reach)]
    low, high = min(inside.min(), q1), max(inside.max(), q3)
    outliers = [
        Mark(height(value), f"{name}: {value:.5g}")
        for name, value in zip(names, values.tolist(), strict=True)
        if math.isfinite(value) and not low <= value <= high
    ]

    def mark(value: float) -> Mark:
        return Mark(height(value), f"{value:.5g}")

    return Box(mark(low), mark(q1), mark(median), mark(q3), mark(high), mark(defined.mean()), outliers)


def box_plot(
    title: str, groups: Mapping[str, NDArray[np.float64]], names: Sequence[str], *, logarithmic: bool = False
) -> BoxPlot:
    """One box for each group of values. ``names`` label the outliers. The logarithmic axis is that of 1 + value."""
    every = np.concatenate(list(groups.values()))
    every = every[np.isfinite(every)]
    low, high = (float(every.min()), float(every.max())) if len(every) else (0.0, 1.0)
    ticks = _logarithmic_ticks(high) if logarithmic else linear_ticks(low, high)
    scale: Callable[[float], float] = math.log1p if logarithmic else float

    def height(value: float) -> float:
        return (scale(value) - scale(ticks[0])) / (scale(ticks[-1]) - scale(ticks[0]))

    boxes = {name: _box(values, names, height) for name, values in groups.items()}
    return BoxPlot(title, [Mark(height(tick), f"{tick:.10g}") for tick in ticks], boxes)
