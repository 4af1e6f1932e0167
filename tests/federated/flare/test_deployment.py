"""One federation, deployed with the commands of docs/deployment.md. The tests follow its life, and share it."""

import json
import os
import select
import signal
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch

from crswin_nnunet.federated.records import read_rounds
from crswin_nnunet.workflows.federate import Sources, run_federation

ROUNDS = 6
HOST = "radiology-ward-nine"
AS_HOST = f"import os, socket, sys; socket.sethostname({HOST!r}); os.execv(sys.argv[1], sys.argv[1:])"
START = """
import json, pathlib, sys
from crswin_nnunet.federated.flare.admin import Administrator
with Administrator(pathlib.Path(sys.argv[1])) as administrator:
    administrator.start(json.loads(sys.argv[2]), sys.argv[3])
"""


class Deployment:
    def __init__(self, network, hospitals):
        self.network, self.hospitals, self.root = network, hospitals, network.folder
        self.kits = network.provision("kits", *hospitals)
        self.parties = {}
        for name in (*hospitals, "server"):  # the sites first: they must wait for the server
            self.launch(name)
        self.until(lambda: all("Connected" in self.parties[site].said() for site in hospitals))

    def launch(self, name):
        places = (self.kits / name, "-o", self.root / name)
        if name == "server":
            command = self.network.crswin("server", *places, "--silence", 10)
        else:
            site = [sys.executable, "-P", "-m", "crswin_nnunet.cli", "federate", "site", *places, self.hospitals[name]]
            named = ["unshare", "--uts", sys.executable, "-c", AS_HOST, *site, "--device", "cpu"]
            command = self.network.namespace.command(["env", "nnUNet_n_proc_DA=1", *named])
        self.parties[name] = self.network.start(command)

    def kill(self, name):
        process = self.parties.pop(name)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        process.kill()
        self.until(lambda: not any(map(self.network.lives, family)))

    def until(self, condition):
        return self.network.until(condition, *self.parties.values())

    def admin(self, command, *options, code=0):
        return self.network.run(self.network.crswin(command, self.kits / "admin", *options), code)

    def status(self):
        return json.loads(self.admin("status", "--json"))

    def start(self, settings, run):
        """As ``crswin federate start``, without its seconds of importing."""
        self.network.run(self.network.python(START, self.kits / "admin", settings.model_dump_json(), run))

    def reaches(self, *states):
        order = self.root / "server" / "server.json"
        self.until(lambda: json.loads(order.read_text())["state"] in (*states, "failed", "finished"))
        assert json.loads(order.read_text())["state"] in states, self.parties["server"].said()

    def rounds(self, run):
        log = self.root / "server" / "runs" / run / "rounds.jsonl"
        return list(read_rounds(log)) if log.exists() else []

    @contextmanager
    def gate(self, site):
        """Make the site's audit log a pipe. The site then stands still, with its work done, before each reply."""
        audit = self.root / site / "audit.jsonl"
        written = [audit.read_bytes() if audit.exists() else b""]
        audit.unlink(missing_ok=True)
        os.mkfifo(audit)

        def let_pass(kind):
            """Let replies through, up to the first of this kind."""
            while f'"kind": "{kind}"'.encode() not in written[-1] or len(written) == 1:
                with open(os.open(audit, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:  # noqa: PTH123
                    self.until(lambda: select.select([pipe], [], [], 1)[0])
                    os.set_blocking(pipe.fileno(), True)
                    written.append(pipe.read())
            written[:] = [b"".join(written)]

        try:
            yield let_pass
        finally:
            pipe = audit.rename(audit.with_name("pipe"))
            with audit.open("ab") as restored, open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as held:  # noqa: PTH123
                os.set_blocking(held.fileno(), True)
                restored.write(b"".join(written) + held.read())
            pipe.unlink()

    def is_mid_round(self, run, rounds, site):
        return len(self.rounds(run)) >= rounds and self.status()["sites"][site] == "working"


@pytest.fixture(scope="module")
def deployment(network, hospitals):
    return Deployment(network, hospitals)


@pytest.fixture(scope="module")
def shaken(deployment, tiny):
    """The run ``main``, in which first a site and then the server is killed. What was finished at each kill."""
    options = [f"--set={key}={json.dumps(value)}" for key, value in tiny.items() if key != "epochs"]
    finished = {}
    with deployment.gate("south") as let_pass:
        assert "Run main: running" in deployment.admin("start", "--rounds", ROUNDS, *options)
        let_pass("Score")
        deployment.until(lambda: deployment.is_mid_round("main", 1, "south"))
        deployment.kill("south")
    finished["site"] = deployment.rounds("main")
    deployment.reaches("waiting")
    finished["status"] = deployment.admin("status")
    with deployment.gate("north") as let_pass:
        deployment.launch("south")
        while len(deployment.rounds("main")) == len(finished["site"]):
            let_pass("Score")
            deployment.until(lambda: deployment.status()["sites"]["north"] == "working")
        deployment.kill("server")
    finished["server"] = deployment.rounds("main")
    deployment.launch("server")
    deployment.reaches("finished")
    return finished


def test_a_killed_site_and_a_killed_server_lose_no_finished_round(deployment, shaken):
    rounds = deployment.rounds("main")
    assert 0 < len(shaken["site"]) < len(shaken["server"]) < ROUNDS
    assert [record.round for record in rounds] == list(range(1, ROUNDS + 1))
    for before in (shaken["site"], shaken["server"]):
        assert rounds[: len(before)] == before  # to the last digit of their times, so they were not run again
    assert "Run main: waiting" in shaken["status"]
    assert "Site south: away" in shaken["status"]


def test_the_shaken_run_equals_an_unbroken_one_and_reaches_the_sites(deployment, shaken, settings_for, weights_of):
    sources, settings = (
        Sources(list(deployment.hospitals.values())),
        settings_for(rounds=ROUNDS, agent={"reward": "shared"}),
    )
    unbroken = weights_of(run_federation(sources, deployment.root / "embedded", settings, device="cpu").model)
    for model in ("server/runs/main/model", "north/model", "south/model"):
        torch.testing.assert_close(weights_of(deployment.root / model), unbroken, rtol=1e-5, atol=1e-6)


def test_the_audit_log_accounts_for_all_that_the_server_received(deployment, shaken):
    entries = [json.loads(line) for line in (deployment.root / "south/audit.jsonl").read_text().splitlines()]
    assert {entry["kind"] for entry in entries} == {"Summary", "Ready", "Update", "Score", "Done"}
    updates, scores = ({e["fields"]["seconds"]: e for e in entries if e["kind"] == k} for k in ("Update", "Score"))
    assert not any(score["tensors"] for score in scores.values())  # by default no gradient leaves a hospital
    assert (deployment.root / "south").stat().st_mode & 0o077 == 0
    for site in (record.sites["south"] for record in deployment.rounds("main")):
        update, score = updates[site.training_seconds], scores[site.validation_seconds]
        assert update["bytes"] + score["bytes"] == site.bytes_up
        assert (update["fields"]["loss"], score["fields"]["dice"]) == (site.training_loss, site.dice)


def test_above_the_quorum_a_run_goes_on_without_a_site_and_takes_it_back(deployment, shaken, settings_for):
    south = deployment.parties["south"]
    deployment.start(settings_for(rounds=1000, quorum=1, strategy="fedavg"), "second")
    deployment.until(lambda: deployment.rounds("second"))
    assert "is running" in deployment.network.run(
        deployment.network.python(START, deployment.kits / "admin", settings_for().model_dump_json(), "third"), code=1
    )

    def failures():
        return [record.sites["south"].failure for record in deployment.rounds("second")]

    south.send_signal(signal.SIGSTOP)  # as when a machine loses power, its connection stays open
    deployment.until(lambda: failures().count("it is away") >= 2)
    south.send_signal(signal.SIGCONT)
    deployment.until(lambda: failures()[-1] is None)
    assert "Run second: stopped" in deployment.admin("stop")
    assert sum("silent" in (failure or "") for failure in failures()) == 1


def test_no_case_path_or_host_name_is_in_any_file_of_the_server(deployment, shaken, settings_for):
    (label,) = (deployment.root / "north").glob("nnunet/nnUNet_raw/*/labelsTr/*77000*")
    label.write_bytes(b"damaged")  # so that a site meets an error that names a case
    deployment.start(settings_for(rounds=1), "damaged")
    deployment.reaches("failed")
    assert "Site north: it met an error" in deployment.admin("status", code=1)
    assert "77000" in deployment.parties["north"].said()

    files = [file for file in (deployment.root / "server").rglob("*") if file.is_file()]
    assert {"flare.log", "audit.log", "checkpoint_final.pth", "report.html"} <= {file.name for file in files}
    secrets = ["Synthetic_7700", HOST, "confidential", *(str(deployment.root / site) for site in deployment.hospitals)]
    for file in (*files, *deployment.network.logs_with("Serving localhost")):
        content = file.read_bytes()
        assert not [secret for secret in secrets if secret.encode() in content], file


def test_only_the_server_listens_and_all_end_when_told(deployment, shaken):
    for name, process in deployment.parties.items():
        assert bool(deployment.network.ports_of(process)) == (name == "server")
    for process in deployment.parties.values():
        process.terminate()
        assert process.wait(300) == 0
        assert "Traceback" not in process.said()
