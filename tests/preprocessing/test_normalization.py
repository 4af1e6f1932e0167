import numpy as np
import pytest

from crswin_nnunet.preprocessing.normalization import Percentile1To99Normalization


@pytest.mark.parametrize("use_mask", [True, False])
def test_percentiles_are_taken_inside_the_brain(use_mask):
    image = np.concatenate([np.zeros(500), np.arange(-100, 1), np.zeros(500)]).astype(np.float32)
    seg = np.concatenate([np.full(500, -1), np.zeros(101), np.full(500, -1)])
    result = Percentile1To99Normalization(use_mask, {}).run(image, seg)
    assert not result[seg < 0].any()
    np.testing.assert_allclose(result[seg >= 0], np.concatenate([[0], np.linspace(0, 1, 99), [1]]), atol=1e-6)


@pytest.mark.parametrize("inside", [0, -1])
def test_a_constant_or_empty_scan_gives_zeros(inside):
    result = Percentile1To99Normalization(True, {}).run(np.full(9, 7.0), np.full(9, inside))
    np.testing.assert_array_equal(result, np.zeros(9))
