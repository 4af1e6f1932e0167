"""Turns a BraTS download into a region-based nnU-Net raw dataset."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from crswin_nnunet.brats.cases import Case, Problem, describe_problems, find_cases, missing_labels
from crswin_nnunet.brats.datasets import DATASET_JSON, describe_dataset
from crswin_nnunet.brats.editions import (
    CONVENTIONS,
    SEQUENCE_OF_SPELLING,
    SEQUENCES,
    Convention,
    editions_for_name,
    get_convention,
    patient_of,
)
from crswin_nnunet.brats.filenames import name_file
from crswin_nnunet.brats.threads import for_each_case
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import write_json
from crswin_nnunet.preprocessing.case_import import CaseImporter, ImportedCase, stored_convention
from crswin_nnunet.preprocessing.raw_datasets import new_dataset
from crswin_nnunet.preprocessing.splits import FOLDS, SPLITS_JSON, split_by_patient
from crswin_nnunet.progress import Count

# The adult glioma releases share patients, and each of these numbers them anew.
_OVERLAPPING_NUMBERINGS = {"Decathlon", "2017", "2020", "FeTS2021", "GLI", "GoAT"}


@dataclass(frozen=True)
class ImportSummary:
    folder: Path
    convention: Convention
    sequences: tuple[str, ...]
    cases: int
    patients: int
    unlabelled: int
    """The number of cases in ``imagesTs``."""
    read_as: dict[str, int]
    """How many label files were read in each convention."""
    notes: tuple[str, ...]
    """What the user should know, in sentences."""


def import_dataset(
    source: Path,
    target_folder: Path,
    labels: str | None = None,
    *,
    sequences: Sequence[str] | None = None,
    copy: bool = False,
    progress: Count | None = None,
) -> ImportSummary:
    """Check every case under ``source`` and write the dataset ``target_folder``, whole or not at all.

    ``labels`` names the convention of all label files, in place of what their names show. ``sequences`` default to
    those of the track. Scans that need no change are linked, unless ``copy`` is set. One error lists all bad cases.
    """
    stated = get_convention(labels) if labels else None
    found = find_cases(source)
    channels = _parse_sequences(sequences) if sequences else _sequences_of_track(found.cases, stated)
    if not found.problems and not any(case.label for case in found.cases):
        raise CrswinError(
            f"{source} has no label files (CASE_seg.nii.gz or CASE-seg.nii.gz), so there is nothing to train on. "
            "Import the training set; crswin predict reads unlabelled cases as they are."
        )
    with new_dataset(source, target_folder) as folder:
        importer = CaseImporter(folder, channels, stated, copy)
        results, problems = for_each_case({case.name: case for case in found.cases}, importer, progress)
        imported = list(results.values())
        _refuse(source, found.problems + missing_labels(found.cases) + problems + _overruled_editions(imported))
        convention = _common_convention(imported, source)
        names = [case.name for case in found.cases if case.label]
        splits = split_by_patient(names)
        write_json(folder / DATASET_JSON, describe_dataset(convention, channels, len(names)))
        write_json(folder / SPLITS_JSON, splits)
    return ImportSummary(
        folder=target_folder,
        convention=convention,
        sequences=channels,
        cases=len(names),
        patients=len(set(map(patient_of, names))),
        unlabelled=len(found.cases) - len(names),
        read_as=dict(Counter(item.convention.name for item in imported if item.convention)),
        notes=(*_label_notes(imported), *_fold_notes(names, len(splits))),
    )


def _parse_sequences(given: Sequence[str]) -> tuple[str, ...]:
    if unknown := [name for name in given if name.lower() not in SEQUENCE_OF_SPELLING]:
        raise CrswinError(f"{unknown[0]!r} is not a sequence. Choose from {', '.join(SEQUENCES)}.")
    wanted = {SEQUENCE_OF_SPELLING[name.lower()] for name in given}
    return tuple(sequence for sequence in SEQUENCES if sequence in wanted)


def _sequences_of_track(cases: Sequence[Case], stated: Convention | None) -> tuple[str, ...]:
    if stated:
        return stated.sequences
    needed = {case.conventions[0].sequences if case.conventions else SEQUENCES for case in cases}
    # With tracks mixed, the fewest let the import get as far as saying so.
    return min(needed, key=len, default=SEQUENCES)


def _refuse(source: Path, problems: Sequence[Problem]) -> None:
    if problems:
        count = len({problem.case for problem in problems})
        raise CrswinError(f"Nothing was imported: {source} has {count} bad case(s).\n{describe_problems(problems)}")


def _is_overruled(item: ImportedCase) -> bool:
    """Whether the stated convention gives the label file another meaning than its name does."""
    by_name = {convention.meaning_of(item.values) for convention in item.case.conventions} - {None}
    return item.convention is not None and bool(by_name) and item.convention.meaning_of(item.values) not in by_name


def _overruled_editions(imported: Sequence[ImportedCase]) -> list[Problem]:
    """A convention that was stated for one part of a mixed folder must not reinterpret the other part."""
    if not any(item.convention in (item.case.conventions or CONVENTIONS.values()) for item in imported):
        return []
    return [
        Problem(
            item.case.name,
            f"By its name {item.case.label} has {item.case.conventions[0].name} labels, unlike other cases here, "
            "and --labels would change their meaning. Import the editions separately.",
        )
        for item in imported
        if _is_overruled(item)
    ]


def _common_convention(imported: Sequence[ImportedCase], source: Path) -> Convention:
    """The stored convention that holds those of all cases, as 2024-GLI holds 2023."""
    example_of = {stored_convention(item.convention): item.case.name for item in imported if item.convention}
    if not example_of:
        raise CrswinError(f"Every label file in {source} is all background. Check that these are the tumour masks.")
    for widest in example_of:
        if all(other.tissues.items() <= widest.tissues.items() for other in example_of):
            return widest
    tracks = "; ".join(f"{case} has {', '.join(convention.regions)}" for convention, case in example_of.items())
    raise CrswinError(f"{source} mixes tracks that one dataset cannot hold: {tracks}. Import them separately.")


def _label_notes(imported: Sequence[ImportedCase]) -> Iterator[str]:
    if overruled := [item.case.name for item in imported if _is_overruled(item)]:
        yield f"--labels overruled the names of {len(overruled)} case(s), such as {overruled[0]}."
    for case in (item.case for item in imported):
        if case.label and (file := name_file(case.label)).role and file.case.casefold() != case.name.casefold():
            yield f"{case.label.name} was taken as the label file of {case.name}."


def _fold_notes(names: Sequence[str], folds: int) -> Iterator[str]:
    if folds == 1:
        yield "There is one patient, so no fold has other cases to validate on."
    elif folds < FOLDS:
        yield f"There are {folds} patients, so there are only the folds 0 to {folds - 1}."
    numberings = {edition.numbering for name in names for edition in editions_for_name(name)}
    if len(numberings & _OVERLAPPING_NUMBERINGS) > 1:
        yield (
            "These editions number their patients differently, so one who is in several of them may be in several "
            f"folds. If so, remove the repeats or edit {SPLITS_JSON}."
        )
