"""A rehearsal's administrator, who must be a process inside the private network.

It reads the settings from its input, starts the run once all sites are ready, and prints JSON lines.
"""

import json
import sys
import time
from pathlib import Path

from crswin_nnunet.federated.flare.admin import RETRY_SECONDS, Administrator, NoServer
from crswin_nnunet.federated.flare.foreground import become_service, leave
from crswin_nnunet.federated.flare.status import Status
from crswin_nnunet.federated.records import Round


def conduct(kit: Path) -> None:
    settings = json.load(sys.stdin)
    with Administrator(kit) as administrator:
        while not _has_started(administrator, settings):
            time.sleep(RETRY_SECONDS)
        for status in administrator.follow(on_outage=lambda _: None, on_round=_tell):
            _tell(status)


def _tell(news: Status | Round) -> None:
    sys.stdout.write(news.model_dump_json() + "\n")
    sys.stdout.flush()


def _has_started(administrator: Administrator, settings: dict[str, object]) -> bool:
    try:
        status = administrator.status()
        return status.is_active or (set(status.sites.values()) == {"ready"} and bool(administrator.start(settings)))
    except NoServer:
        return False


if __name__ == "__main__":
    become_service()
    conduct(Path(sys.argv[1]))
    leave(0)
