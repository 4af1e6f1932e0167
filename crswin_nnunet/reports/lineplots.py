"""The geometry of plots over rounds, which ``federation.html`` draws as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from crswin_nnunet.reports.boxplots import Mark, linear_ticks

_MAX_POINTS = 300  # a line; longer ones show the means of neighbouring rounds
Point = tuple[float, float]  # each from 0 to 1


@dataclass(frozen=True)
class LinePlot:
    title: str
    ticks: list[Mark]
    rounds: list[Mark]  # the ticks of the horizontal axis
    lines: dict[str, list[Point]]
    neutral: bool  # whether its line is of no site, and so has no site's colour


def line_plot(
    title: str, series: Mapping[str, Sequence[float | None]], *, logarithmic: bool = False, neutral: bool = False
) -> LinePlot | None:
    """One line for each series of values by round. None if there is no value at all."""
    known = [value for values in series.values() for value in values if value is not None]
    if not known:
        return None
    ticks = _powers(min(known), max(known)) if logarithmic else linear_ticks(min(known), max(known))
    scale: Callable[[float], float] = math.log if logarithmic else float
    last = max(2, *map(len, series.values()))

    def height(value: float) -> float:
        return (scale(value) - scale(ticks[0])) / (scale(ticks[-1]) - scale(ticks[0]))

    lines = {
        name: _thinned([(index / (last - 1), height(value)) for index, value in enumerate(values) if value is not None])
        for name, values in series.items()
    }
    numbers = sorted({1, *(round(tick) for tick in linear_ticks(0, last) if 0.1 * last < tick <= last)})
    rounds = [Mark((number - 1) / (last - 1), str(number)) for number in numbers]
    return LinePlot(title, [Mark(height(tick), f"{tick:.4g}") for tick in ticks], rounds, lines, neutral)


def _powers(low: float, high: float) -> list[float]:
    """Powers of 2, or of 4 over a wide range, on both sides of 1."""
    base = 2 if high / low <= 32 else 4
    first, last = min(-1, math.floor(math.log(low, base))), max(1, math.ceil(math.log(high, base)))
    return [float(base) ** power for power in range(first, last + 1)]


def _thinned(points: list[Point]) -> list[Point]:
    if len(points) <= _MAX_POINTS:
        return points
    return [(float(x), float(y)) for x, y in (part.mean(axis=0) for part in np.array_split(points, _MAX_POINTS))]
