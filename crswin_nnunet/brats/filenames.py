"""Lists the NIfTI files under a folder, and reads from each name its case and its role."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from crswin_nnunet.brats.editions import LABEL_SPELLINGS, SEQUENCE_OF_SPELLING
from crswin_nnunet.errors import CrswinError

LABEL = "<label>"

_NIFTI = re.compile(r"(?P<stem>[^.].*)\.nii(\.gz)?", re.IGNORECASE)
_ROLE_OF_SUFFIX = SEQUENCE_OF_SPELLING | dict.fromkeys(LABEL_SPELLINGS, LABEL)
# "brain" is in the names of FeTS. The shortest case name wins, so that x_t2_flair is the FLAIR of x.
_SUFFIXED = re.compile(
    rf"(?:(?P<case>.+?)[-_])??(?:brain_)?(?:t2[-_](?=flair))?(?P<suffix>{'|'.join(_ROLE_OF_SUFFIX)})",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True, slots=True)
class NamedFile:
    """``role`` is a sequence name, ``LABEL``, or None if the name shows neither; ``case`` is then the whole stem."""

    path: Path
    case: str
    role: str | None
    suffix: str = ""


def name_file(path: Path) -> NamedFile:
    match = _SUFFIXED.fullmatch(stem_of(path))
    if not match:
        return NamedFile(path, stem_of(path), None)
    suffix = match["suffix"].lower()
    return NamedFile(path, match["case"] or folder_name(path.parent), _ROLE_OF_SUFFIX[suffix], suffix)


def stem_of(path: Path) -> str:
    return _composed(_NIFTI.sub(r"\g<stem>", path.name))


def folder_name(folder: Path) -> str:
    return _composed(folder.name)


def nifti_files(source: Path) -> Iterator[list[Path]]:
    """The visible NIfTI files of each folder under ``source``, as absolute paths. ``source`` may be one file."""
    source = Path(os.path.abspath(source))  # noqa: PTH100 (resolve() would lose the names of links)
    if not source.exists():
        raise CrswinError(f"{source} does not exist. Check the path.")
    if source.is_dir():
        yield from _walk(source, set())
    elif _NIFTI.fullmatch(source.name):
        yield [source]
    else:
        raise CrswinError(f"{source} is neither a folder nor a NIfTI file. If it is an archive, unpack it first.")


def _walk(folder: Path, seen: set[str]) -> Iterator[list[Path]]:
    real = os.path.realpath(folder)
    if real in seen:  # Links are followed, and may form a loop.
        return
    seen.add(real)
    with os.scandir(folder) as scan:
        entries = sorted((entry.name, entry.is_dir()) for entry in scan if not entry.name.startswith("."))
    if files := [folder / name for name, is_folder in entries if not is_folder and _NIFTI.fullmatch(name)]:
        yield files
    for name, is_folder in entries:
        if is_folder and name != "lost+found":
            yield from _walk(folder / name, seen)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents as separate characters.
