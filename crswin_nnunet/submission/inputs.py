"""The organisers' cases, against which a submission is held."""

from pathlib import Path

from crswin_nnunet.brats.cases import Case, describe_problems, find_cases
from crswin_nnunet.brats.editions import editions_for_name
from crswin_nnunet.brats.nifti import read_header
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.pairing import some_of
from crswin_nnunet.submission.challenges import Challenge


def scan_of(case: Case) -> Path:
    """The scan whose header a mask must have. Every edition has the contrast-enhanced T1."""
    return case.images.get("t1ce") or next(iter(case.images.values()))


def read_inputs(folder: Path, challenge: Challenge) -> dict[str, Case]:
    """The cases with scans under ``folder``, by the id under which ``challenge`` knows them."""
    found = find_cases(folder)
    if found.problems:
        raise CrswinError(f"{folder} is not the organisers' download as it came:\n{describe_problems(found.problems)}")
    cases: dict[str, Case] = {}
    for case in (case for case in found.cases if case.images):
        case_id = challenge.id_of(case.name)
        if case_id is None:
            raise CrswinError(
                f"The case {case.name} in {folder} is not named as those of {challenge.name} are. "
                "Check --challenge, and give --inputs the organisers' download under its own names."
            )
        if (other := cases.setdefault(case_id, case)) is not case:
            raise CrswinError(f"{other.name} and {case.name} in {folder} share the id {case_id}. Move one away.")
    if not cases:
        raise CrswinError(f"{folder} holds masks but no scans. Give --inputs the organisers' download.")
    return cases


def doubts_about_inputs(cases: list[Case], challenge: Challenge) -> list[str]:
    """Signs that these are not the cases that the organisers will score."""
    doubts = []
    if foreign := [case.name for case in cases if _of_another_series(case, challenge)]:
        doubts.append(f"By their names, these inputs are not of {challenge.name}: {some_of(foreign)}.")
    if challenge.size and (
        resized := [case.name for case in cases if read_header(scan_of(case)).grid.size != challenge.size]
    ):
        size = " x ".join(map(str, challenge.size))
        doubts.append(f"The organisers expect {size} voxels, which these inputs do not have: {some_of(resized)}.")
    return doubts


def _of_another_series(case: Case, challenge: Challenge) -> bool:
    numberings = {edition.numbering for edition in editions_for_name(case.name)}
    return bool(numberings) and challenge.edition.numbering not in numberings
