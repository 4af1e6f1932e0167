"""nnU-Net raw datasets as folders: where a new one goes, and links to an existing one."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from crswin_nnunet.brats.datasets import DATASET_JSON, read_dataset_json
from crswin_nnunet.brats.filenames import LABEL, name_file, nifti_files
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import atomic_folder, checksum, digest, read_json, require_new, require_outside, write_json
from crswin_nnunet.preprocessing.splits import SPLITS_JSON, split_by_patient

NIFTI_ENDINGS = (".nii", ".nii.gz")
_SPOTS, _SPOT_BYTES = 17, 4096


def free_dataset_folder(dataset_id: int, name: str = "BraTS") -> Path:
    """The folder under ``nnUNet_raw`` for a new dataset, whose ID none of nnU-Net's three folders may have yet."""
    from nnunetv2.utilities.dataset_name_id_conversion import find_candidate_datasets

    if not (raw := os.environ.get("nnUNet_raw")):  # noqa: SIM112
        raise CrswinError(
            "nnUNet_raw is not set. Set it to the folder for nnU-Net's raw datasets "
            "(export nnUNet_raw=/path/to/nnUNet_raw), or use crswin run, which needs no variables."
        )
    if not 0 <= dataset_id <= 999:
        raise CrswinError(f"nnU-Net's dataset IDs have three digits. Choose one from 0 to 999, not {dataset_id}.")
    if not re.fullmatch(r"[\w-]+", name):
        raise CrswinError(f"{name!r} cannot be a dataset's name. Use letters, digits, - and _ only.")
    if taken := ", ".join(find_candidate_datasets(dataset_id)):
        raise CrswinError(
            f"The dataset ID {dataset_id} is taken by {taken}. Choose another with --dataset, "
            "or remove that dataset from nnUNet_raw, nnUNet_preprocessed and nnUNet_results."
        )
    return Path(raw, f"Dataset{dataset_id:03d}_{name}")


@contextmanager
def new_dataset(source: Path, target: Path) -> Iterator[Path]:
    """Yield a folder to fill from ``source``. It becomes ``target`` only if the block succeeds."""
    require_outside(target, source)
    require_new(target)
    with atomic_folder(target) as folder:
        yield folder


def is_raw_dataset(folder: Path) -> bool:
    """Whether ``folder`` is in the raw format of nnU-Net v2. The Decathlon's is not: it needs an import."""
    path = folder / DATASET_JSON
    content = read_json(path) if path.is_file() else None
    return isinstance(content, dict) and "channel_names" in content


def data_signature(source: Path) -> str:
    """Changes with any file's name or size, and with as much of its content as ``_sample`` reads."""
    if is_raw_dataset(source):
        files = [*source.glob("[!.]*.json"), *source.glob("imagesTr/[!.]*"), *source.glob("labelsTr/[!.]*")]
    else:
        files = [path for paths in nifti_files(source) for path in paths]
    described = sorted((path.name, path.stat().st_size, _sample(path)) for path in files if path.is_file())
    return f"{len(described)} files ({digest(*described)[:12]})"


def _sample(path: Path) -> object:
    """Scans are too large to read at every start. A gzip file ends in its checksum, and others get spot checks."""
    if path.suffix == ".json" or path.parent.name == "labelsTr" or name_file(path).role == LABEL:
        return checksum(path)
    size, pieces = path.stat().st_size, []
    with path.open("rb") as file:
        for start in [max(0, size - 8)] if path.suffix.lower() == ".gz" else range(0, size, size // _SPOTS + 1):
            file.seek(start)
            pieces.append(file.read(_SPOT_BYTES))
    return hashlib.sha256(b"".join(pieces)).hexdigest()


def link_dataset(source: Path, target: Path) -> None:
    """Make ``target`` stand for the raw dataset ``source``, BraTS or not, with its images and labels unchanged.

    It keeps the source's ``splits_final.json``, or else gets folds by patient.
    """
    source = source.resolve()
    dataset_json = read_dataset_json(source / DATASET_JSON)
    cases = case_files(source, dataset_json)
    if "dataset" in dataset_json:  # These paths may be relative to the dataset's folder.
        dataset_json["dataset"] = {
            name: {"images": list(map(str, images)), "label": str(label)} for name, (images, label) in cases.items()
        }
    with new_dataset(source, target) as folder:
        write_json(folder / DATASET_JSON, dataset_json)
        write_json(folder / SPLITS_JSON, splits_of(source, cases))
        for entry in source.iterdir():
            if entry.is_dir():
                (folder / entry.name).symlink_to(entry, target_is_directory=True)


class CaseFiles(NamedTuple):
    images: list[Path]
    label: Path


def case_files(source: Path, dataset_json: dict[str, Any]) -> dict[str, CaseFiles]:
    """Where each training case of a raw dataset should be."""
    names, ending = sorted(_training_cases(source, dataset_json)), dataset_json["file_ending"]
    if listed := dataset_json.get("dataset"):
        paths = ([source / os.path.expandvars(p) for p in (*listed[n]["images"], listed[n]["label"])] for n in names)
        return {name: CaseFiles(files[:-1], files[-1]) for name, files in zip(names, paths, strict=True)}

    def images(name: str) -> list[Path]:
        paths = [source / "imagesTr" / f"{name}_{n:04d}{ending}" for n in range(len(dataset_json["channel_names"]))]
        return paths if ending in NIFTI_ENDINGS else [path for path in paths if path.exists()]  # RGB is one file

    return {name: CaseFiles(images(name), source / "labelsTr" / f"{name}{ending}") for name in names}


def splits_of(source: Path, names: Iterable[str]) -> list[dict[str, list[str]]]:
    """The dataset's own folds, or else folds by patient."""
    return read_json(source / SPLITS_JSON) if (source / SPLITS_JSON).exists() else split_by_patient(names)


def _training_cases(source: Path, dataset_json: dict[str, Any]) -> list[str]:
    if not (ending := dataset_json.get("file_ending")):
        raise CrswinError(f'{source / DATASET_JSON} lacks "file_ending", which nnU-Net needs. Add it.')
    channel_0 = f"_0000{ending}"
    in_folder = (path.name.removesuffix(channel_0) for path in source.glob(f"imagesTr/[!.]*{channel_0}"))
    if not (names := list(dataset_json.get("dataset", in_folder))):
        raise CrswinError(f"{source / 'imagesTr'} holds no CASE{channel_0}. Check the dataset and its file_ending.")
    return names
