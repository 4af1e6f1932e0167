import numpy as np
import pytest
from matplotlib.cbook import boxplot_stats

from crswin_nnunet.reports.boxplots import box_plot


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("logarithmic", [False, True])
def test_boxes_are_those_of_matplotlib_and_lie_where_the_axis_says(seed, logarithmic):
    values = np.random.default_rng(seed).lognormal(seed - 4, 1, 40)
    plot = box_plot("", {"a": np.append(values, np.nan)}, [f"case{n}" for n in range(41)], logarithmic=logarithmic)
    box, (expected,) = plot.boxes["a"], boxplot_stats(values)
    scale = np.log1p if logarithmic else np.array
    axis = scale([float(tick.text) for tick in plot.ticks]), [tick.height for tick in plot.ticks]
    wanted = [*(expected[key] for key in ("whislo", "q1", "med", "q3", "whishi", "mean")), *expected["fliers"]]
    marks = [box.low, box.q1, box.median, box.q3, box.high, box.mean, *box.outliers]
    assert [mark.height for mark in marks] == pytest.approx(np.interp(scale(wanted), *axis, left=-1, right=-1))
    assert [mark.text.split(":")[0] for mark in box.outliers] == [
        f"case{n}" for n in np.flatnonzero(np.isin(values, expected["fliers"]))
    ]


@pytest.mark.parametrize("value", [0.0, 1.0, 0.99999, 374.0])
def test_equal_and_undefined_values_still_get_an_axis(value):
    plot = box_plot("", {"same": np.full(3, value), "none": np.full(3, np.nan)}, "abc")
    assert 0 <= plot.boxes["same"].median.height <= 1
    assert plot.boxes["none"] is None
