"""Checks a zip of masks against the organisers' cases."""

import math
import os
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from crswin_nnunet.brats.cases import Case, Problem
from crswin_nnunet.brats.editions import CONVENTIONS
from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.brats.nifti import read_header
from crswin_nnunet.brats.threads import for_each_case
from crswin_nnunet.brats.volumes import read_labels, read_scan
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.voxels import LabelledVoxels
from crswin_nnunet.progress import Count
from crswin_nnunet.submission.challenges import Challenge, get_challenge
from crswin_nnunet.submission.contents import Contents, doubts_about_labels, remarks_on
from crswin_nnunet.submission.inputs import doubts_about_inputs, read_inputs, scan_of
from crswin_nnunet.submission.members import ENDING, open_archive, sort_members, unpack

LABELS = "labels"  # stands in for a case, in a problem of the whole archive
_BYTES_A_VOXEL, _SPARE_BYTES = 8, 1 << 20


@dataclass(frozen=True)
class Checked:
    """An archive with ``problems`` would be refused or lose points. ``warnings`` deserve a look."""

    challenge: Challenge
    cases: int
    problems: list[Problem]
    warnings: list[str]
    notes: Sequence[str] = ()


def stated_labels_comment(challenge: Challenge) -> bytes:
    """Marks an archive whose masks were converted from labels that a user or a record stated."""
    return f"crswin 1: labels converted to {challenge.convention.name}".encode()


def check(
    archive: Path, inputs: Path, challenge: str, *, trust_labels: bool = False, progress: Count | None = None
) -> Checked:
    """Hold any zip against the cases under ``inputs``: its names, its completeness, and each mask's grid and labels.

    With ``trust_labels``, legal labels that look swapped are a warning and not a problem.
    """
    chosen = get_challenge(challenge)
    return check_against(archive, read_inputs(inputs, chosen), chosen, trust_labels, progress)


def check_against(
    path: Path, cases: Mapping[str, Case], challenge: Challenge, trust_labels: bool, progress: Count | None
) -> Checked:
    with open_archive(path) as archive:
        warnings = doubts_about_inputs(list(cases.values()), challenge)
        members = sort_members(archive, challenge, cases)
        member_of = {cases[case_id].name: member for case_id, member in members.masks.items()}
        masks, problems = for_each_case(
            {case.name: case for case in cases.values()},
            lambda case: _inspect(archive, member_of.get(case.name), case, challenge),
            progress,
        )
        trusted = trust_labels or archive.comment == stated_labels_comment(challenge)
    doubts = list(doubts_about_labels(masks, challenge))
    if trusted:
        warnings += doubts
    else:
        problems += [Problem(LABELS, f"{doubt} Say what they mean to crswin submit pack --labels.") for doubt in doubts]
    return Checked(challenge, len(cases), members.problems + problems, [*warnings, *remarks_on(masks, challenge)])


def _inspect(archive: zipfile.ZipFile, member: zipfile.ZipInfo | None, case: Case, challenge: Challenge) -> Contents:
    if member is None:
        raise CrswinError(f"The archive has no {case.name}{ENDING}. Predict this case and pack again.")
    scan = read_scan(scan_of(case))
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, f"{case.name}{ENDING}")
        unpack(archive, member, copy, math.prod(scan.grid.size) * _BYTES_A_VOXEL + _SPARE_BYTES)
        try:
            mask = _read_mask(copy, scan.grid, challenge)
        except CrswinError as error:
            raise CrswinError(str(error).replace(f"{scratch}{os.sep}", "")) from None
    return Contents.of(mask, scan.array, challenge.convention)


def _read_mask(path: Path, grid: Grid, challenge: Challenge) -> LabelledVoxels:
    header = read_header(path)  # The grid comes first, so that no voxel of an oversized mask is unpacked.
    if not header.compressed:
        raise CrswinError(f"{path} is not compressed, although its name says so. Compress it with gzip.")
    if difference := header.grid.difference(grid):
        raise CrswinError(f"{path} is not on the grid of its scan: {difference}. Save it with the scan's header.")
    if challenge.exact_geometry and header.grid != grid:
        raise CrswinError(
            f"The header of {path} differs from its scan's by rounding, which the scorer of {challenge.name} may "
            "refuse. crswin submit pack copies the scan's header."
        )
    mask = LabelledVoxels.of(read_labels(path).array)
    if challenge.convention.meaning_of(mask.values) is None:
        fitting = [name for name, other in CONVENTIONS.items() if other.meaning_of(mask.values) is not None]
        raise CrswinError(
            f"{path} has the labels {mask.values}, but {challenge.name} has {list(challenge.convention.values)}. "
            f"Convert them with crswin submit pack --labels (these fit: {', '.join(fitting) or 'none'})."
        )
    return mask
