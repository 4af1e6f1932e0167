"""Makes the process fit to be a service: it ends at once when told to, and leaves no worker behind."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import locked

_LIBC = ctypes.CDLL(None)
_SET_PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG


def become_service() -> None:
    """No orderly shutdown is needed: every file is written atomically, and a restart must survive a kill anyway."""
    signal.signal(signal.SIGTERM, lambda *_: leave(0))
    signal.signal(signal.SIGINT, lambda *_: leave(128 + signal.SIGINT))
    # A forked loader would otherwise outlive a killed site for some seconds, holding its lock and its connection.
    os.register_at_fork(after_in_child=lambda: _LIBC.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL))


def leave(code: int) -> NoReturn:
    """End the process, which FLARE's threads would keep alive."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def return_memory() -> None:
    """Frames pass through many threads, and glibc keeps each thread's freed memory until it is told otherwise."""
    _LIBC.malloc_trim(0)


@contextmanager
def claimed(folder: Path, mark: str, role: str) -> Iterator[None]:
    """Lock a folder that is new, or that this role has left its ``mark`` in. Only its owner may enter a new one."""
    if any(folder.glob("[!.]*")) and not (folder / mark).exists():
        raise CrswinError(f"{folder} is not empty and is not a {role}'s folder. Choose a new folder.")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with locked(folder):
        yield
