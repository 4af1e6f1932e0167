"""A whole deployment on this machine, in a network that has loopback only."""

import json
import os
import queue
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from crswin_nnunet.environment import available_cores
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.flare.coordinator import ORDER
from crswin_nnunet.federated.flare.kits import MANIFEST, require_flare
from crswin_nnunet.federated.flare.member import FAILED
from crswin_nnunet.federated.flare.namespace import Namespace, loopback_only
from crswin_nnunet.federated.flare.processes import Process
from crswin_nnunet.federated.flare.provision import identity_of
from crswin_nnunet.federated.flare.status import Status
from crswin_nnunet.federated.loop import Outcome
from crswin_nnunet.federated.records import ROUNDS, Round, read_rounds
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.federated.site import SiteSpec
from crswin_nnunet.files import read_json
from crswin_nnunet.plans.presets import PRESETS
from crswin_nnunet.progress import Progress
from crswin_nnunet.trainers.pretrained import locate

_HOST = "localhost"
_TICK_SECONDS = 0.5


def rehearse(
    settings: Federation,
    specs: Sequence[SiteSpec],
    folder: Path,
    progress: Progress,
    on_round: Callable[[Round], None] = lambda record: None,
) -> Outcome:
    """Provision, serve from ``folder``, join each site and run the federation. No process outlives the call."""
    require_flare()
    folder = folder.resolve()
    kits, logs = folder.with_name("kits"), folder.with_name("logs")
    with loopback_only() as network, ExitStack() as running:
        _fetch_pretrained(settings)
        progress("Starting the server and the sites", None)
        logs.mkdir(exist_ok=True)
        variables = _variables(len(specs))

        def launch(name: str, command: list[str], talks: bool = False) -> Process:
            return running.enter_context(Process(name, command, logs / f"{name}.log", variables, talks))

        if (manifest := kits / "server" / MANIFEST).exists() and read_json(manifest).get("host") == _HOST:
            shutil.rmtree(kits)  # new ones cannot have expired, or be for other sites
        sites = [f"--site={spec.name}" for spec in specs]
        launch("provision", network.crswin("provision", "-o", kits, "--host", _HOST, *sites)).finish()
        (folder / ORDER).unlink(missing_ok=True)  # or the server would continue with the settings of last time
        parties = [launch("server", network.crswin("server", kits / "server", "-o", folder))]
        parties += [launch(f"site-{identity_of(spec.name)}", _site_command(network, kits, spec)) for spec in specs]
        conductor = [sys.executable, "-P", "-m", f"{__package__}.conductor", kits / "admin"]
        status = Status()
        for news in _news(launch("admin", network.command(conductor), talks=True), settings, parties):
            if isinstance(news, Round):
                on_round(news)
            elif (status := news).activity:
                progress(status.activity, status.done)
        return _outcome(status, settings, parties)


def _fetch_pretrained(settings: Federation) -> None:
    """The server cannot download from inside the private network, but it reads the same cache."""
    for preset in PRESETS:
        if preset.trainer_name == settings.trainer:
            default = getattr(preset.recipe, "pretrained", None)
            if source := settings.overrides.get(preset.key, {}).get("pretrained", default):
                locate(source)


def _variables(sites: int) -> dict[str, str]:
    # The sites train side by side, and more threads than cores would slow them all manyfold.
    return {"OMP_NUM_THREADS": str(max(1, available_cores() // sites)), **os.environ, "HF_HUB_OFFLINE": "1"}


def _site_command(network: Namespace, kits: Path, spec: SiteSpec) -> list[str]:
    spec.work.mkdir(parents=True, exist_ok=True)
    (spec.work / "site.log").touch()  # it marks a site's folder, and this one may hold the site's share of the cases
    chosen = {"labels": spec.labels, "device": spec.device, **spec.policy.model_dump(exclude={"key", "send_gradients"})}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in chosen.items() if value is not None]
    options += ["--send-gradients"] * spec.policy.send_gradients
    options += [f"--limit={name}={json.dumps(bounds)}" for name, bounds in spec.limits.model_dump().items()]
    return network.crswin("site", kits / identity_of(spec.name), spec.data, "-o", spec.work, *options)


def _news(admin: Process, settings: Federation, parties: Sequence[Process]) -> Iterator[Status | Round]:
    assert admin.child.stdin and admin.child.stdout
    with suppress(BrokenPipeError), admin.child.stdin as stdin:
        stdin.write(settings.model_dump_json().encode())
    lines: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_read, args=(admin.child.stdout, lines), daemon=True).start()
    while True:
        for party in parties:
            party.keep_alive()
        with suppress(queue.Empty):
            if not (line := lines.get(timeout=_TICK_SECONDS)):
                return admin.finish()
            yield (Status if "state" in (news := json.loads(line)) else Round).model_validate(news)


def _read(output: IO[Any], lines: queue.Queue[bytes]) -> None:
    with output:
        for line in output:
            lines.put(line)
    lines.put(b"")


def _outcome(status: Status, settings: Federation, parties: Sequence[Process]) -> Outcome:
    if status.state != "finished" or not status.folder:
        # The user runs the sites too, and so may see what they do not tell a server.
        causes = [f"{party.name}: {party.said().rpartition(FAILED)[2]}" for party in parties if FAILED in party.said()]
        raise CrswinError("\n".join([*status.notes, *causes]) or f"The run is {status.state}. Repeat the command.")
    model = None if settings.aggregation == "fedbn" else status.folder / "model"
    return Outcome(model, status.folder / "report.html", list(read_rounds(status.folder / ROUNDS)), status.notes)
