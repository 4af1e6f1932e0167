"""Deciding what a mask's label values mean, and which protocol a set of cases gets. Nothing is guessed."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from crswin_nnunet.brats.cases import Case
from crswin_nnunet.brats.datasets import DATASET_JSON, convention_of_dataset, read_dataset_json
from crswin_nnunet.brats.editions import (
    CONVENTIONS,
    Convention,
    conventions_for_name,
    editions_for_name,
    get_convention,
)
from crswin_nnunet.brats.filenames import stem_of
from crswin_nnunet.brats.records import RECORD_NAME, read_label_record
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.pairing import some_of
from crswin_nnunet.evaluation.protocols import PROTOCOLS, Protocol

BY_NAME = "by-name"  # as a value of --labels: each case has the convention of the edition that its name shows
_LEVELS_ABOVE = 2  # from fold_N/validation to the trainer's folder
_ADULT_GLIOMA = {"2021", "2023-GLI"}


@dataclass(frozen=True)
class Reading:
    """The convention in which a mask is read, on whose word, and what else its values could mean."""

    convention: Convention
    source: str
    option: str
    rivals: tuple[Convention, ...] = ()

    def check(self, values: Collection[int], path: Path) -> None:
        meaning, found = self.convention.meaning_of(values), ", ".join(map(str, values))
        remedy = f"name its convention with {self.option}"
        if meaning is None:
            fitting = [name for name, convention in CONVENTIONS.items() if convention.meaning_of(values) is not None]
            raise CrswinError(
                f"{path} has the labels {found}, but the {self.convention.name} convention (from {self.source}) has "
                f"only {', '.join(map(str, self.convention.values))}. "
                f"Mend the file, or {remedy} (these fit: {', '.join(fitting) or 'none'})."
            )
        if rival := next((other for other in self.rivals if other.meaning_of(values) not in (None, meaning)), None):
            raise CrswinError(
                f"{path} has the labels {found}, which mean different things in the conventions "
                f"{self.convention.name} and {rival.name}, and either is likely here. Please {remedy}."
            )


class Declarations:
    """What is stated about the masks of one side: by the user, by ``crswin predict``, or by a ``dataset.json``."""

    def __init__(self, labels: str | Convention | None, option: str) -> None:
        self.option = option
        self._by_name = labels == BY_NAME
        self._given = None if self._by_name else get_convention(labels) if isinstance(labels, str) else labels
        self._records: dict[Path, Mapping[str, Convention]] = {}
        self._datasets: dict[Path, Convention] = {}

    def stated(self, case: Case) -> Reading | None:
        return self._by_option(case) or self._by_files(case)

    def evident(self, case: Case) -> Convention | None:
        """The stated convention, or that of 2017-2022 for a case whose files are named as they were then."""
        if stated := self.stated(case):
            return stated.convention
        return CONVENTIONS["2021"] if CONVENTIONS["2021"] in case.conventions else None

    def recorded(self, case: Case | None) -> tuple[Convention, ...]:
        """The convention that files state, unless an option overrides them."""
        stated = self._by_files(case) if case and not self._by_option(case) else None
        return (stated.convention,) if stated else ()

    def reading(
        self, case: Case, named: Sequence[Convention], implied: Protocol | None, rivals: Sequence[Convention]
    ) -> Reading:
        """The stated convention; else that of the ``implied`` protocol; else the first that the case name allows."""
        if stated := self.stated(case):
            return stated
        if implied is None:
            return Reading(named[0], "the case names", self.option, tuple(rivals))
        doubts = () if implied.convention in named else named
        return Reading(implied.convention, f"protocol {implied.name}", self.option, (*rivals, *doubts))

    def _by_option(self, case: Case) -> Reading | None:
        convention = sole(conventions_for_name(case.name)) if self._by_name else self._given
        if convention is None:
            return None
        source = "the option"
        with suppress(CrswinError):  # The option is also the remedy for a file that cannot be understood.
            if (stated := self._by_files(case)) and stated.convention != convention:
                source += f", although {stated.source} states {stated.convention.name}"
        return Reading(convention, source, self.option)

    def _by_files(self, case: Case) -> Reading | None:
        assert case.label is not None
        folder = case.label.parent
        if folder not in self._records:
            self._records[folder] = read_label_record(folder)
        if recorded := self._records[folder].get(case.name):
            return Reading(recorded, str(folder / RECORD_NAME), self.option)
        # nnU-Net adds no suffix to a mask's name, so one with a suffix is a download that merely lies in its tree.
        dataset = dataset_near(folder, _LEVELS_ABOVE if stem_of(case.label) == case.name else 0)
        return Reading(self._of_dataset(dataset), str(dataset), self.option) if dataset else None

    def _of_dataset(self, path: Path) -> Convention:
        if path not in self._datasets:
            convention = convention_of_dataset(read_dataset_json(path))
            if convention is None:
                raise CrswinError(
                    f"The labels in {path} are those of no BraTS convention. "
                    f"Name the convention of the masks with {self.option}."
                )
            self._datasets[path] = convention
        return self._datasets[path]


def sole(conventions: Sequence[Convention]) -> Convention | None:
    return conventions[0] if len(set(conventions)) == 1 else None


def dataset_near(folder: Path, levels: int = _LEVELS_ABOVE) -> Path | None:
    for start in (folder, folder.resolve()):
        for above in (start, *start.parents[:levels]):
            if (above / DATASET_JSON).is_file():
                return above / DATASET_JSON
    return None


def default_protocol(convention: Convention) -> Protocol:
    """The oldest protocol that scores all regions of ``convention``."""
    return next(
        protocol for protocol in PROTOCOLS.values() if set(convention.region_names) <= set(protocol.region_names)
    )


def _protocols_of_name(name: str, convention: Convention | None) -> list[Protocol]:
    editions = editions_for_name(name)
    editions = tuple(edition for edition in editions if edition.convention == convention) or editions
    if any(edition.convention.name in ("2021", "nnunet") for edition in editions):
        return [PROTOCOLS["2021"]]
    # The 2026 package can score adult gliomas, but no challenge of that year does.
    names = [name for edition in editions for name in edition.names if name in PROTOCOLS and name != "2026-GLI"]
    return [PROTOCOLS[name] for name in names]


def _without_doubt(candidates: Sequence[Protocol]) -> Protocol:
    """The first of the protocols, if the others only add NSD to it."""
    if any(_plain(candidate) != _plain(candidates[0]) for candidate in candidates):
        listed = ", ".join(candidate.name for candidate in candidates)
        raise CrswinError(f"The case names fit protocols that score differently: {listed}. Choose with --protocol.")
    return candidates[0]


def _plain(protocol: Protocol) -> Protocol:
    return replace(protocol, name="", ranked=(), tolerances={})


def choose_protocol(
    names: Iterable[str], convention: Convention | None = None, oldest: bool = False
) -> tuple[Protocol, str]:
    """The protocol of the edition that the case names show, and why. ``convention`` is the references', if stated.

    Names that fit years which score differently are refused, unless the ``oldest`` of those will do.
    """
    of_name = {name: _protocols_of_name(name, convention)[: 1 if oldest else None] for name in names}
    kinds = {tuple(protocol.name for protocol in protocols): protocols for protocols in of_name.values()}
    if len(kinds) == 1 and () not in kinds:
        return _without_doubt(*kinds.values()), "the case names show its edition"
    if () not in kinds and set().union(*kinds) <= _ADULT_GLIOMA:
        return PROTOCOLS["2021"], "the case names are of several adult glioma editions"
    if convention:
        return default_protocol(convention), f"the names show no single edition, and the labels are {convention.name}"
    examples = {tuple(protocol.name for protocol in protocols): name for name, protocols in of_name.items()}
    raise CrswinError(
        f"The case names ({some_of(list(examples.values()))}) show no single BraTS edition. "
        f"Choose with --protocol: {', '.join(PROTOCOLS)}."
    )
