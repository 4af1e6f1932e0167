"""FLARE is only ever started inside a network that has loopback only. No test imports it into its own process."""

import itertools
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.flare.kits import require_flare
from crswin_nnunet.federated.flare.namespace import loopback_only

DEADLINE = 300  # seconds. Nothing should come near it, even on a machine that is busy.


class Network:
    """Starts processes inside the private network, each with a log, and ends them."""

    def __init__(self, namespace, folder, cleanup):
        self.namespace, self.folder, self.cleanup = namespace, folder, cleanup
        self.crswin, self.numbers = namespace.crswin, itertools.count()

    def python(self, code, *arguments):
        return self.namespace.command([sys.executable, "-P", "-c", code, *arguments])

    def start(self, command):
        log = self.folder / f"process-{next(self.numbers)}.log"
        with log.open("wb") as file:
            variables = os.environ | {"OMP_NUM_THREADS": "1", "CRSWIN_LEDGER": str(self.folder / "ledger")}
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=variables)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)
        process.said = log.read_text
        return process

    def run(self, command, code=0):
        process = self.start(command)
        assert process.wait(DEADLINE) == code, process.said()
        return process.said()

    def provision(self, name, *sites, port=8002):
        options = [f"--site={site}" for site in sites]
        self.run(self.crswin("provision", "-o", self.folder / name, "--host", "localhost", "--port", port, *options))
        return self.folder / name

    def json(self, command):
        return json.loads(self.run(command).splitlines()[-1])

    def logs_with(self, text):
        return [log for log in self.folder.glob("process-*.log") if text in log.read_text()]

    @staticmethod
    def ports_of(process):
        """The address of each listening socket, by port. psutil would look in the test's own network."""
        own = {
            descriptor.readlink().name
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir()
            if descriptor.is_socket()
        }
        rows = [
            line.split()
            for table in Path(f"/proc/{process.pid}/net").glob("tcp*")
            for line in table.read_text().splitlines()
        ]
        places = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
        return {int(port, 16): socket.inet_ntoa(bytes.fromhex(address)[::-1]) for address, port in places}

    @staticmethod
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    @staticmethod
    def until(condition, *alive):
        """The first true value of ``condition``. The processes in ``alive`` must not end meanwhile."""
        deadline = time.monotonic() + DEADLINE
        while not (value := condition()):
            for process in alive:
                assert process.poll() is None, process.said()
            assert time.monotonic() < deadline, [process.said() for process in alive]
            time.sleep(0.05)
        return value


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with ExitStack() as cleanup:
        try:
            require_flare()
            namespace = cleanup.enter_context(loopback_only())
        except CrswinError as error:
            pytest.skip(str(error))
        yield Network(namespace, tmp_path_factory.mktemp("network"), cleanup)


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    """Two folders of phantoms, under names that are easy to search for."""
    from crswin_nnunet.preprocessing.phantoms import write_phantoms

    root = tmp_path_factory.mktemp("confidential")
    for name, first, count in (("north", 0, 3), ("south", 3, 2)):
        write_phantoms(root / name, count, shape=(20, 24, 28), name="Synthetic_7700{}", first=first)
    return {name: root / name for name in ("north", "south")}


@pytest.fixture(scope="session")
def settings_for(tiny):
    from crswin_nnunet.workflows.federate_settings import federation_settings

    return lambda **federation: federation_settings(settings=tiny, federation=federation)


@pytest.fixture(scope="session")
def weights_of():
    import torch

    return lambda model: torch.load(model / "fold_0" / "checkpoint_final.pth", weights_only=True)["network_weights"]
