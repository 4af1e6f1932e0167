"""What the server tells its administrator."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from crswin_nnunet.federated.records import Round

State = Literal["idle", "running", "waiting", "stopping", "stopped", "failed", "finished"]
ACTIVE: tuple[State, ...] = ("running", "waiting", "stopping")


class Status(BaseModel):
    state: State = "idle"
    run: str | None = None
    folder: Path | None = None  # of the run, on the server
    stage: str = ""
    done: float | None = None  # the share of the stage
    last_round: Round | None = None
    notes: list[str] = []  # why the run waits or failed, or what is to be said of its result
    sites: dict[str, str] = {}  # ready, working, overdue or away

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE

    @property
    def activity(self) -> str:
        return " ".join(["The run is waiting.", *self.notes]) if self.state == "waiting" else self.stage
