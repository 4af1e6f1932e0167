"""What has been released about each patient, in a file that stays at the site."""

import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.privacy.accounting import Charge, epsilon_of, within
from crswin_nnunet.federated.privacy.errors import BudgetSpent
from crswin_nnunet.federated.privacy.settings import SitePolicy

_VERSION = 1
_TABLES = (
    "CREATE TABLE charges (patient TEXT, federation TEXT, noise REAL, rate REAL, times INTEGER,"
    " PRIMARY KEY (patient, federation, noise, rate))",
    "CREATE TABLE budgets (patient TEXT PRIMARY KEY, epsilon REAL, delta REAL)",
    # A federation's charges in public terms, which exist even if no patient is in that part of the split.
    "CREATE TABLE releases (federation TEXT, account TEXT, noise REAL, rate REAL, times INTEGER,"
    " PRIMARY KEY (federation, account, noise, rate))",
    "CREATE TABLE answers (federation TEXT, account TEXT, answer TEXT, PRIMARY KEY (federation, account))",
    f"PRAGMA user_version = {_VERSION}",
)
_ADD = "INSERT INTO {} VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET times = times + excluded.times"


class Account:
    """A group of patients in one federation, who are always charged together.

    A patient's budget is the site's. Where the site has set none, it is the target of the first federation that used
    that patient, so that no later one can raise it.
    """

    def __init__(
        self, policy: SitePolicy, federation: str, name: str, patients: Collection[str], target: tuple[float, float]
    ) -> None:
        self._policy, self._key, self._patients, self._target = policy, (federation, name), patients, target

    def charge(self, charge: Charge) -> None:
        """Record ``charge`` on the disk, or raise ``BudgetSpent``. Call it before the release is computed."""
        federation = self._key[0]
        with self._transaction() as ledger:
            self._refuse_beyond_budget(ledger, [charge])
            ledger.execute(_ADD.format("releases"), (*self._key, *charge))
            ledger.executemany(_ADD.format("charges"), [(name, federation, *charge) for name in self._patients])
            budgets = [(name, *self._target) for name in self._patients]
            ledger.executemany("INSERT OR IGNORE INTO budgets VALUES (?, ?, ?)", budgets)

    def afford(self, charges: Sequence[Charge]) -> None:
        """Raise ``BudgetSpent`` unless all of ``charges`` would be accepted."""
        with self._transaction() as ledger:
            self._refuse_beyond_budget(ledger, charges)

    def released(self) -> list[Charge]:
        """This federation's charges so far, those of rounds that were lost or repeated included."""
        with self._transaction() as ledger:
            rows = ledger.execute(
                "SELECT noise, rate, times FROM releases WHERE (federation, account) = (?, ?)", self._key
            )
            return [Charge(*row) for row in rows]

    def lifetime_epsilon(self, delta: float) -> float:
        """The most that one of these patients has spent in all federations."""
        with self._transaction() as ledger:
            return max((epsilon_of(history, delta) for history, _ in self._standings(ledger)), default=0.0)

    def has_been_charged(self) -> bool:
        with self._transaction() as ledger:
            return any(history for history, _ in self._standings(ledger))

    def answer(self) -> str | None:
        """What ``remember`` was given."""
        with self._transaction() as ledger:
            rows = ledger.execute("SELECT answer FROM answers WHERE (federation, account) = (?, ?)", self._key)
            return next((answer for (answer,) in rows.fetchall()), None)

    def remember(self, answer: str) -> None:
        """Repeating a noised answer costs nothing, and drawing a new one at each restart would."""
        with self._transaction() as ledger:
            ledger.execute("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", (*self._key, answer))

    def _refuse_beyond_budget(self, ledger: sqlite3.Connection, charges: Sequence[Charge]) -> None:
        for history, (budget, delta) in self._standings(ledger):
            total = epsilon_of([*history, *charges], delta)
            if not within(total, budget):
                for_the_site = CrswinError(
                    f"This would take patients from epsilon {epsilon_of(history, delta):.3g} to {total:.3g}, and their "
                    f"budget is {budget:.3g} at delta {delta:g}. {self._policy.ledger} counts every federation and "
                    "site that has used them. Allow more with --budget, or use another --ledger for other patients."
                )
                raise BudgetSpent("its own privacy budget does not cover this") from for_the_site

    def _standings(self, ledger: sqlite3.Connection) -> set[tuple[tuple[Charge, ...], tuple[float, float]]]:
        """The different pairs of history and budget among the patients. Most share one."""
        histories = {}
        budgets = {}
        for name in self._patients:
            rows = ledger.execute("SELECT noise, rate, times FROM charges WHERE patient = ? ORDER BY 1, 2, 3", (name,))
            histories[name] = [Charge(*row) for row in rows]
            budgets[name] = ledger.execute("SELECT epsilon, delta FROM budgets WHERE patient = ?", (name,)).fetchone()
        own = self._policy.budget and (self._policy.budget, self._policy.budget_delta)
        return {(tuple(histories[name]), own or budgets[name] or self._target) for name in self._patients}

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Exclusive, so that two federations cannot both spend the last of a budget."""
        path = self._policy.ledger
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)  # it names patients
        try:
            with closing(sqlite3.connect(path, timeout=120, isolation_level=None)) as ledger:
                ledger.execute("PRAGMA synchronous = EXTRA")
                ledger.execute("BEGIN IMMEDIATE")
                self._prepare(ledger)
                yield ledger
                ledger.execute("COMMIT")
        except sqlite3.Error as error:
            raise CrswinError(
                f"The privacy ledger {path} cannot be used: {error}. Nothing was released. Check the disk, or restore "
                "the file from a copy: a new one would forget what the patients have spent."
            ) from None

    def _prepare(self, ledger: sqlite3.Connection) -> None:
        (version,) = ledger.execute("PRAGMA user_version").fetchone()
        if version == 0 and not ledger.execute("SELECT * FROM sqlite_master").fetchone():
            for statement in _TABLES:
                ledger.execute(statement)
        elif version != _VERSION:
            raise CrswinError(
                f"{self._policy.ledger} is not a privacy ledger of format {_VERSION}. Check --ledger, or upgrade."
            )
