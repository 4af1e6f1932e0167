"""Finds cases on disk by their file names. No volume is opened here."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from crswin_nnunet.brats.datasets import DATASET_JSON, convention_of_dataset, read_dataset_json, sequences_of_dataset
from crswin_nnunet.brats.editions import CONVENTIONS, SEQUENCES, Convention, conventions_for_name
from crswin_nnunet.brats.filenames import LABEL, NamedFile, folder_name, name_file, nifti_files, stem_of
from crswin_nnunet.errors import CrswinError

RUN_JSON = "run.json"
VALIDATION_DIRECTORY = "validation"
_CHANNEL_FILE = re.compile(r"(?P<case>.+)_(?P<channel>\d{4})")
_DATASET_FOLDER = re.compile(r"(images|labels)(Tr|Ts|Va).*")
_THREE_LABEL_CONVENTIONS = tuple(CONVENTIONS[name] for name in ("2021", "2023", "nnunet"))


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    images: Mapping[str, Path]
    label: Path | None = None
    stacked: tuple[str, ...] = ()
    """If the images are one 4-D file: its sequences, in order."""
    conventions: tuple[Convention, ...] = ()
    """What its ``dataset.json``, or else its names, allow the labels to be. Empty if they say nothing."""

    def paths_of(self, sequences: Sequence[str]) -> list[Path]:
        if missing := [sequence for sequence in sequences if sequence not in self.images]:
            beside = next(iter(self.images.values()), self.label)
            raise CrswinError(
                f"{self.name} has no {' and no '.join(missing)} scan{f' in {beside.parent}' if beside else ''}. "
                "Add what is missing, or move the case away."
            )
        return [self.images[sequence] for sequence in sequences]


@dataclass(frozen=True)
class Problem:
    case: str
    message: str


@dataclass(frozen=True)
class Found:
    """Cases in order of name. One with a problem is not among them."""

    cases: list[Case]
    problems: list[Problem] = field(default_factory=list)


def describe_problems(problems: Iterable[Problem]) -> str:
    """One line for each cause, under its case's name."""
    ordered = sorted(problems, key=lambda problem: problem.case)
    return "\n".join(f"  {problem.case}: {problem.message}" for problem in ordered)


def find_cases(folder: Path, channels: Sequence[str] = ()) -> Found:
    """The cases at any depth under ``folder``: BraTS files, an nnU-Net raw dataset or the Decathlon's.

    A case may lack its label or some sequences: ``Case.paths_of`` and ``read_scans`` refuse the latter. ``channels``
    are the sequences that ``CASE_0000``, ``CASE_0001``, ... stand for in a folder without a ``dataset.json``.
    """
    found = _list_files(folder, channels).cases()
    if not found.cases and not found.problems:
        raise CrswinError(
            f"{folder} holds no cases. Scans must be named like CASE_t1.nii.gz (t1, t1ce, t2, flair) or "
            "CASE-t1n.nii.gz (t1n, t1c, t2w, t2f), or lie in imagesTr or imagesTs beside a dataset.json."
        )
    return found


def case_of_files(images: Mapping[str, Path], name: str | None = None) -> Case:
    """The case whose scans are these files, by sequence. Unless it is given, its name comes from the first file's."""
    if name is None:
        first = next(iter(images.values())).absolute()
        channel_file = _CHANNEL_FILE.fullmatch(stem_of(first))
        name = channel_file["case"] if channel_file else name_file(first).case
    if not re.fullmatch(r"[^./\\][^/\\]*", name):
        raise CrswinError(f"{name!r} cannot be a case's name. Choose one that can be a file's, with --name.")
    return Case(name, dict(images), conventions=conventions_for_name(name))


def find_masks(folder: Path) -> Found:
    """The cases that have a ``label``: those of a download, with their scans, or else a folder's ``CASE.nii.gz``."""
    listing = _list_files(folder)
    if not listing.has_labelled_scans():
        listing.take_spare_files_as_masks()
    return _collect_masks(listing, folder)


def find_predictions(directory: Path) -> Found:
    """Return the cases under ``directory`` with a prediction as their ``label``.

    A run directory stands for its validation masks. The labels of an nnU-Net dataset below ``directory`` are never
    predictions, and neither are the labels that come with scans if there are other masks.
    """
    if is_run_directory(directory):
        if not (directory / VALIDATION_DIRECTORY).is_dir():
            raise CrswinError(f"The run {directory} has no validation masks. Finish it with a numbered fold.")
        directory = directory / VALIDATION_DIRECTORY
    listing = _list_files(directory)
    nested_datasets = {path for path in listing.declared if directory.resolve() in path.parent.resolve().parents}
    for key, files in list(listing.files.items()):
        files = [file for file in files if file.path.parent not in nested_datasets]
        if listing.spare and any(file.role != LABEL for file in files):
            files = [file for file in files if file.role != LABEL]
        listing.files[key] = files
        if not files:
            del listing.files[key]
    listing.take_spare_files_as_masks()
    return _collect_masks(listing, directory)


def is_run_directory(directory: Path) -> bool:
    return (directory / RUN_JSON).is_file() and any((directory / name).is_dir() for name in ("nnunet", "model"))


def _collect_masks(listing: "_Listing", folder: Path) -> Found:
    found = listing.cases()
    masks = [case for case in found.cases if case.label]
    problems = found.problems + missing_labels(found.cases)
    if not masks and not problems:
        raise CrswinError(f"{folder} holds no masks. They must be named CASE.nii.gz or CASE_seg.nii.gz.")
    return Found(masks, problems)


def missing_labels(cases: Sequence[Case]) -> list[Problem]:
    """The cases that lack a label although their neighbours have one. A set with none at all is validation data."""
    labelled_sets = {_set_folder(case) for case in cases if case.label}
    return [
        Problem(case.name, f"{_first_file(case).parent} has no label file for it. Add one, or move the case away.")
        for case in cases
        if not case.label and _set_folder(case) in labelled_sets
    ]


def _first_file(case: Case) -> Path:
    return next(path for path in (*case.images.values(), case.label) if path)


def _set_folder(case: Case) -> Path:
    folder = _first_file(case).parent
    return folder.parent if folder_name(folder).casefold() == case.name.casefold() else folder


@dataclass
class _Listing:
    """Files sorted to their cases, which are keyed by lower-case name since some file systems ignore case."""

    files: dict[str, list[NamedFile]] = field(default_factory=lambda: defaultdict(list))
    spare: list[NamedFile] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    declared: dict[Path, tuple[Convention, ...]] = field(default_factory=dict)
    """For each folder of an nnU-Net dataset, the convention in its ``dataset.json``."""

    def add(self, files: Iterable[NamedFile]) -> None:
        for file in files:
            self.files[file.case.casefold()].append(file)

    def add_brats_folder(self, files: Sequence[NamedFile]) -> None:
        own_name = folder_name(files[0].path.parent).casefold()
        scanned = {file.case.casefold(): file.case for file in files if file.role not in (None, LABEL)}
        if own_name in scanned:  # The folder of one case: scans under other names are strays, such as an atlas.
            scanned = {key: name for key, name in scanned.items() if key == own_name or conventions_for_name(name)}
        named = [file for file in files if file.role and _is_case(file.case, scanned, own_name)]
        odd_labels = [file for file in files if file.role == LABEL and not _is_case(file.case, scanned, own_name)]
        if len(scanned) == 1 and not any(file.role == LABEL for file in named):
            named += [replace(file, case=next(iter(scanned.values()))) for file in odd_labels]
        self.add(named)
        self.spare += [file for file in files if not file.role and (not scanned or file.case.casefold() in scanned)]

    def add_dataset_folder(self, paths: Sequence[Path], dataset_path: Path) -> None:
        dataset_json = read_dataset_json(dataset_path)
        convention = convention_of_dataset(dataset_json)
        folder = paths[0].parent
        self.declared[folder] = (convention,) if convention else ()
        if folder.name.startswith("labels"):
            self.add(NamedFile(path, stem_of(path), LABEL) for path in paths)
            return
        sequences = sequences_of_dataset(dataset_json)
        self.add_channel_files(paths, sequences, str(dataset_path))
        if "modality" in dataset_json:  # The Decathlon's word for channels.
            stacks = (path for path in paths if not _CHANNEL_FILE.fullmatch(stem_of(path)))
            self.add(NamedFile(path, stem_of(path), sequence) for path in stacks for sequence in sequences)

    def add_channel_files(self, paths: Sequence[Path], sequences: Sequence[str], named_by: str) -> None:
        for path in paths:
            match = _CHANNEL_FILE.fullmatch(stem_of(path))
            if match and int(match["channel"]) < len(sequences):
                self.add([NamedFile(path, match["case"], sequences[int(match["channel"])])])
            elif match:
                message = f"{path} is a channel that {named_by} does not name. Check that, or move the file away."
                self.problems.append(Problem(match["case"], message))

    def has_labelled_scans(self) -> bool:
        roles_of_cases = ({file.role for file in files} for files in self.files.values())
        return any(LABEL in roles and len(roles) > 1 for roles in roles_of_cases)

    def take_spare_files_as_masks(self) -> None:
        self.add(replace(file, role=LABEL) for file in self.spare)

    def cases(self) -> Found:
        problems = self.problems + [problem for files in self.files.values() for problem in _duplicates(files)]
        bad = {problem.case.casefold() for problem in problems}
        cases = [self._case(files) for key, files in self.files.items() if key not in bad]
        return Found(sorted(cases, key=lambda case: case.name), problems)

    def _case(self, files: Sequence[NamedFile]) -> Case:
        images = {file.role: file.path for file in files if file.role and file.role != LABEL}
        label = next((file.path for file in files if file.role == LABEL), None)
        is_stacked = len(set(images.values())) < len(images)
        # A converted dataset keeps the case names but not the label values, so its names prove nothing.
        conventions = self.declared.get((label or files[0].path).parent, _conventions_by_names(files))
        return Case(files[0].case, images, label, tuple(images) if is_stacked else (), conventions)


def _list_files(source: Path, channels: Sequence[str] = ()) -> _Listing:
    listing = _Listing()
    for paths in nifti_files(source):
        folder = paths[0].parent
        if _DATASET_FOLDER.fullmatch(folder.name) and (folder.parent / DATASET_JSON).is_file():
            listing.add_dataset_folder(paths, folder.parent / DATASET_JSON)
        elif channels and _holds_channel_files(paths):
            listing.add_channel_files(paths, channels, "the model")
        else:
            listing.add_brats_folder([name_file(path) for path in paths])
    return listing


def _holds_channel_files(paths: Sequence[Path]) -> bool:
    has_named_scans = any(name_file(path).role not in (None, LABEL) for path in paths)
    return not has_named_scans and any(stem_of(path).endswith("_0000") for path in paths)


def _is_case(name: str, scanned: Mapping[str, str], own_name: str) -> bool:
    return not scanned or name.casefold() in scanned or name.casefold() == own_name or bool(conventions_for_name(name))


def _conventions_by_names(files: Sequence[NamedFile]) -> tuple[Convention, ...]:
    suffixes = {file.suffix for file in files}
    if by_case_name := conventions_for_name(files[0].case):
        return by_case_name
    if "gtv" in suffixes:
        return (CONVENTIONS["MEN-RT"],)
    # No edition with a fourth label uses the suffixes of 2017-2022.
    return _THREE_LABEL_CONVENTIONS if suffixes >= set(SEQUENCES) else ()


def _duplicates(files: Sequence[NamedFile]) -> list[Problem]:
    first_of_role: dict[str | None, NamedFile] = {}
    for file in files:
        first = first_of_role.setdefault(file.role, file)
        if first is not file:
            role = "label file" if file.role == LABEL else f"{file.role} scan"
            message = f"Duplicate case id: both {first.path} and {file.path} are its {role}. Remove or rename one."
            return [Problem(files[0].case, message)]
    return []
