"""The transport to sites in this process, which work one after another."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from crswin_nnunet.federated.messages import Failure


class _Overdue(BaseException):
    """Not an ``Exception``, which a site would take for an error of its own."""


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Interrupt the block after ``seconds``. Where there is no alarm to set, a late end is noticed afterwards."""

    def ring(*_: Any) -> None:
        raise _Overdue

    began = time.monotonic()
    with contextlib.ExitStack() as undo:
        if hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, ring))
            undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    if time.monotonic() - began > seconds:
        raise _Overdue


class EmbeddedTransport:
    """Each site is a function from bytes to bytes, such as ``Site.answer``."""

    def __init__(self, sites: Mapping[str, Callable[[bytes], bytes]]) -> None:
        self._answer = dict(sites)

    @property
    def sites(self) -> Sequence[str]:
        return list(self._answer)

    def exchange(
        self, sites: Sequence[str], request: Callable[[str], bytes], timeout: float
    ) -> Iterator[tuple[str, bytes | Failure]]:
        for site in sites:
            yield site, self._ask(site, request(site), timeout)

    def _ask(self, site: str, data: bytes, timeout: float) -> bytes | Failure:
        try:
            with _within(timeout):
                return self._answer[site](data)
        except _Overdue:
            return Failure(reason=f"it did not answer within {timeout:g} s")
