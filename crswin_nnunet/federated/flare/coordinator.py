"""Runs one federation at a time, and takes it up again when the server or the sites come back."""

import re
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn

from pydantic import BaseModel, ValidationError

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.flare.mailboxes import Mailboxes, Stopped
from crswin_nnunet.federated.flare.status import ACTIVE, State, Status
from crswin_nnunet.federated.loop import QuorumLost, federate
from crswin_nnunet.federated.records import ROUNDS, Round, read_rounds
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.files import read_json, write_json

ORDER = "server.json"
_RUN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_ATTEMPTS = 5  # at a round that brings a site down each time
_TICK_SECONDS = 0.1
_WATCH_SECONDS = 15


class _Order(BaseModel):
    """The latest run, as it is kept on disk."""

    version: Literal[1] = 1
    run: str
    settings: Federation
    state: State = "running"
    notes: list[str] = []


class Coordinator:
    """``start``, ``status`` and ``stop`` are called on FLARE's threads, while ``work`` has the main one."""

    def __init__(
        self, folder: Path, mailboxes: Mailboxes, say: Callable[[str], None], on_round: Callable[[Round], None]
    ) -> None:
        self.folder, self.mailboxes, self.say, self.on_round = folder, mailboxes, say, on_round
        self._lock = threading.RLock()
        self._order: _Order | None = None
        self._stage: tuple[str, float | None] = ("", None)
        self._last_round: Round | None = None
        if (file := folder / ORDER).exists():
            try:
                self._take_up(_Order.model_validate(read_json(file)))
            except ValidationError:
                raise CrswinError(f"{file} is of another release. Delete it, and start the run again.") from None

    def start(self, request: dict[str, Any]) -> dict[str, Any]:
        """Starting the active run once more changes nothing, so the command is safe to repeat."""
        if not _RUN_NAME.fullmatch(request["run"]):
            raise CrswinError(f"{request['run']!r} cannot name a run. Use letters, digits, '.', '_' and '-'.")
        order = _Order(run=request["run"], settings=Federation.of(request["settings"]))
        with self._lock:
            if not (active := self._active()):
                self.mailboxes.stop.clear()
                self._take_up(order)
            elif active.state == "stopping" or (active.run, active.settings) != (order.run, order.settings):
                raise CrswinError(f"The run {active.run} is {active.state}. Stop it, or wait for its end.")
            return self.status()

    def stop(self, _: None = None) -> dict[str, Any]:
        with self._lock:
            if self._active():
                self.mailboxes.stop.set()
                self._enter("stopping")
            return self.status()

    def status(self, known: dict[str, Any] | None = None) -> dict[str, Any]:
        """The status, after waiting a while for it to differ from a ``known`` one."""
        deadline = time.monotonic() + _WATCH_SECONDS
        while (status := self._status()) == known and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
        return status

    def _status(self) -> dict[str, Any]:
        status = Status(sites={site: self.mailboxes.condition(site) for site in self.mailboxes.sites})
        if order := self._order:
            status.state, status.run, status.notes = order.state, order.run, order.notes
            status.folder, status.last_round = self._place(order), self._last_round
            status.stage, status.done = self._stage if order.state == "running" else ("", None)
        return status.model_dump(mode="json")

    def work(self) -> NoReturn:
        while True:
            self.attend()
            time.sleep(_TICK_SECONDS)

    def attend(self) -> None:
        """See the active run, if there is one, to its end."""
        if order := self._active():
            self._enter(*self._conclusion(order))

    def _conclusion(self, order: _Order) -> tuple[State, list[str]]:
        try:
            return "finished", self._persist(order)
        except Stopped:
            return "stopped", []
        except (CrswinError, OSError) as error:
            return "failed", [str(error).replace("a new folder", "a new --name")]  # which is how start chooses one
        except Exception as error:  # ending the server would only have it restarted into the same error
            self.say(traceback.format_exc())
            return "failed", [f"{type(error).__name__}: {error}. The server's output has the details."]

    def _persist(self, order: _Order) -> list[str]:
        """Run the loop, which resumes by itself, as often as absent sites stop it."""
        boxes, fruitless = self.mailboxes, 0
        while True:
            self._carry_on("running")
            boxes.missed.clear()
            last_round, losses = self._last_round, boxes.losses
            try:
                return federate(order.settings, boxes, self._place(order), self._progress, self._observe).notes
            except QuorumLost as lost:
                fruitless = (fruitless if self._last_round is last_round else 0) + (boxes.losses > losses)
                if not (absent := sorted(boxes.missed)) or fruitless >= _ATTEMPTS:
                    raise
                causes = [f"Site {site}: {failure.reason}." for site, failure in lost.failures.items()]
            self._carry_on("waiting", [f"It goes on by itself when these are back: {', '.join(absent)}.", *causes])
            self._await_any(absent)

    def _await_any(self, sites: list[str]) -> None:
        while "ready" not in map(self.mailboxes.condition, sites):
            if self.mailboxes.stop.wait(_TICK_SECONDS):
                raise Stopped

    def _progress(self, stage: str, done: float | None) -> None:
        if stage != self._stage[0]:
            self.say(stage)
        self._stage = (stage, done)

    def _observe(self, record: Round, _: object) -> None:
        self._last_round = record
        self.on_round(record)

    def _active(self) -> _Order | None:
        order = self._order
        return order if order and order.state in ACTIVE else None

    def _place(self, order: _Order) -> Path:
        return self.folder / "runs" / order.run

    def _take_up(self, order: _Order) -> None:
        log = self._place(order) / ROUNDS
        self._last_round = next(iter(deque(read_rounds(log), maxlen=1)), None) if log.exists() else None
        self._stage = ("", None)
        self._keep(order)

    def _carry_on(self, state: State, notes: list[str] | None = None) -> None:
        with self._lock:
            if self._order and self._order.state == "stopping":
                raise Stopped
            self._enter(state, notes)

    def _enter(self, state: State, notes: list[str] | None = None) -> None:
        with self._lock:
            assert self._order
            self._keep(self._order.model_copy(update={"state": state, "notes": notes or []}))
            self.say(" ".join([f"Run {self._order.run}: {state}.", *self._order.notes]))

    def _keep(self, order: _Order) -> None:
        self._order = order
        try:
            write_json(self.folder / ORDER, order.model_dump(mode="json"))
        except OSError as error:  # on a full disk, status must still be able to say so
            self.say(f"{self.folder / ORDER} cannot be written: {error.strerror}.")
