import numpy as np
import pytest
from nnunetv2.preprocessing.cropping.cropping import crop_to_nonzero

from crswin_nnunet.preprocessing.cropping import nonzero_region


@pytest.mark.parametrize("density", [0, 0.002, 0.3, 0.5, 1])
@pytest.mark.parametrize("margins", [(0, 0), (0, 3), (2, 1)])
def test_box_and_mask_are_nnunets(density, margins):
    channels = np.pad(np.random.default_rng(0).random((2, 9, 12, 15)) < density, [(0, 0), *[margins] * 3]) * -1.5
    _, outside, expected = crop_to_nonzero(channels)
    box, inside = nonzero_region(channels)
    assert [[side.start, side.stop] for side in box] == expected
    np.testing.assert_array_equal(inside, outside[0] == 0)
