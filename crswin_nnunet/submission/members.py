"""The members of a zip that anybody may have made. None is ever unpacked under its own name."""

import shutil
import stat
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from crswin_nnunet.brats.cases import Problem
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.submission.challenges import Challenge

ENDING = ".nii.gz"
MAX_MEMBERS = 20_000
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)


@dataclass
class Members:
    masks: dict[str, zipfile.ZipInfo] = field(default_factory=dict)  # by case id
    problems: list[Problem] = field(default_factory=list)


def open_archive(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except OSError as error:
        raise CrswinError(f"{path} cannot be read: {error.strerror}. Name a zip file.") from None
    except _UNREADABLE as error:
        raise CrswinError(f"{path} is not a whole zip file ({error}). Make it again with crswin submit pack.") from None


def shown_name(member: zipfile.ZipInfo) -> str:
    """Its name, without the control characters that a terminal would obey."""
    return member.orig_filename if member.orig_filename.isprintable() else ascii(member.orig_filename)


def sort_members(archive: zipfile.ZipFile, challenge: Challenge, case_ids: Collection[str]) -> Members:
    """The mask of each case, and whatever else would make the organisers refuse the archive."""
    if len(archive.infolist()) > MAX_MEMBERS:
        raise CrswinError(f"{archive.filename} has over {MAX_MEMBERS:,} members. It should hold one for each case.")
    members = Members()
    for member in archive.infolist():
        name = member.filename.rpartition("/")[2]
        fault = _danger_in(member)
        if not fault and (not name or name.startswith(".")):
            continue  # The organisers skip folders and hidden files too.
        case_id = challenge.id_of(name.removesuffix(ENDING))
        if fault := fault or _fault_of_name(name, case_id, case_ids):
            members.problems.append(Problem(shown_name(member), fault))
        elif case_id and (first := members.masks.setdefault(case_id, member)) is not member:
            members.problems.append(Problem(shown_name(member), f"{shown_name(first)} has the same id. Remove one."))
    return members


def _danger_in(member: zipfile.ZipInfo) -> str | None:
    name = member.orig_filename
    if name.startswith("/") or ".." in name.split("/") or "\\" in name or ":" in name or not name.isprintable():
        return "Its path may lead out of the folder that it is unpacked to. Store it under a plain name."
    if stat.S_ISLNK(member.external_attr >> 16):
        return "It is a link. Store the file itself."
    if member.flag_bits & 1:
        return "It is encrypted. Make the zip without a password."
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Others unpack without a bound.
        return "It is compressed by an unusual method. Make the zip with deflate, the usual one."
    return None


def _fault_of_name(name: str, case_id: str | None, case_ids: Collection[str]) -> str | None:
    if not name.endswith(ENDING):
        return f"The organisers refuse an archive with anything but {ENDING} files. Remove it."
    if case_id is None:
        return f"Its name does not end in a case's id. Name it as its input folder, with only {ENDING} added."
    return None if case_id in case_ids else f"No input has the id {case_id}. Remove it, or check --inputs."


def unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path, most_bytes: int) -> None:
    if member.file_size > most_bytes:  # zipfile stops at the declared size.
        raise CrswinError(f"It unpacks to {member.file_size:,} bytes, far more than a mask of this case. Replace it.")
    try:
        with archive.open(member) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)
    except _UNREADABLE as error:
        raise CrswinError(f"It is damaged ({error}). Make the zip again.") from None
