import random

import numpy as np
import pytest
import torch
from scipy import stats

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.privacy.cohort import split_patients
from crswin_nnunet.federated.privacy.mechanisms import clipped, noised, poisson_sample
from crswin_nnunet.federated.privacy.settings import PrivacySettings

CHANCE = 1e-9  # secret randomness cannot be seeded, so each statistical test may fail this often


@pytest.mark.parametrize("scale", [1e-30, 1e-4, 1, 1e15])
def test_clipping_bounds_the_length_and_keeps_the_direction(scale):
    vector = scale * torch.randn(1_000_000, generator=torch.Generator().manual_seed(0))
    result, length = clipped(vector, 0.5).double(), vector.double().norm()
    assert result.norm() <= 0.5
    torch.testing.assert_close(result, vector.double() * min(1, 0.5 / length), rtol=1e-5, atol=0)


@pytest.mark.parametrize("value", [0, 3e38, torch.nan, torch.inf])
def test_what_has_no_direction_is_clipped_to_zero(value):
    assert clipped(torch.tensor([0.0, value]), 1).tolist() == [0, 0]


def test_noise_is_gaussian_in_every_block():
    noise = noised(torch.full((2**20 + 50_000,), 7.0), 3).numpy()
    first, last = noise[:50_000], noise[-50_000:]
    assert min(stats.kstest(part, stats.norm(7, 3).cdf).pvalue for part in (first, last)) > CHANCE
    assert noise.std() == pytest.approx(3, rel=0.005)
    assert stats.pearsonr(first, last).pvalue > CHANCE


def test_sampling_is_by_independent_coins():
    samples = [poisson_sample(range(10), 0.2) for _ in range(5000)]
    for hits, rate in ((sum(not s for s in samples), 0.8**10), (sum(3 in s and 4 in s for s in samples), 0.04)):
        assert stats.binomtest(hits, len(samples), rate).pvalue > CHANCE


def test_no_seed_repeats_noise_or_sampling():
    def draw():
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        return noised(torch.zeros(8), 1).tolist(), poisson_sample(range(200), 0.5)

    assert all(first != second for first, second in zip(draw(), draw(), strict=True))


def test_a_patients_fold_depends_on_nobody_else_and_holds_all_their_scans():
    cases = [f"BraTS-GLI-{patient:05d}-{scan:03d}" for patient in range(100) for scan in range(2)]
    training, held_out = split_patients(cases, "0")
    assert 10 <= len(held_out) <= 30
    assert [len(scans) for scans in (training | held_out).values()] == [2] * 100
    assert split_patients(cases[2:], "0")[1].keys() >= held_out.keys() - {
        next(iter(split_patients(cases[:2], "all")[0]))
    }
    assert sum(len(split_patients(cases, str(fold))[1]) for fold in range(5)) == 100
    assert split_patients(cases, "all")[1] == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dp": "patients"}, "--dp patients needs --epsilon"),
        ({"dp": "updates", "epsilon": 1, "noise": 1}, "either --epsilon or --noise"),
        ({"noise": 1}, "--noise belongs to --dp updates"),
        ({"clip": 2}, "--clip has no effect"),
        ({"epsilon": 0}, "--epsilon 0: Input should be greater than 0"),
        ({"epsilon": float("inf")}, "--epsilon inf"),
        ({"epsilon": 1, "delta": 0.5}, "--delta 0.5"),
        ({"dp": "sgd", "epsilon": 1}, "'patients' or 'updates'"),
    ],
)
def test_options_that_would_protect_nothing_are_refused(options, message):
    with pytest.raises(CrswinError, match=message):
        PrivacySettings.from_options(options)
