"""Surface metrics against MedPy, DeepMind's surface-distance and all-pairs distances."""

import numpy as np
import pytest
import surface_distance
from medpy.metric import binary
from scipy import ndimage
from scipy.spatial.distance import cdist

from crswin_nnunet.evaluation.pairs import MaskPair

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")

SPACINGS = [(1.0, 1.0, 1.0), (1.5, 0.7, 0.8594), (5.0, 0.4, 0.4), (2.0, 2.0, 2.0)]


def pair_of(reference, prediction, spacing):
    return MaskPair(*(np.array(np.nonzero(mask), np.int32) for mask in (reference, prediction)), spacing)


def deepmind_hd95(reference, prediction, spacing):
    distances = surface_distance.compute_surface_distances(reference.T, prediction.T, spacing[::-1])
    return surface_distance.compute_robust_hausdorff(distances, 95)


@pytest.fixture(params=range(48))
def masks(request, blobs):
    """Unrelated, shifted, speckled and tiny predictions, so that every step of the search gets to decide."""
    random = np.random.default_rng(request.param)
    reference = blobs(random, share=random.uniform(0.01, 0.2), smoothness=random.uniform(1, 4))
    prediction = [
        blobs(random, share=random.uniform(0.005, 0.2), smoothness=random.uniform(1, 4)),
        np.roll(reference, random.integers(-3, 4, 3), (0, 1, 2)),
        reference | (random.random(reference.shape) < 0.004),
        blobs(random, share=0.0003),
    ][request.param // 4 % 4]
    return reference, prediction, SPACINGS[request.param % 4]


def test_pooled_hd95_and_dice_equal_medpy(masks):
    reference, prediction, spacing = masks
    pair = pair_of(*masks)
    assert pair.pooled_hd95 == pytest.approx(binary.hd95(prediction, reference, spacing), abs=1e-9)
    assert pair.dice == pytest.approx(binary.dc(prediction, reference), abs=1e-12)


def test_surfel_hd95_equals_deepmind(masks):
    assert pair_of(*masks).surfel_hd95 == pytest.approx(deepmind_hd95(*masks), abs=1e-9)


def test_nsd_then_hd95_equal_all_pairs_distances(masks):
    *both, spacing = masks
    borders = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in both]
    nearest = [cdist(*borders).min(axis=axis) for axis in (0, 1)]
    pair = pair_of(*masks)
    for tolerance in 0.5, 1.0, min(spacing), 3.3:
        assert pair.nsd(tolerance) == pytest.approx(np.mean([np.mean(one <= tolerance + 1e-9) for one in nearest]))
    assert pair.pooled_hd95 == pytest.approx(np.percentile(np.concatenate(nearest), 95))


@pytest.mark.parametrize("count", [20, 40, 60, 100])
@pytest.mark.parametrize("spacing", SPACINGS)
def test_exactly_95_percent_of_the_area_falls_as_in_deepmind(count, spacing):
    reference = np.zeros((3, 3, 3 * count), bool)
    prediction = reference.copy()
    prediction[1, 1, ::3] = True
    reference[1, 1, : 3 * (count - count // 20) : 3] = True
    expected = deepmind_hd95(reference, prediction, spacing)
    assert pair_of(reference, prediction, spacing).surfel_hd95 == pytest.approx(expected)
