"""The table of challenges: what each asks of an uploaded mask, and how it calls a container."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from crswin_nnunet.brats.editions import EDITIONS, Convention, Edition
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.protocols import PROTOCOLS, Protocol

_SRI_SIZE = (240, 240, 155)


class Contract(Enum):
    """How the organisers run a container."""

    DATA_FOLDER = auto()  # one case in /data, and its mask under /data/results
    ONE_CASE = auto()  # one case in /input, and its mask in /output under its number
    MLCUBE = auto()  # the task "infer", with the folders as arguments
    ALL_CASES = auto()  # a folder for each case in /input, and the masks in /output


@dataclass(frozen=True)
class Challenge:
    name: str
    edition: Edition
    id_pattern: str  # what a file's name ends in, before .nii.gz
    contract: Contract
    size: tuple[int, ...] | None  # of every scan, in voxels along x, y and z
    exact_geometry: bool  # the scorer refuses a header that differs by rounding

    @property
    def convention(self) -> Convention:
        return self.edition.convention

    @property
    def protocol(self) -> Protocol | None:
        """How it is scored, where that is known."""
        of_2017_to_2022 = self.convention.name == "2021"
        return PROTOCOLS.get("2021" if of_2017_to_2022 else self.name)

    def id_of(self, stem: str) -> str | None:
        """All that the organisers read of a file's name."""
        match = re.search(rf"(?<!\d)(?:{self.id_pattern})\Z", stem, re.ASCII)
        return match[0] if match else None


def _challenge(name: str, id_pattern: str, contract: Contract, size: tuple[int, ...] | None = _SRI_SIZE) -> Challenge:
    edition = next(edition for edition in EDITIONS if name in edition.names)
    return Challenge(name, edition, id_pattern, contract, size, not name.startswith(("2023", "2024", "2025")))


def _all_challenges() -> list[Challenge]:
    five, timed = r"\d{5}", r"\d{4,5}-\d{1,3}"
    sizes = {"GLI": (182, 218, 182), "MEN-RT": None}
    return [
        _challenge("2020", r".+", Contract.DATA_FOLDER),
        *(_challenge(year, five, Contract.ONE_CASE) for year in ("2021", "2022")),
        _challenge("FeTS2022", five, Contract.MLCUBE),
        *(
            _challenge(f"2023-{track}", r"\d{5}-\d{3}", Contract.MLCUBE)
            for track in ("GLI", "MEN", "MET", "PED", "SSA")
        ),
        *(
            _challenge(
                f"2024-{track}", five if track == "GoAT" else timed, Contract.MLCUBE, sizes.get(track, _SRI_SIZE)
            )
            for track in ("GLI", "MET", "PED", "SSA", "MEN-RT", "GoAT")
        ),
        *(
            _challenge(f"2025-{track}", five if track == "GoAT" else timed, Contract.ALL_CASES, None)
            for track in ("GLI", "MEN", "MET", "PED", "SSA", "MEN-RT", "GoAT")
        ),
        *(_challenge(f"2026-{track}", r"\d{5}(-\d{3})?", Contract.ALL_CASES, None) for track in ("MET", "PED", "GoAT")),
    ]


CHALLENGES = {challenge.name: challenge for challenge in _all_challenges()}


def get_challenge(name: str) -> Challenge:
    known = {key.lower(): challenge for key, challenge in CHALLENGES.items()} | {"fets": CHALLENGES["FeTS2022"]}
    if name.lower() not in known:
        raise CrswinError(f"There is no challenge {name!r}. Choose one of: {', '.join(CHALLENGES)}.")
    return known[name.lower()]
