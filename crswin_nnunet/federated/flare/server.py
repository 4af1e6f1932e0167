"""``crswin federate server``."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from crswin_nnunet.federated.flare.coordinator import Coordinator
from crswin_nnunet.federated.flare.foreground import claimed
from crswin_nnunet.federated.flare.hub import open_hub
from crswin_nnunet.federated.flare.kits import Kit
from crswin_nnunet.federated.flare.mailboxes import Mailboxes
from crswin_nnunet.federated.records import Round


def run_server(
    kit: Kit, folder: Path, silence: float, say: Callable[[str], None], on_round: Callable[[Round], None]
) -> NoReturn:
    """Serve until the process is ended, and continue the run that ``folder`` holds.

    A site that is not heard for ``silence`` seconds counts as away.
    """
    folder = folder.resolve()
    with claimed(folder, "flare", "server"):
        (folder / "flare").mkdir(exist_ok=True)
        mailboxes = Mailboxes(list(kit.sites.values()), silence)
        runs = Coordinator(folder, mailboxes, say, on_round)
        open_hub(kit, folder / "flare", mailboxes, {"start": runs.start, "status": runs.status, "stop": runs.stop})
        say(f"Serving {kit.address} for {len(kit.sites)} site(s). The kits expire on {kit.expires:%Y-%m-%d}.")
        runs.work()
