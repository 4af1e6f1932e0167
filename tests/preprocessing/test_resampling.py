import numpy as np
import pytest
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape

from crswin_nnunet.preprocessing.resampling import resample


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize(
    ("shape", "spacing"), [((20, 7, 31), (1, 1, 1)), ((1, 13, 2), (1, 1, 1)), ((3, 9, 9), (4, 1, 1))]
)
def test_it_gives_what_nnunet_gives(order, shape, spacing):
    channels = np.random.default_rng(0).normal(size=(2, 11, 13, 17)).astype(np.float32)
    options = {"is_seg": False, "order": order, "order_z": 0, "force_separate_z": None}
    expected = resample_data_or_seg_to_shape(channels, shape, (1, 1, 1), spacing, **options)
    resampled = resample(channels, shape, ((1, 1, 1), spacing), "resample_data_or_seg_to_shape", options)
    np.testing.assert_allclose(resampled, expected, atol=1e-5)
