import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.privacy.accounting import Charge, epsilon_of
from crswin_nnunet.federated.privacy.allowance import Allowance, Schedule
from crswin_nnunet.federated.privacy.errors import BudgetSpent
from crswin_nnunet.federated.privacy.ledger import Account
from crswin_nnunet.federated.privacy.settings import PrivacySettings, SitePolicy

RELEASE = Charge(4.0)  # one costs 1.01, two 1.48, three 1.85 and four 2.17


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "state" / "ledger.sqlite"


@pytest.fixture
def account(ledger):
    def make(federation="a", patients=("P1", "P2"), epsilon=2.0, budget=None):
        return Account(SitePolicy(ledger=ledger, budget=budget), federation, "training", patients, (epsilon, 1e-5))

    return make


def accepted(account):
    try:
        account.charge(RELEASE)
    except BudgetSpent:
        return False
    return True


def test_charges_outlive_the_process_and_add_up_over_federations(account, ledger, opacus_epsilon):
    assert [accepted(account(name, budget=2)) for name in "aabc"] == [True, True, True, False]
    assert account().lifetime_epsilon(1e-5) == pytest.approx(opacus_epsilon([Charge(4.0, 1, 3)]))
    assert (account("a").released(), account("c").released()) == ([Charge(4.0, 1, 2)], [])
    assert stat.S_IMODE(ledger.stat().st_mode) == 0o600


def test_a_server_cannot_raise_a_budget_and_the_site_can(account):
    assert not accepted(account(epsilon=100, budget=1))
    assert accepted(account("first", epsilon=1.2))
    assert not accepted(account("second", epsilon=100))  # the first federation's target has become the budget
    assert accepted(account("second", epsilon=100, budget=1.5))


def test_one_spent_patient_stops_a_group_and_others_are_free(account):
    assert accepted(account(patients=["P1"], epsilon=1.2))
    assert not accepted(account("b", patients=["P1", "P2"], epsilon=1.2))
    assert accepted(account("b", patients=["P2", "P3"], epsilon=1.2))


def test_only_the_site_learns_the_figures_of_a_refusal(account, ledger):
    with pytest.raises(BudgetSpent) as refusal:
        account(budget=0.5).charge(RELEASE)
    assert str(refusal.value) == "its own privacy budget does not cover this"
    assert str(ledger) in str(refusal.value.__cause__)


def test_federations_side_by_side_cannot_overspend(account):
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(accepted, [account(str(number), budget=2) for number in range(8)])) == 3


def test_a_damaged_or_foreign_file_is_refused_and_kept(account, ledger):
    ledger.parent.mkdir()
    ledger.write_bytes(b"not a database" * 20)
    with pytest.raises(CrswinError, match="cannot be used"):
        account().charge(RELEASE)
    assert ledger.read_bytes() == b"not a database" * 20
    ledger.unlink()
    sqlite3.connect(ledger).execute("CREATE TABLE other (x)").connection.close()
    with pytest.raises(CrswinError, match="not a privacy ledger"):
        account().charge(RELEASE)


def spend(account, lefts):
    """Each round is made by a new object, as after a restart."""
    schedule = Schedule(PrivacySettings(dp="updates", epsilon=2), rounds=4)
    account().charge(schedule.count)
    return [
        Allowance(account(), schedule, []).spend(schedule.each_round, left) / schedule.each_round.noise
        for left in lefts
    ]


def test_unbroken_rounds_spend_the_target_at_one_noise(account):
    assert spend(account, [4, 3, 2, 1]) == [1] * 4
    assert 1.99 < epsilon_of(account().released(), 1e-5) <= 2


def test_a_repeated_round_is_charged_and_paid_for_with_more_noise(account):
    noises = spend(account, [4, 3, 3, 2, 1])
    assert noises == pytest.approx([1, 1, *[1.5**0.5] * 3], rel=0.02)  # three rounds from the budget of two
    assert sum(charge.times for charge in account().released()) == 1 + 5
    assert epsilon_of(account().released(), 1e-5) <= 2


def test_a_repeated_last_round_is_refused(account):
    with pytest.raises(BudgetSpent, match="counting repeated rounds"):
        spend(account, [4, 3, 2, 1, 1])
