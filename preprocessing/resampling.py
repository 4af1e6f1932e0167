"""The plans' resampling of images and logits. nnU-Net's default is computed an axis at a time, which is far quicker."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def resample(
    channels: NDArray[np.float32],
    shape: Sequence[int],
    spacings: tuple[Sequence[float], Sequence[float]],
    function: str,
    options: Mapping[str, Any],
) -> NDArray[np.float32]:
    """``channels`` in ``shape``, by nnU-Net's ``function`` with its ``options``. ``spacings`` are the old and new."""
    if channels.shape[1:] == tuple(shape):
        return channels
    # These modules take half a second to import, and most BraTS cases need no resampling.
    from nnunetv2.preprocessing.resampling import default_resampling
    from nnunetv2.preprocessing.resampling.utils import recursive_find_resampling_fn_by_name

    if function == "resample_data_or_seg_to_shape":
        by_slice, _ = default_resampling.determine_do_sep_z_and_axis(options.get("force_separate_z", False), *spacings)
        if not by_slice:
            return np.stack([_spline_resized(channel, shape, options.get("order", 3)) for channel in channels])
    return np.asarray(recursive_find_resampling_fn_by_name(function)(channels, shape, *spacings, **options), np.float32)


def _spline_resized(volume: NDArray[np.float32], shape: Sequence[int], order: int) -> NDArray[np.float32]:
    """A spline is separable, so scikit-image's ``resize`` is one matrix product an axis, and a clip to the range."""
    from scipy.ndimage import zoom

    resized = volume
    for old, new in zip(volume.shape, shape, strict=True):
        weights = np.stack([zoom(unit, new / old, order=order, mode="nearest", grid_mode=True) for unit in np.eye(old)])
        weights[np.abs(weights) < 1e-12] = 0  # the far tails would be subnormal numbers, which are slow
        resized = np.tensordot(resized, weights.astype(np.float32), axes=(0, 0))  # this axis becomes the last
    return np.clip(resized, volume.min(), volume.max(), out=resized)
