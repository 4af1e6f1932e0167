"""A network that has loopback only, so that a federation on one machine can neither reach nor be reached."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from crswin_nnunet.errors import CrswinError

# Brings lo up (SIOCSIFFLAGS, IFF_UP) without needing the ip command, and keeps the namespace until its input closes.
_KEEPER = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
print(flush=True)
sys.stdin.read()
"""


class NoNamespace(CrswinError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"A private network cannot be made here ({cause}). It needs util-linux, and root or user namespaces. "
            "The embedded engine trains the same model without one."
        )


@dataclass(frozen=True)
class Namespace:
    entrance: tuple[str, ...]

    def command(self, arguments: Sequence[object]) -> list[str]:
        """The command, run inside. It is killed when the thread that starts it ends, however that happens."""
        return [*self.entrance, "setpriv", "--pdeathsig", "KILL", *map(str, arguments)]

    def crswin(self, *arguments: object) -> list[str]:
        return self.command([sys.executable, "-P", "-m", "crswin_nnunet.cli", "federate", *arguments])


@contextmanager
def loopback_only() -> Iterator[Namespace]:
    try:
        keeper, is_mapped = _start_keeper(as_user=False), False
    except NoNamespace:
        keeper, is_mapped = _start_keeper(as_user=True), True
    with keeper:
        user = ("--user", "--preserve-credentials") if is_mapped else ()
        yield Namespace(("nsenter", f"--target={keeper.pid}", *user, "--net"))


def _start_keeper(as_user: bool) -> subprocess.Popen[bytes]:
    command = ["unshare", "--net", *(["--map-root-user"] if as_user else []), sys.executable, "-I", "-c", _KEEPER]
    pipe = subprocess.PIPE
    try:
        keeper = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
    except OSError as error:
        raise NoNamespace(f"unshare: {error.strerror}") from None
    if not (keeper.stdout and keeper.stdout.readline()):
        raise NoNamespace(os.fsdecode(keeper.communicate()[1]).strip().rpartition("\n")[2])
    return keeper
