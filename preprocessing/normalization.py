"""The intensity normalisation of the CR-Swin2-VT paper."""

import numpy as np
from nnunetv2.preprocessing.normalization.default_normalization_schemes import ImageNormalization


class Percentile1To99Normalization(ImageNormalization):
    """Clip a sequence to its 1st and 99th percentile inside the brain, and scale that range to [0, 1]."""

    leaves_pixels_outside_mask_at_zero_if_use_mask_for_norm_is_true = True

    def run(self, image: np.ndarray, seg: np.ndarray | None = None) -> np.ndarray:
        # nnU-Net marks the outside with -1 whether or not it asks for a mask, which it does not for cropped scans.
        inside = seg >= 0 if seg is not None else np.ones(image.shape, dtype=bool)
        normalised = np.zeros(image.shape, dtype=self.target_dtype)
        values = image[inside]
        if values.size:
            low, high = np.percentile(values, (1, 99))
            normalised[inside] = (np.clip(values, low, high) - low) / ((high - low) or 1)
        return normalised
