"""The server's transport: a mailbox for each site, which the round loop fills and the site's calls empty."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from crswin_nnunet.federated.flare.foreground import return_memory
from crswin_nnunet.federated.messages import Failure

_TICK_SECONDS = 0.25


class Stopped(Exception):
    """The administrator has stopped the run."""


class Replaced(Exception):
    """A later process has joined with the same kit."""


@dataclass
class _Letter:
    request: bytes | None  # dropped once the site shows that it has it
    deadline: float
    ticket: str = field(default_factory=lambda: uuid.uuid4().hex)
    fetched: bool = False
    answer: bytes | Failure | None = None


@dataclass
class _Mailbox:
    letter: _Letter | None = None
    process: str | None = None
    earlier_processes: set[str] = field(default_factory=set)
    heard: float = field(default_factory=time.monotonic)  # so sites have time to find a restarted server
    overdue: bool = False  # it has cost a timeout, and has not asked for work since
    working: bool = False


class Mailboxes:
    """A ``Transport``. A site that is silent or overdue fails at once, until it asks for work again."""

    def __init__(self, sites: Sequence[str], silence: float) -> None:
        self.sites, self.silence = tuple(sites), silence
        self.stop = threading.Event()
        self.missed: set[str] = set()  # the sites that gave no answer when last asked
        self.losses = 0  # requests that a site took and never answered
        self._boxes = {site: _Mailbox() for site in sites}
        self._changed = threading.Condition()

    # The round loop's side

    def exchange(
        self, sites: Sequence[str], request: Callable[[str], bytes], timeout: float
    ) -> Iterator[tuple[str, bytes | Failure]]:
        waiting = []
        try:
            for site in sites:
                self._check_stop()
                if self.is_present(site):
                    self._post(site, _Letter(request(site), time.monotonic() + timeout))
                waiting.append(site)
            while waiting:
                yield self._next_answer(waiting)
        finally:
            for site in sites:
                self._post(site, None)
            return_memory()

    def is_present(self, site: str) -> bool:
        return not self._is_silent(self._boxes[site]) and not self._boxes[site].overdue

    def condition(self, site: str) -> str:
        box = self._boxes[site]
        if box.process is None or self._is_silent(box):
            return "away"
        return "overdue" if box.overdue else "working" if box.working else "ready"

    def _is_silent(self, box: _Mailbox) -> bool:
        return time.monotonic() - box.heard > self.silence

    def _check_stop(self) -> None:
        if self.stop.is_set():
            raise Stopped

    def _post(self, site: str, letter: _Letter | None) -> None:
        with self._changed:
            self._boxes[site].letter = letter
            self._changed.notify_all()

    def _next_answer(self, waiting: list[str]) -> tuple[str, bytes | Failure]:
        with self._changed:
            while True:
                self._check_stop()
                for site in waiting:
                    if (answer := self._outcome(self._boxes[site])) is not None:
                        waiting.remove(site)
                        self._close(site, answered=not isinstance(answer, Failure))
                        return site, answer
                self._changed.wait(_TICK_SECONDS)

    def _close(self, site: str, answered: bool) -> None:
        letter, self._boxes[site].letter = self._boxes[site].letter, None
        if answered:
            self.missed.discard(site)
        else:
            self.missed.add(site)
            self.losses += bool(letter and letter.fetched)

    def _outcome(self, box: _Mailbox) -> bytes | Failure | None:
        if box.letter is None:
            return Failure(reason="it is still on an earlier request" if not self._is_silent(box) else "it is away")
        if box.letter.answer is not None:
            return box.letter.answer
        if self._is_silent(box):
            return Failure(reason=f"it was silent for {self.silence:g} s")
        if time.monotonic() > box.letter.deadline:
            box.overdue = True
            return Failure(reason="it did not answer in time")
        return None

    # The sites' side, on FLARE's threads

    def hear(self, site: str) -> None:
        """Any frame is a sign of life, so a slow transfer is not taken for silence."""
        self._boxes[site].heard = time.monotonic()

    def poll(self, site: str, process: str, holding: str | None, wait: float) -> tuple[str, bytes] | None:
        """A ticket and its request, if one comes within ``wait`` seconds for a site that holds none."""
        box = self._boxes[site]
        with self._changed:
            self._recognise(box, process)
            box.working = holding is not None
            if holding is not None:
                if box.letter and box.letter.ticket == holding:
                    box.letter.request = None
                return None
            box.overdue = False
            self._changed.wait_for(lambda: box.process != process or (box.letter and box.letter.request), wait)
            if box.process != process or not (box.letter and box.letter.request):
                return None
            box.letter.fetched = True  # and handed out again, should this delivery be lost
            return box.letter.ticket, box.letter.request

    def answer(self, site: str, ticket: str, reply: bytes) -> None:
        """Replies that are late, repeated or from before the server's restart are dropped."""
        with self._changed:
            letter = self._boxes[site].letter
            if letter and letter.ticket == ticket and letter.answer is None:
                letter.request, letter.answer = None, reply
                self._changed.notify_all()

    def _recognise(self, box: _Mailbox, process: str) -> None:
        if process in box.earlier_processes:
            raise Replaced
        if box.process not in (None, process):
            box.earlier_processes.add(str(box.process))
            if box.letter and box.letter.fetched and box.letter.answer is None:
                # Not handed out again, since this very request may have brought the site down.
                box.letter.request, box.letter.answer = None, Failure(reason="it was restarted")
            self._changed.notify_all()
        box.process = process
