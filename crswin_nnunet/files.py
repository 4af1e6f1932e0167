"""Atomic writes and locks: a file under its final name is always whole."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from crswin_nnunet.errors import CrswinError

PARTIAL_PREFIX = ".partial-"
_FULL_BYTES = 2**20


class DiskFull(OSError):
    """Not a ``CrswinError``, after which a command would go on with its next case."""


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """PyTorch, blosc2, safetensors and SimpleITK each have an error of their own for a full disk, and none names it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DiskFull) or _free_bytes(folder) < _FULL_BYTES:
            raise DiskFull(f"The disk of {folder} is full. Make room there, and repeat the command.") from error
        raise


def _free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(part for part in (path, *path.absolute().parents) if part.exists())).free


def _partial_sibling(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    # The name keeps its ending, because writers choose the format by it.
    return target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{target.name}")


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """Yield a hidden path to write to. It replaces ``target`` only if the block succeeds."""
    partial = _partial_sibling(target)
    try:
        with writing_in(target.parent):
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden path for a command's whole output, which becomes ``target`` if the block succeeds.

    A second writer is refused, and what a killed one has left is removed.
    """
    stage = target.with_name(PARTIAL_PREFIX + target.name)
    with locked(stage, shown=target):
        try:
            with writing_in(target.parent):
                shutil.rmtree(stage / "new", ignore_errors=True)
                (stage / "new").mkdir()
                yield (partial := stage / "new" / target.name)
            partial.replace(target)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill. It becomes ``target``, which must be absent or empty, if the block succeeds."""
    with staged(target) as partial:
        partial.mkdir()
        yield partial


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left in ``folder``. Call it only while no other process writes there."""
    for partial in folder.glob(f"{PARTIAL_PREFIX}*"):
        if not partial.is_dir():  # a folder is ``staged``, under a lock of its own
            partial.unlink()


@contextmanager
def locked(folder: Path, shown: Path | None = None) -> Iterator[None]:
    """Create ``folder`` and keep other crswin processes out of it. The lock dies with the process."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise CrswinError(
            f"{shown or folder} is in use by another run. Wait for it to end, or choose another folder."
        ) from None
    with held, writing_in(shown or folder):
        remove_partials(folder)
        yield


def require_new(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CrswinError(f"{folder} exists and is not an empty folder. Remove it, or choose another name.")


def require_outside(folder: Path, source: Path) -> None:
    if folder.resolve().is_relative_to(source.resolve()):
        raise CrswinError(f"{folder} lies inside the source {source}, which is never changed. Choose a place outside.")


def checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise CrswinError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def write_text(target: Path, text: str) -> None:
    with atomic_file(target) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(target: Path, content: Any) -> None:
    # Keys stay in order: nnU-Net paints regions in the order of the labels in dataset.json.
    write_text(target, json.dumps(content, indent=2) + "\n")


def read_json(source: Path) -> Any:
    try:
        return json.loads(source.read_bytes())
    except OSError as error:
        raise CrswinError(f"{source} cannot be read: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise CrswinError(f"{source} is not valid JSON: {error}. Mend it, or restore it from a copy.") from None
