"""A rehearsal's processes, kept as a service manager would keep them."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from crswin_nnunet.errors import CrswinError

_RESTARTS = 3  # of a process that is killed


class Process:
    """Its output goes to ``log``. One that ``talks`` has pipes for its input and output instead."""

    def __init__(self, name: str, command: list[str], log: Path, variables: Mapping[str, str], talks: bool) -> None:
        self.name, self.command, self.log, self.variables, self.talks = name, command, log, variables, talks
        self.restarts = 0
        log.write_bytes(b"")
        self.child = self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.child.kill()
        self.child.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            stdin, stdout = (subprocess.PIPE, subprocess.PIPE) if self.talks else (subprocess.DEVNULL, log)
            # In a session of its own, Ctrl-C reaches us alone.
            return subprocess.Popen(
                self.command, stdin=stdin, stdout=stdout, stderr=log, env=self.variables, start_new_session=True
            )

    def finish(self) -> None:
        if self.child.wait():
            raise self._failure()

    def keep_alive(self) -> None:
        if (code := self.child.poll()) is not None:
            if code > 0 or self.restarts == _RESTARTS:
                raise self._failure()
            self.restarts, self.child = self.restarts + 1, self._start()

    def said(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace").strip()

    def _failure(self) -> CrswinError:
        said = self.said()[-1500:]
        return CrswinError(f"The process {self.name} ended with code {self.child.returncode}. {self.log} ends:\n{said}")
