"""How much work a round gets, so that the federation ends at its limit with the learning rate decayed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

from crswin_nnunet.federated.records import Action, Round
from crswin_nnunet.federated.settings import Federation, Limits

_TIMED_ROUNDS = 50  # a limit in minutes is cut into about this many, unless an epoch takes less
_FEWEST_TIMED_ROUNDS = 10
_TRAINING_PER_OVERHEAD = 4


class Member(BaseModel):
    """What the server knows of a site, for one fold."""

    cases: int  # to train on
    validates: bool
    limits: Limits


class Spent(BaseModel):
    rounds: int = 0
    patches: int = 0
    seconds: float = 0
    # Of the last round
    reward_patches: int = 0
    seconds_per_patch: float | None = None
    overhead_seconds: float = 0

    def add(self, record: Round, training_seconds: float) -> None:
        self.rounds, self.patches = self.rounds + 1, self.patches + record.patches
        self.seconds += record.seconds
        self.reward_patches = sum(site.reward_patches for site in record.sites.values())
        self.seconds_per_patch = training_seconds / max(1, record.patches - self.reward_patches)
        self.overhead_seconds = record.seconds - training_seconds


class Assignment(NamedTuple):
    steps: int
    batch_size: int
    seconds: float | None


@dataclass(frozen=True)
class Pacer:
    """A round is one of nnU-Net's epochs, shared among the sites. So N rounds cost as much as N epochs in one place."""

    settings: Federation
    members: Mapping[str, Member]
    iterations: int
    batch_size: int

    @property
    def _seconds(self) -> float:
        return 60 * self.settings.minutes if self.settings.minutes else math.inf

    def progress(self, spent: Spent, patches: int = 0) -> float:
        """From 0 to 1: now, or after another round of so many ``patches``."""
        rounds, seconds = spent.rounds, spent.seconds
        if patches:
            rounds, seconds = rounds + 1, seconds + spent.overhead_seconds + self._duration(spent, patches)
            patches += spent.reward_patches
        in_patches = (spent.patches + patches) / (self.settings.patches or math.inf)
        return min(1.0, max(rounds / self.settings.rounds, seconds / self._seconds, in_patches))

    def is_over(self, spent: Spent) -> bool:
        """Whether not even one step a site is left."""
        smallest = self.batch_size * min(self.settings.sample or math.inf, len(self.members))
        return spent.rounds >= self.settings.rounds or (spent.rounds > 0 and self._affordable(spent) < smallest)

    def assign(self, spent: Spent, actions: Mapping[str, Action]) -> dict[str, Assignment]:
        """As in Algorithm 1, epochs set the number of patches, and a smaller batch makes more steps of them."""
        shares = {site: self._share(site) for site in actions}
        usual = {site: self.batch_size * max(1, round(self.iterations * share)) for site, share in shares.items()}
        shortened = min(1.0, self._round_seconds(spent) / (self._duration(spent, sum(usual.values()), 0) or 1e-9))
        wanted = {site: shortened * usual[site] * action.epochs for site, action in actions.items()}
        trimmed = min(1.0, self._affordable(spent) / sum(wanted.values()))
        assignments = {}
        for site, action in actions.items():
            low, high = self.members[site].limits.batch_sizes(self.batch_size)
            size = min(max(round(self.batch_size * action.batch_size), low), high)
            steps = round(wanted[site] / size) if trimmed == 1 else int(trimmed * wanted[site] / size)
            assignments[site] = Assignment(max(1, steps), size, self._deadline(spent, shares[site]))
        return assignments

    def _share(self, site: str) -> float:
        if self.settings.local_steps == "uniform":
            return 1 / len(self.members)
        return self.members[site].cases / sum(member.cases for member in self.members.values())

    def _duration(self, spent: Spent, patches: float, unknown: float | None = None) -> float:
        if spent.seconds_per_patch is not None:
            return patches * spent.seconds_per_patch
        return 0.0 if unknown is not None or not self.settings.minutes else self._round_seconds(spent)

    def _round_seconds(self, spent: Spent) -> float:
        """The time to train in one round."""
        worthwhile = min(_TRAINING_PER_OVERHEAD * spent.overhead_seconds, self._seconds / _FEWEST_TIMED_ROUNDS)
        return max(self._seconds / min(_TIMED_ROUNDS, self.settings.rounds), worthwhile)

    def _deadline(self, spent: Spent, share: float) -> float | None:
        """Until a round has been timed, only the sites can tell how many steps fit."""
        if not self.settings.minutes:
            return None
        return share * self._round_seconds(spent) if spent.seconds_per_patch is None else self._seconds - spent.seconds

    def _affordable(self, spent: Spent) -> float:
        """The training patches that are left."""
        in_time = (self._seconds - spent.seconds - spent.overhead_seconds) / (spent.seconds_per_patch or 1e-9)
        return min(in_time, (self.settings.patches or math.inf) - spent.patches - spent.reward_patches)
