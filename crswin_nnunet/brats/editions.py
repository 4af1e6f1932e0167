"""The table of BraTS editions: what each calls its cases and files, and what its label values mean."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from crswin_nnunet.errors import CrswinError

SEQUENCES = ("t1", "t1ce", "t2", "flair")
# Lower-case file suffixes and channel names. The first of each is that of 2017-2022, the second that of 2023 on.
SEQUENCE_SPELLINGS = {
    "t1": ("t1", "t1n", "t1w"),
    "t1ce": ("t1ce", "t1c", "t1gd"),
    "t2": ("t2", "t2w"),
    "flair": ("flair", "t2f", "t2flair"),
}
SEQUENCE_OF_SPELLING = {spelling: name for name, spellings in SEQUENCE_SPELLINGS.items() for spelling in spellings}
LABEL_SPELLINGS = ("seg", "segm", "segmentation", "gtv")

# Tissues: non-enhancing core (NETC), oedema (ED), enhancing tumour (ET), cyst (CC), resection cavity (RC) and gross
# tumour volume (GTV). Each is also a region of its own.
_TISSUES_OF_REGION = {"WT": ("NETC", "ED", "ET", "CC"), "TC": ("NETC", "ET", "CC"), "SNFH": ("ED",)}
# What is left of a region once the regions inside it are painted over it.
_REMAINDER_OF_REGION = {"WT": "ED", "TC": "NETC"}


@dataclass(frozen=True)
class Convention:
    """One meaning of label values, with the regions that are trained on, in painting order."""

    name: str
    tissues: Mapping[str, int] = field(compare=False, repr=False)
    region_names: tuple[str, ...] = field(default=("WT", "TC", "ET"), repr=False)
    sequences: tuple[str, ...] = field(default=SEQUENCES, repr=False)

    @property
    def values(self) -> tuple[int, ...]:
        """The label values other than background."""
        return tuple(sorted(self.tissues.values()))

    @property
    def regions(self) -> dict[str, tuple[int, ...]]:
        return {region: self.values_of(region) for region in self.region_names}

    @property
    def painted_values(self) -> tuple[int, ...]:
        """The value that each of ``regions`` is painted with: nnU-Net's ``regions_class_order``."""
        return tuple(self.tissues[_REMAINDER_OF_REGION.get(region, region)] for region in self.region_names)

    def values_of(self, region: str) -> tuple[int, ...]:
        """The label values of any region or tissue (WT, TC, ET, NETC, SNFH, ED, CC, RC, GTV); empty if it has none."""
        tissues = _TISSUES_OF_REGION.get(region, (region,))
        return tuple(sorted(value for tissue, value in self.tissues.items() if tissue in tissues))

    def meaning_of(self, values: Iterable[int]) -> tuple[str, ...] | None:
        """The tissues that the non-zero ``values`` stand for, or None if one of them is not a label here."""
        tissue_of = {value: tissue for tissue, value in self.tissues.items()}
        present = sorted(set(values) - {0})
        return tuple(tissue_of[value] for value in present) if tissue_of.keys() >= set(present) else None


CONVENTIONS = {
    convention.name: convention
    for convention in (
        Convention("2021", {"NETC": 1, "ED": 2, "ET": 4}),
        Convention("2023", {"NETC": 1, "ED": 2, "ET": 3}),
        Convention("nnunet", {"ED": 1, "NETC": 2, "ET": 3}),
        Convention("2024-GLI", {"NETC": 1, "ED": 2, "ET": 3, "RC": 4}, ("WT", "TC", "ET", "RC")),
        Convention("2024-PED", {"ET": 1, "NETC": 2, "CC": 3, "ED": 4}, ("WT", "TC", "CC", "ET")),
        Convention("MEN-RT", {"GTV": 1}, ("GTV",), ("t1ce",)),
    )
}


@dataclass(frozen=True)
class Edition:
    """Releases that share case names and labels. Within one ``numbering``, equal patient ids are one person."""

    names: tuple[str, ...]
    case_pattern: str
    convention: Convention
    numbering: str

    def match(self, case_name: str) -> re.Match[str] | None:
        return re.fullmatch(self.case_pattern, case_name, re.IGNORECASE)


def _edition(names: str, case_pattern: str, convention: str, numbering: str) -> Edition:
    return Edition(tuple(names.split()), case_pattern, CONVENTIONS[convention], numbering)


# The groups of a pattern make up the patient id. 2018 split the site TCIA into TCIA01, TCIA02, ...
EDITIONS = (
    _edition("2017 2018 2019", r"BraTS1[789]_(?:(TCIA)\d*|([A-Z0-9]+))_([A-Z0-9]+)_\d+", "2021", "2017"),
    _edition("2020", r"BraTS20_(Training|Validation|Testing)_(\d+)", "2021", "2020"),
    _edition("FeTS2021", r"FeTS21_(Training|Validation|Testing)_(\d+)", "2021", "FeTS2021"),
    _edition("2021 2022 FeTS FeTS2022", r"(?:BraTS2021|FeTS2022)_(\d{5})", "2021", "GLI"),
    _edition("Decathlon MSD", r"BRATS_(\d{3})", "nnunet", "Decathlon"),
    _edition("2023-GLI", r"BraTS-GLI-(\d{5})-0\d\d", "2023", "GLI"),
    _edition("2024-GLI 2025-GLI 2026-GLI", r"BraTS-GLI-(\d{5})-1\d\d", "2024-GLI", "GLI"),
    _edition("2023-SSA 2024-SSA 2025-SSA", r"BraTS-SSA-(\d{5})-\d{3}", "2023", "SSA"),
    _edition("2023-MEN 2025-MEN", r"BraTS-MEN-(\d{5})-\d{3}", "2023", "MEN"),
    _edition("2023-MET 2024-MET", r"BraTS-MET-(\d{5})-\d{3}", "2023", "MET"),
    _edition("2025-MET 2026-MET", r"BraTS-MET-(\d{5})-\d{3}", "2024-GLI", "MET"),
    _edition("2023-PED", r"BraTS-PED-(\d{5})-\d{3}", "2023", "PED"),
    _edition("2024-PED 2025-PED 2026-PED", r"BraTS-PED-(\d{5})-\d{3}", "2024-PED", "PED"),
    _edition("2024-MEN-RT 2025-MEN-RT", r"BraTS-MEN-RT-(\d{4})-\d+", "MEN-RT", "MEN-RT"),
    _edition("GoAT 2024-GoAT 2025-GoAT 2026-GoAT", r"BraTS-GoAT-(\d{5})", "2023", "GoAT"),
)


def get_convention(name: str) -> Convention:
    """The convention of this name, or that of the edition of this name (``2020``, ``fets``, ``2025-MET``)."""
    of_edition = {alias: edition.convention for edition in EDITIONS for alias in edition.names}
    for known, convention in (CONVENTIONS | of_edition).items():
        if known.casefold() == name.casefold():
            return convention
    raise CrswinError(
        f"{name!r} names no label convention. Choose one of {', '.join(CONVENTIONS)}, "
        f"or an edition: {', '.join(alias for alias in of_edition if alias not in CONVENTIONS)}."
    )


def editions_for_name(case_name: str) -> tuple[Edition, ...]:
    return tuple(edition for edition in EDITIONS if edition.match(case_name))


def conventions_for_name(case_name: str) -> tuple[Convention, ...]:
    """The conventions that a case of this name may have, oldest first. Empty if the name says nothing."""
    return tuple(edition.convention for edition in editions_for_name(case_name))


def patient_of(case_name: str) -> str:
    """An id that all scans of one patient share, as far as names show it. An unknown name is its own patient."""
    for edition in EDITIONS:
        if match := edition.match(case_name):
            return "-".join([edition.numbering, *(part.upper() for part in match.groups() if part)])
    return case_name


def settle_convention(values: Collection[int], candidates: Iterable[Convention], subject: object) -> Convention:
    """The first of ``candidates`` (all, if empty) that has these label values, provided all that do read them alike.

    ``subject`` is the file or case that an error names.
    """
    candidates = tuple(candidates) or tuple(CONVENTIONS.values())
    fitting = [convention for convention in candidates if convention.meaning_of(values) is not None]
    found = _listed(sorted(set(values) - {0}))
    if not fitting:
        allowed = "; ".join(f"{convention.name} has {_listed(convention.values)}" for convention in candidates)
        raise CrswinError(
            f"{subject} has an unknown label among its values {found}: {allowed}. "
            "Mend the file, or name its convention with --labels."
        )
    if len({convention.meaning_of(values) for convention in fitting}) > 1:
        raise CrswinError(
            f"{subject} has the labels {found}, which mean different things in the conventions "
            f"{_listed(convention.name for convention in fitting)}. Say which it is with --labels."
        )
    return fitting[0]


def label_values(array: NDArray[np.integer]) -> tuple[int, ...]:
    """The non-zero values in a mask, ascending."""
    return tuple(np.unique(array[array != 0]).tolist())


def convert_labels(array: NDArray[np.integer], source: Convention, target: Convention) -> NDArray[np.uint8]:
    """A new mask with the same tissues under the values of ``target``. A tissue that it lacks is an error."""
    foreground = array != 0
    labelled = array[foreground]
    values = label_values(labelled)
    settle_convention(values, [source], "The mask")
    new_value = np.zeros(max(source.values) + 1, np.uint8)
    for tissue, value in source.tissues.items():
        if value in values:
            new_value[value] = _value_in(target, tissue)
    converted = np.zeros(array.shape, np.uint8)
    converted[foreground] = new_value[labelled]
    return converted


def _value_in(target: Convention, tissue: str) -> int:
    if tissue == "CC" and "CC" not in target.tissues:
        tissue = "NETC"  # As in 2023's paediatric labels. WT, TC and ET stay the same.
    if tissue not in target.tissues:
        raise CrswinError(
            f"The mask holds {tissue}, for which the {target.name} convention has no label. Choose one that has."
        )
    return target.tissues[tissue]


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
