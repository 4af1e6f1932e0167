"""A site's patients under differential privacy: how many they are said to be, who is held out, and who pays."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

import torch
from pydantic import BaseModel

from crswin_nnunet.brats.editions import patient_of
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.local_data import Split
from crswin_nnunet.federated.messages import Refusal, Task
from crswin_nnunet.federated.privacy.allowance import Allowance, Schedule
from crswin_nnunet.federated.privacy.ledger import Account
from crswin_nnunet.federated.privacy.mechanisms import noised
from crswin_nnunet.federated.privacy.settings import SitePolicy
from crswin_nnunet.files import checksum
from crswin_nnunet.preprocessing.raw_datasets import CaseFiles
from crswin_nnunet.preprocessing.splits import FOLDS

Patients = dict[str, list[str]]  # the cases of each
SCORE_NORM = 0.5**0.5  # of a patient's (Dice - 1/2, 1/2)
_LARGEST_DICE_ERROR = 0.1  # a standard deviation; a noisier score is not worth a fifth of the patients


def split_patients(cases: Iterable[str], fold: str) -> tuple[Patients, Patients]:
    """Those who train and those held out, each by a hash of their own name.

    In folds of even size one more patient moves others to another fold, and so has more than one patient's influence.
    """
    training: Patients = defaultdict(list)
    held_out: Patients = defaultdict(list)
    for case in sorted(cases):
        patient = patient_of(case)
        own_fold = int.from_bytes(hashlib.sha256(patient.encode(errors="replace")).digest()) % FOLDS
        (held_out if str(own_fold) == fold else training)[patient].append(case)
    return dict(training), dict(held_out)


def _ledger_names(patient: str, cases: Mapping[str, CaseFiles], site: str) -> set[str]:
    """The ledger knows a patient by name, and by the content of their scans in case those are renamed."""
    # A BraTS name means one patient everywhere. Any other, such as case_001, only at this site.
    return {
        f"{site}/{patient}" if patient in cases else patient,
        *(checksum(files.images[0]) for files in cases.values()),
    }


def _everyones_names(cases: Mapping[str, CaseFiles], site: str) -> dict[str, set[str]]:
    everyone, _ = split_patients(cases, "all")
    return {p: _ledger_names(p, {case: cases[case] for case in own}, site) for p, own in everyone.items()}


def list_ledger_names(cases: Mapping[str, CaseFiles], site: str) -> set[str]:
    """Return every name under which a ledger may know one of the patients. This reads a scan of each case."""
    return set().union(*_everyones_names(cases, site).values())


def check_no_privacy_promised(ledger_names: set[str], policy: SitePolicy) -> None:
    """Raise ``Refusal`` if the ledger has charged any of these patients. An exact answer would void their epsilon."""
    if Account(policy, "", "", ledger_names, (0, 0)).has_been_charged():
        hint = f"See {policy.ledger}. Add --epsilon or, for public data, name a new --ledger."
        local_error = CrswinError(f"Some of these patients have trained under differential privacy. {hint}")
        raise Refusal("its patients take part only with differential privacy (--epsilon)") from local_error


class Sizes(BaseModel):
    """From the noised number of patients. They stand for the true sizes wherever a result depends on those."""

    fold: str
    training: int
    held_out: int


class Cohort:
    """Making one spends nothing. The first use of ``sizes`` pays for them."""

    def __init__(self, task: Task, cases: Mapping[str, CaseFiles], site: str, policy: SitePolicy) -> None:
        self.schedule = Schedule(task.privacy, task.rounds)
        self._run, self._site, self._policy = task.run, site, policy
        self._names = _everyones_names(cases, site)
        self._everyone = self._account("count", self._names)
        stored = self._everyone.answer()
        self._paid = stored is not None
        self._sizes = Sizes.model_validate_json(stored) if stored else self._draw_sizes(task.fold)
        if self._sizes.fold != task.fold:
            raise Refusal(f"it has given this federation's epsilon to fold {self._sizes.fold}. Choose a new folder")
        self.training, self.held_out = split_patients(cases, task.fold if self._sizes.held_out else "all")

    @cached_property
    def sizes(self) -> Sizes:
        if not self._paid:
            self._everyone.charge(self.schedule.count)
            self._everyone.remember(self._sizes.model_dump_json())
        return self._sizes

    @cached_property
    def for_training(self) -> Allowance:
        return self._allowance("training", self.training)

    @cached_property
    def for_scores(self) -> Allowance:
        return self._allowance("scores", self.held_out)

    @property
    def split(self) -> Split:
        training, held_out = ([c for own in part.values() for c in own] for part in (self.training, self.held_out))
        return Split(training or held_out, held_out)  # nnU-Net's loader needs some cases, even if none is drawn

    def epsilon(self) -> float:
        """Of this federation, with the score that follows the round. Nobody pays for both training and scores."""
        coming = [self.schedule.each_round] if self.sizes.held_out else []
        return min(max(self.for_training.epsilon(), self.for_scores.epsilon(*coming)), self.schedule.epsilon)

    def lifetime_epsilon(self) -> float:
        return self._everyone.lifetime_epsilon(self.schedule.delta)

    def _draw_sizes(self, fold: str) -> Sizes:
        schedule = self.schedule
        self._everyone.afford([schedule.whole])  # so that a federation is refused before it has spent anything
        count = max(1, round(noised(torch.tensor([len(self._names)]), schedule.count.noise).item()))
        held_out = round(count / FOLDS)
        if fold == "all" or schedule.each_round.noise * SCORE_NORM > _LARGEST_DICE_ERROR * held_out:
            held_out = 0
        return Sizes(fold=fold, training=count - held_out, held_out=held_out)

    def _allowance(self, purpose: str, patients: Patients) -> Allowance:
        _ = self.sizes
        return Allowance(self._account(purpose, patients), self.schedule, self._everyone.released())

    def _account(self, purpose: str, patients: Iterable[str]) -> Account:
        names = {name for patient in patients for name in self._names[patient]}
        target = self.schedule.epsilon, self.schedule.delta
        return Account(self._policy, self._run, f"{self._site}/{purpose}", names, target)
