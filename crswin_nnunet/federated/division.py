"""Divides one collection of cases into sites, each with a dataset of its own."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from crswin_nnunet.brats.datasets import DATASET_JSON
from crswin_nnunet.brats.editions import patient_of
from crswin_nnunet.brats.sites import site_of_cases
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.local_data import LocalData
from crswin_nnunet.files import atomic_folder, read_json, write_json
from crswin_nnunet.preprocessing.splits import SPLITS_JSON

_NAMED = 50  # cases in one message


def by_listing(listed: Mapping[str, Sequence[str]], names: Collection[str], file: Path) -> dict[str, list[str]]:
    """The cases of each site that ``file`` lists. It must account for all cases, and they for all of its rows."""
    placed = site_of_cases(listed, names)
    rows = [case for cases in listed.values() for case in cases]
    on_disk, in_file = ({name.casefold() for name in each} for each in (names, rows))
    renamed = {patient_of(name) for name in placed if name.casefold() not in in_file}
    problems = {
        "In no site": [name for name in names if name not in placed],
        "Not among the labelled cases on disk": [
            case for case in rows if case.casefold() not in on_disk and patient_of(case) not in renamed
        ],
    }
    if lines := [f"\n  {cause}: {_some(cases)}" for cause, cases in problems.items() if cases]:
        raise CrswinError(f"{file} does not match the data. Add, correct or remove these rows:{''.join(lines)}")
    return {site: sorted(name for name in names if placed[name] == site) for site in listed}


def _some(cases: Sequence[str]) -> str:
    return ", ".join(cases[:_NAMED]) + (f" and {len(cases) - _NAMED} more" if len(cases) > _NAMED else "")


def evenly(names: Collection[str], count: int) -> dict[str, list[str]]:
    """Deal the patients out in an order that is the same everywhere, and unrelated to their folds."""
    patients = sorted(set(map(patient_of, names)), key=lambda name: hashlib.sha256(f"site {name!a}".encode()).digest())
    if not 1 <= count <= len(patients):
        raise CrswinError(f"There are {len(patients)} patients, so --split can be 1 to {len(patients)}, not {count}.")
    place = {patient: index % count for index, patient in enumerate(patients)}
    return {str(site + 1): sorted(name for name in names if place[patient_of(name)] == site) for site in range(count)}


def folder_names(sites: Iterable[str]) -> dict[str, str]:
    """A folder name for each site that is safe and distinct on any file system."""
    names: dict[str, str] = {}
    for site in sites:
        name = re.sub(r"[^\w-]+", "_", site)[:50]
        while name.casefold() in map(str.casefold, names.values()):
            name += "_"
        names[site] = name
    return names


def write_share(whole: LocalData, cases: Sequence[str], target: Path) -> None:
    """Make ``target`` a raw dataset that links to these cases only."""
    ending = whole.dataset_json["file_ending"]
    content = {key: value for key, value in whole.dataset_json.items() if key != "dataset"}
    with atomic_folder(target) as folder:
        write_json(folder / DATASET_JSON, content | {"numTraining": len(cases)})
        if whole.raw == whole.source and (whole.raw / SPLITS_JSON).exists():  # the user's own, which may group scans
            write_json(folder / SPLITS_JSON, [_share_of(fold, cases) for fold in read_json(whole.raw / SPLITS_JSON)])
        for part in ("imagesTr", "labelsTr"):
            (folder / part).mkdir()
        for name in cases:
            images, label = whole.cases[name]
            (folder / "labelsTr" / f"{name}{ending}").symlink_to(label.resolve())
            for channel, image in enumerate(images):
                (folder / "imagesTr" / f"{name}_{channel:04d}{ending}").symlink_to(image.resolve())


def _share_of(fold: Mapping[str, Sequence[str]], cases: Sequence[str]) -> dict[str, list[str]]:
    """A site that would be left with nothing to train on does not validate."""
    training, validation = ([name for name in cases if name in fold[part]] for part in ("train", "val"))
    return {"train": training, "val": validation} if training else {"train": validation, "val": []}
