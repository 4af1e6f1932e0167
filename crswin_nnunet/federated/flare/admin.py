"""The administrator's side: ``start``, ``status`` and ``stop``, through a FLARE session."""

import contextlib
import io
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.flare.kits import ADMIN, Kit
from crswin_nnunet.federated.flare.policy import COMMANDS
from crswin_nnunet.federated.flare.status import Status
from crswin_nnunet.federated.records import Round

_PATIENCE_SECONDS = 60.0
RETRY_SECONDS = 0.5


class NoServer(CrswinError):
    """The server is down, or out of reach."""


class Administrator:
    """Logs in at the first command, and again after a restart of the server."""

    def __init__(self, kit_folder: Path) -> None:
        self.kit = Kit.open(kit_folder, "admin")
        self._session: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()

    def start(self, settings: dict[str, Any], run: str = "main") -> Status:
        """Begin the run of this name, or continue it. ``settings`` is a ``Federation`` as JSON."""
        return self._ask("start", {"run": run, "settings": settings})

    def status(self) -> Status:
        return self._ask("status")

    def stop(self) -> Status:
        """Give up the round in progress. ``start`` continues from the one before."""
        return self._ask("stop")

    def verdict(self) -> Status:
        """The status once the server has begun to work on the run, or has refused it."""
        status = self.status()
        while status.state == "running" and not status.stage:
            status = self._news(status)
        return status

    def follow(self, on_outage: Callable[[NoServer], None], on_round: Callable[[Round], None]) -> Iterator[Status]:
        """Each new status until the run has ended, however often the server is restarted meanwhile."""
        last = None
        while last is None or last.is_active:
            try:
                if (status := self._news(last)) != last:
                    if last and status.last_round and status.last_round != last.last_round:
                        on_round(status.last_round)
                    yield (last := status)
            except NoServer as outage:
                on_outage(outage)
                time.sleep(RETRY_SECONDS)

    @property
    def session(self) -> Any:
        from nvflare.apis.fl_exception import FLCommunicationError
        from nvflare.fuel.flare_api import api_spec
        from nvflare.fuel.flare_api.flare_api import new_secure_session

        from crswin_nnunet.federated.flare import wire

        if self._session is None:
            if obstacle := self.kit.obstacle():
                raise NoServer(f"{obstacle}. Check that `crswin federate server` runs there.")
            wire.keep_log(None)
            wire.confine_settings(self.kit)
            try:
                with contextlib.redirect_stdout(io.StringIO()):  # FLARE announces each login
                    self._session = new_secure_session(
                        ADMIN, str(self.kit.folder), timeout=_PATIENCE_SECONDS, command_timeout=_PATIENCE_SECONDS
                    )
            except (
                FLCommunicationError,
                api_spec.NoConnection,
                api_spec.InternalError,
                api_spec.AuthenticationError,
            ) as error:
                raise NoServer(f"The login at {self.kit.address} failed: {error}. Try again.") from None
        return self._session

    def _news(self, known: Status | None) -> Status:
        return self._ask("status", known.model_dump(mode="json") if known else None)

    def _ask(self, command: str, request: dict[str, Any] | None = None) -> Status:
        reply = self.session.api.do_command(COMMANDS[command], props=request).get("meta") or {}
        if "error" in reply:
            raise CrswinError(reply["error"])
        if "result" not in reply:
            self._hang_up()
            raise NoServer(f"{self.kit.address} did not answer. Look at the server's output, and try again.")
        return Status.model_validate(reply["result"])

    def _hang_up(self) -> None:
        if self._session is not None:
            session, self._session = self._session, None
            session.api.close()
