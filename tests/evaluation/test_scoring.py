"""The protocols on arrays: small cases with official values, and a plain dense version of the lesion-wise rules."""

import itertools
import math

import numpy as np
import pytest
import surface_distance
from medpy.metric import binary
from scipy import ndimage

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation import PROTOCOLS, Scorer, get_protocol, score_arrays
from crswin_nnunet.evaluation.instances import Instances

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")

MM = (1, 1, 1)
NAN, INF = math.nan, math.inf
FACES_AND_EDGES, ALL_NEIGHBOURS = (ndimage.generate_binary_structure(3, rank) for rank in (2, 3))


def cubes(*starts, speck=False, label=3):
    mask = np.zeros((20, 20, 40), np.uint8)
    for x in starts:
        mask[4:10, 4:10, x : x + 6] = label
    mask[17, 17, 35] = label * speck
    return mask


def picked(row, *columns):
    return pytest.approx(tuple(row[column] for column in columns), abs=1e-6, nan_ok=True)


@pytest.mark.parametrize(
    ("reference", "prediction", "expected"),
    [
        (cubes(4), cubes(5), [(5 / 6, 1)] * 3),
        (cubes(4), cubes(4, speck=True), [(0.5, 187), (1, 0), (1, 0)]),
        (cubes(4, 28), cubes(4), [(0.5, 187), (0.5, 187), (1, 0)]),
        (cubes(4), cubes(4, 28), [(0.5, 187), (0.5, 187), (1, 0)]),
        (cubes(4), cubes(10), [(0, 6), (0, 6), (0, INF)]),
        (cubes(4, 28), cubes(4, 28), [(1, 0)] * 3),
        (cubes(4), cubes(), [(0, 374), (0, 374), (0, INF)]),
        (cubes(), cubes(), [(1, 0), (1, 0), (NAN, NAN)]),
    ],
)
def test_small_cases_have_the_official_lesionwise_scores(reference, prediction, expected):
    for protocol, scores in zip(("2023-GLI", "2025-SSA", "2026-GoAT"), expected, strict=True):
        row = score_arrays(prediction, reference, MM, protocol)["ET"]
        assert picked(row, "lesionwise_dice", "lesionwise_hd95") == scores


@pytest.mark.parametrize(
    ("reference", "prediction", "protocol", "expected"),
    [
        (cubes(4), cubes(5), "2025-SSA", {"nsd_05": 0.657895, "nsd_10": 1}),
        (cubes(4), cubes(4, speck=True), "2023-GLI", {"dice": 0.997691}),
        (cubes(4), cubes(4, speck=True), "2025-SSA", {"dice": 1, "lesion_filtered": 1}),
        (cubes(4, 28), cubes(4), "2025-MEN", {"dice": 0.666667, "hd95": 24, "nsd_10": 0.75}),
        (cubes(4), cubes(10), "2026-GoAT", {"hd95": 373, "hd95_mm": 6}),
        (cubes(4), cubes(10), "2025-SSA", {"nsd_10": 0.236842}),
        # The official tool gives 0.333333 and 0.973360 for this perfect prediction.
        (cubes(4, 28), cubes(4, 28), "2025-SSA", {"sensitivity": 1, "specificity": 1}),
    ],
)
def test_small_cases_have_the_right_whole_region_scores(reference, prediction, protocol, expected):
    assert picked(score_arrays(prediction, reference, MM, protocol)["ET"], *expected) == tuple(expected.values())


@pytest.mark.parametrize(
    ("reference", "prediction", "expected"),
    [
        (cubes(), cubes(), (1, 0, 1, 1, NAN)),
        (cubes(), cubes(4), (0, math.sqrt(2400), 0, 1 - 216 / 16000, 0)),
        (cubes(4), cubes(), (0, math.sqrt(2400), 0, 1, NAN)),
    ],
)
def test_empty_regions_in_2021(reference, prediction, expected):
    row = score_arrays(prediction, reference, MM, "2021", labels="2023")["ET"]
    assert picked(row, "dice", "hd95", "sensitivity", "specificity", "precision") == expected


@pytest.mark.parametrize("seed", range(6))
def test_2021_equals_medpy_and_gives_millimetres_beside_voxels(blobs, seed):
    random, spacing = np.random.default_rng(seed), (2.0, 0.8, 1.1)
    reference, prediction = (blobs(random) * random.choice([1, 2, 4], (22, 26, 30)) for _ in range(2))
    scores = score_arrays(prediction, reference, spacing, "2021")
    for region, labels in {"ET": [4], "TC": [1, 4], "WT": [1, 2, 4]}.items():
        masks = np.isin(prediction, labels), np.isin(reference, labels)
        by_medpy = binary.dc, binary.hd95, binary.sensitivity, binary.specificity, binary.precision, binary.jc
        expected = [*(metric(*masks) for metric in by_medpy), np.mean(masks[0] == masks[1])]
        expected += [binary.hd95(*masks, spacing), masks[1].sum() * 1.76e-3, masks[0].sum() * 1.76e-3]
        columns = "dice hd95 sensitivity specificity precision iou accuracy hd95_mm reference_ml predicted_ml"
        assert picked(scores[region], *columns.split()) == tuple(expected)
    assert np.array_equal(scores.confusion, np.histogram2d(reference.ravel(), prediction.ravel(), [range(6)] * 2)[0])


def grown(mask, rounds):
    return ndimage.binary_dilation(mask, FACES_AND_EDGES, rounds) if rounds else mask


@pytest.mark.parametrize("dilation", [0, 1, 3])
def test_specks_as_dense_as_they_can_lie_are_split_in_a_line_a_slice_or_a_block(dilation):
    for counts in itertools.product((1, 2, 3, 6), repeat=3):
        specks = np.indices(counts).reshape(3, -1) * (2 * dilation + 2) + dilation
        assert Instances.of(specks, dilation).sizes.tolist() == [0] + [1] * specks.shape[1]


@pytest.mark.parametrize("dilation", [0, 1])
def test_small_masks_are_split_as_scipy_splits_them(dilation):
    random = np.random.default_rng(0)
    for _ in range(2000):
        mask = np.pad(random.random(random.choice([1, 2, 3, 9], 3)) < random.choice([0.05, 0.3, 0.6]), 1)
        expected, count = ndimage.label(grown(mask, dilation), ALL_NEIGHBOURS)
        instances = Instances.of(np.array(np.nonzero(mask)), dilation)
        assert len(set(zip(instances.ids, expected[mask], strict=True))) == len(instances.present) == count


def plain_instances(mask, rounds):
    return ndimage.label(grown(mask, rounds), ALL_NEIGHBOURS)[0] * mask


def plain_filtered(instances, limit):
    return instances * (np.bincount(instances.ravel()) > limit)[instances]


def plain_merged(instances, partner):
    pairs = [
        (one, other)
        for one in np.unique(instances)[1:]
        for other in np.unique(partner[grown(instances == one, 1)])
        if other
    ]
    merged, fresh = instances.copy(), {}
    for _, other in pairs:
        fresh.setdefault(other, instances.max() + 1 + len(fresh))
    for one, _ in pairs if len(pairs) > 1 else []:
        merged[instances == one] = fresh[min(other for first, other in pairs if first == one)]
    return merged


def plain_lesionwise(lesions, components, rounds, limit, spacing):
    """Dice, HD95 and false positives from maps of instances in (x, y, z) order."""
    dices, distances, matched = [], [], set()
    for lesion in (lesions == one for one in np.unique(lesions)[1:]):
        matches = set(np.unique(components[grown(lesion, rounds)])) - {0}
        matched |= matches
        if lesion.sum() * math.prod(spacing) > limit:
            union = np.isin(components, list(matches))
            surfaces = matches and surface_distance.compute_surface_distances(lesion, union, spacing)
            dices.append(binary.dc(union, lesion))
            distances.append(surface_distance.compute_robust_hausdorff(surfaces, 95) if matches else 374)
    false = len(set(np.unique(components)) - matched - {0})
    count = len(dices) + false
    return (sum(dices) / count, (sum(distances) + 374 * false) / count, false) if count else (1, 0, 0)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("protocol", "rounds", "limit"), [("2023-GLI", 3, 50), ("2023-MET", 1, 2), ("2024-MET", 1, 2)])
def test_lesionwise_scores_equal_a_plain_version(blobs, seed, protocol, rounds, limit):
    random, spacing = np.random.default_rng(seed), [MM, (0.9, 0.7, 1.5)][seed % 2]
    volumes = [np.where(blobs(random, share=0.03, smoothness=1), 3, blobs(random, share=0.12)) for _ in range(2)]
    lesions, components = plain_instances(volumes[0] == 3, rounds), plain_instances(volumes[1] == 3, 0)
    if protocol == "2024-MET":
        lesions = plain_merged(lesions, plain_instances(volumes[0] == 1, rounds))
        components = plain_merged(*(plain_filtered(plain_instances(volumes[1] == k, rounds), limit) for k in (3, 1)))
    row = score_arrays(volumes[1].T, volumes[0].T, spacing[::-1], protocol)["ET"]
    expected = plain_lesionwise(lesions, components, rounds, limit, spacing)
    assert picked(row, "lesionwise_dice", "lesionwise_hd95", "lesion_fp") == expected


def test_2026_met_scores_large_lesions_and_charges_every_false_positive():
    reference, prediction = cubes(4), cubes(5, speck=True)
    reference[14:17, 2:5, 2:5] = 3  # 27 mm³ is large, and is missed
    reference[14:16, 12:14, 20:22] = prediction[14:16, 12:14, 20:22] = 3  # small, and found
    scores = score_arrays(prediction, reference, MM, "2026-MET")
    columns = "lesionwise_dice", "lesionwise_hd95", "large_lesion_f1", "small_lesion_f1", "lesion_small"
    assert picked(scores["ET"], *columns) == (5 / 6 / 3, (1 + 2 * 373) / 3, 2 / 4, 2 / 3, 1)
    assert math.isnan(scores["RC"]["lesionwise_dice"])


def test_each_lesion_is_listed_with_its_place():
    scores = score_arrays(cubes(4, speck=True), cubes(4, 28), (2, 1, 1), "2023-GLI")
    listed = [(one.outcome, one.reference_ml, one.predicted_ml, one.centre) for one in scores.lesions[:3]]
    assert listed == [
        ("matched", 0.432, 0.432, (6, 6, 6)),
        ("missed", 0.432, 0, (6, 6, 30)),
        ("false_positive", 0, 0.002, (17, 17, 35)),
    ]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_reused_scorer_without_surfaces_gives_the_same_scores(blobs, protocol):
    random, values = np.random.default_rng(1), get_protocol(protocol).convention.values
    reference, *predictions = (blobs(random) * random.choice(values, (22, 26, 30)) for _ in range(3))
    scorer = Scorer(reference, MM, protocol, surfaces=False)
    for prediction in predictions:
        full = score_arrays(prediction, reference, MM, protocol)
        for region, row in scorer.score(prediction).regions.items():
            assert "hd95" not in row
            assert picked(full[region], *row) == tuple(row.values())


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint16])
def test_any_numeric_type_and_memory_order_is_taken(dtype):
    prediction = np.asfortranarray(cubes(5).astype(dtype))
    assert score_arrays(prediction, cubes(4), MM, "2023-GLI")["ET"]["dice"] == pytest.approx(5 / 6)


@pytest.mark.parametrize(
    ("prediction", "spacing", "protocol", "cause"),
    [
        (cubes(4, label=4), MM, "2023-GLI", "prediction has an unknown label"),
        (cubes(4) / 2, MM, "2023-GLI", "unknown label"),
        (cubes(4).astype(int) + 256 * (cubes(4) > 0), MM, "2023-GLI", "unknown label"),
        (cubes(4)[1:], MM, "2023-GLI", "has shape"),
        (cubes(4), (1, 0, 1), "2023-GLI", "positive spacings"),
        (cubes(4), MM, "2019", "no protocol '2019'"),
    ],
)
def test_bad_arguments_are_refused(prediction, spacing, protocol, cause):
    with pytest.raises(CrswinError, match=cause):
        score_arrays(prediction, cubes(4), spacing, protocol)


@pytest.mark.parametrize(("alias", "name"), [("2020", "2021"), ("FeTS", "2021"), ("2026-goat", "2026-GoAT")])
def test_protocols_have_other_names(alias, name):
    assert get_protocol(alias).name == name
