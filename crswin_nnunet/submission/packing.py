"""Packs a folder of masks into the flat zip that a challenge takes."""

import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from crswin_nnunet.brats.cases import Case, Problem, describe_problems, find_predictions
from crswin_nnunet.brats.datasets import DATASET_JSON
from crswin_nnunet.brats.editions import (
    CONVENTIONS,
    conventions_for_name,
    convert_labels,
    label_values,
    settle_convention,
)
from crswin_nnunet.brats.nifti import read_header
from crswin_nnunet.brats.threads import for_each_case
from crswin_nnunet.brats.volumes import read_labels, write_mask
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.conventions import Declarations, Reading
from crswin_nnunet.evaluation.jobs import MaskFile, on_grid_of
from crswin_nnunet.evaluation.pairing import by_key, partners, some_of
from crswin_nnunet.files import staged
from crswin_nnunet.progress import Count
from crswin_nnunet.submission.challenges import Challenge, get_challenge
from crswin_nnunet.submission.checking import Checked, check_against, stated_labels_comment
from crswin_nnunet.submission.inputs import read_inputs, scan_of
from crswin_nnunet.submission.members import ENDING

_OPTION = "--labels"


def pack(
    predictions: Path,
    inputs: Path,
    challenge: str,
    output: Path,
    *,
    labels: str | None = None,
    overwrite: bool = False,
    progress: Count | None = None,
) -> Checked:
    """Write ``output`` with a mask for each case under ``inputs``, in the challenge's labels and its scan's header.

    The zip is written only if it passes ``check``. Otherwise the error lists every problem.
    """
    chosen, declared = get_challenge(challenge), Declarations(labels, _OPTION)
    if output.suffix.lower() != ".zip" or output.is_dir():
        raise CrswinError(f"{output} must be a file that ends in .zip. Choose another name with -o.")
    cases = read_inputs(inputs, chosen)
    masks, left_out = _masks_of(list(cases.values()), predictions)
    stated = {name: declared.stated(mask) for name, mask in masks.items()}
    inferred = _infer_labels([masks[name] for name, reading in stated.items() if not reading], chosen, predictions)
    files = {name: MaskFile(_path_of(masks[name]), reading or inferred) for name, reading in stated.items()}
    with staged(output) as partial:
        if output.exists() and not overwrite:
            raise CrswinError(f"{output} exists already. Choose another name, or replace it with --overwrite.")
        comment = stated_labels_comment(chosen) if all(_is_sure(stated[name], masks[name]) for name in masks) else b""
        _write_archive(partial, list(cases.values()), files, chosen, comment, _half_of(progress, 0))
        checked = check_against(partial, cases, chosen, False, _half_of(progress, 1))
        _refuse(checked.problems)
    readings = dict.fromkeys(f"{file.reading.convention.name} (from {file.reading.source})" for file in files.values())
    notes = [f"The labels were read as {some_of(list(readings), 3)} and written as {chosen.convention.name}."]
    warnings = [f"Masks without an input were left out: {some_of(left_out)}."] if left_out else []
    return replace(checked, warnings=warnings + checked.warnings, notes=notes)


def _is_sure(stated: Reading | None, mask: Case) -> bool:
    """A ``dataset.json`` in a folder above may describe other masks, so then the labels must also look right."""
    source = Path(stated.source) if stated else None
    return source is not None and (source.name != DATASET_JSON or source.parent == _path_of(mask).parent)


def _half_of(progress: Count | None, half: int) -> Count | None:
    return (lambda done, total: progress(half * total + done, 2 * total)) if progress else None


def _refuse(problems: Sequence[Problem]) -> None:
    if problems:
        raise CrswinError(f"Nothing was packed, because of {len(problems)} problem(s):\n{describe_problems(problems)}")


def _path_of(mask: Case) -> Path:
    assert mask.label is not None
    return mask.label


def _masks_of(cases: Sequence[Case], folder: Path) -> tuple[dict[str, Case], list[str]]:
    """The mask of each case by the case's name, and the names of the masks that belong to none."""
    found = by_key(find_predictions(folder))
    partner = partners(found, {case.name.casefold() for case in cases})
    masks, problems = {}, []
    for case in cases:
        mask = found.get(partner.get(case.name.casefold(), ""))
        if mask and mask.case:
            masks[case.name] = mask.case
        else:
            missing = f"{folder} has no {case.name}{ENDING}. Predict this case."
            problems.append(Problem(case.name, (mask and mask.problem) or missing))
    _refuse(problems)
    return masks, [found[key].name for key in sorted(found.keys() - set(partner.values()))]


def _infer_labels(masks: Sequence[Case], challenge: Challenge, folder: Path) -> Reading:
    """The one reading that fits the values of all these masks, of which nothing is stated."""
    values, problems = for_each_case(
        {mask.name: _path_of(mask) for mask in masks}, lambda path: label_values(read_labels(path).array)
    )
    _refuse(problems)
    likely = [challenge.convention, *(named for mask in masks for named in conventions_for_name(mask.name))]
    if challenge.convention.name == "2023" and len(set(likely)) == 1:  # where a 4 can only be the old enhancing label
        likely.append(CONVENTIONS["2021"])
    convention = settle_convention(set().union(*values.values()), dict.fromkeys(likely), folder)
    return Reading(convention, "their values", _OPTION)


def _write_archive(
    path: Path,
    cases: Sequence[Case],
    files: Mapping[str, MaskFile],
    challenge: Challenge,
    comment: bytes,
    progress: Count | None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        converted, problems = for_each_case(
            {case.name: case for case in cases},
            lambda case: _convert(files[case.name], case, challenge, Path(scratch)),
            progress,
        )
        _refuse(problems)
        with zipfile.ZipFile(path, "w") as archive:
            archive.comment = comment
            for file in converted.values():
                member = zipfile.ZipInfo(file.name)  # It has no date, so the same masks give the same zip.
                member.external_attr = 0o100644 << 16
                archive.writestr(member, file.read_bytes())


def _convert(file: MaskFile, case: Case, challenge: Challenge, folder: Path) -> Path:
    scan, target = scan_of(case), folder / f"{case.name}{ENDING}"
    array = on_grid_of(read_labels(file.path), read_header(scan).grid, scan)
    file.reading.check(label_values(array), file.path)
    try:
        converted = convert_labels(array, file.reading.convention, challenge.convention)
    except CrswinError as error:
        raise CrswinError(f"{file.path} does not fit {challenge.name}. {error}") from None
    write_mask(converted, scan, target)
    return target
