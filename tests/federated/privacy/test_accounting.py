import math
import subprocess
import sys

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.privacy import errors
from crswin_nnunet.federated.privacy.accounting import Charge, epsilon_of, noise_for
from crswin_nnunet.federated.privacy.allowance import Schedule
from crswin_nnunet.federated.privacy.settings import PrivacySettings

DELTA = 1e-5


def exact_gaussian_epsilon(noise):
    """Balle and Wang's analytic Gaussian mechanism."""

    def delta(epsilon):
        near, far = 1 / (2 * noise), epsilon * noise
        return norm.cdf(near - far) - math.exp(epsilon + norm.logcdf(-near - far))

    return brentq(lambda epsilon: delta(epsilon) - DELTA, 0, 1e4)


@pytest.mark.parametrize(
    "charges",
    [
        [Charge(1.0, 2 / 500, 25_000)],
        [Charge(1.0, 2 / 35, 25_000)],
        [Charge(2.9), Charge(1.7, 0.3, 40), Charge(2, 0.3, 9)],
    ],
)
def test_epsilon_is_that_of_opacus_stepped_release_by_release(charges, opacus_epsilon):
    assert epsilon_of(charges, DELTA) == pytest.approx(opacus_epsilon(charges), rel=1e-12)


@pytest.mark.parametrize("noise", [0.3, 1, 4])
def test_epsilon_is_never_below_the_true_one(noise):
    exact = exact_gaussian_epsilon(noise)
    assert exact <= epsilon_of([Charge(noise * 3, 1, 9)], DELTA) <= 1.15 * exact


@pytest.mark.parametrize(("epsilon", "rate", "times"), [(1, 1, 1), (8, 0.02, 5000), (3, 0.5, 30), (1e4, 0.1, 100)])
def test_the_noise_for_a_target_is_enough_and_no_more(epsilon, rate, times):
    count = Charge(20)
    noise = noise_for(epsilon, DELTA, rate, times, [count])
    assert epsilon_of([count, Charge(noise, rate, times)], DELTA) <= epsilon
    assert epsilon_of([count, Charge(noise * 0.99, rate, times)], DELTA) > epsilon


def test_no_noise_mends_a_budget_that_is_overspent():
    assert noise_for(1, DELTA, beside=[Charge(1)]) == math.inf


def test_noised_updates_count_two_clip_norms_as_their_sensitivity(opacus_epsilon):
    schedule = Schedule(PrivacySettings(dp="updates", noise=6), rounds=20)
    assert schedule.each_round.noise == pytest.approx(3)
    assert schedule.epsilon == pytest.approx(opacus_epsilon([Charge(3, 1, 20), schedule.count]))


def test_an_epsilon_out_of_the_accountants_reach_is_refused():
    with pytest.raises(CrswinError, match=r"as low as 0\.01"):
        Schedule(PrivacySettings(epsilon=0.01), rounds=1)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda package: None)
    with pytest.raises(CrswinError, match=r"needs the package opacus.*crswin-nnunet\[privacy\]"):
        errors.require("opacus", "Differential privacy")


def test_the_extra_is_imported_only_when_used_and_leaves_logging_alone():
    script = """
import logging, sys
from crswin_nnunet.federated.privacy import accounting, encryption
assert not {"opacus", "tenseal", "nvflare"} & sys.modules.keys()
assert accounting.epsilon_of([accounting.Charge(1)], 1e-5) > 0
assert not logging.root.handlers
"""
    subprocess.run([sys.executable, "-c", script], check=True)
