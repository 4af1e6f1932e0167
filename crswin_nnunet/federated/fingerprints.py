"""What a site tells of its scans, and the nnU-Net fingerprint that stands for all sites."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crswin_nnunet.federated.settings import Fingerprint, Intensities
from crswin_nnunet.preprocessing.fingerprint import PERCENTILES, CaseAnalysis, intensity_statistics

_SHAPE_STEP = 4
_FINE_SHARE = 0.2  # of a site's stand-ins have its fine spacing, which keeps that spacing their 10th percentile
_STAND_INS = 1000


def _rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")


def summarise(cases: Sequence[CaseAnalysis]) -> Fingerprint:
    """No extreme and no single case's value is kept."""
    shapes, spacings, samples, sizes = zip(*cases, strict=True)
    median, fine = ([_rounded(value, 4) for value in axes] for axes in np.percentile(spacings, (50, 10), axis=0))
    shape = np.median(np.multiply(shapes, spacings), axis=0) / median
    # An axis of one voxel tells nnU-Net that the images are 2D.
    shape = np.where(shape > 2 * _SHAPE_STEP, np.round(shape / _SHAPE_STEP) * _SHAPE_STEP, np.round(shape).clip(1))
    return Fingerprint.model_validate(
        {
            "spacing": median,
            "fine_spacing": fine,
            "shape": shape.tolist(),
            "relative_size": round(float(np.median(sizes)), 2),
            "intensities": [_intensities(np.concatenate(channel)) for channel in zip(*samples, strict=True)],
        }
    )


def _intensities(samples: Any) -> dict[str, float]:
    statistics = intensity_statistics(samples)
    return {name: _rounded(statistics[name]) for name in Intensities.model_fields}


def merge(fingerprints: Sequence[Fingerprint], cases: Sequence[int]) -> dict[str, Any]:
    """nnU-Net's ``dataset_fingerprint.json``, in which stand-in cases represent each site by its size."""
    shares = np.divide(cases, sum(cases))
    spacings, shapes, sizes = [], [], []
    for site, share in zip(fingerprints, shares, strict=True):
        for spacing, part in ((site.spacing, 1 - _FINE_SHARE), (site.fine_spacing, _FINE_SHARE)):
            count = round(_STAND_INS * share * part)
            spacings += [list(spacing)] * count
            shapes += [np.round(np.multiply(site.shape, site.spacing) / spacing).astype(int).tolist()] * count
            sizes += [site.relative_size] * count
    channels = zip(*(site.intensities for site in fingerprints), strict=True)
    return {
        "spacings": spacings,
        "shapes_after_crop": shapes,
        "median_relative_size_after_cropping": float(np.median(sizes)),
        "foreground_intensity_properties_per_channel": {str(i): _pooled(c, shares) for i, c in enumerate(channels)},
    }


def _pooled(sites: Sequence[Intensities], shares: Any) -> dict[str, float]:
    """The mean and deviation are exact. The percentiles, which only CT's normalisation reads, are the sites' means."""
    pooled = {name: float(shares @ [getattr(site, name) for site in sites]) for name in ("mean", *PERCENTILES)}
    variance = shares @ [site.std**2 + (site.mean - pooled["mean"]) ** 2 for site in sites]
    return pooled | {"std": float(variance**0.5), "min": pooled["percentile_00_5"], "max": pooled["percentile_99_5"]}
