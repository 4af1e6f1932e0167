"""``--engine flare``: a real FLARE server and two site processes, against the embedded engine."""

import json
import sys
from pathlib import Path

import psutil
import pytest
import torch

from crswin_nnunet.federated.flare.namespace import NoNamespace, loopback_only
from crswin_nnunet.workflows.federate import Sources, run_federation


def test_three_rounds_over_tls_give_the_weights_of_the_embedded_engine(
    network, hospitals, settings_for, weights_of, tmp_path
):
    sources, settings, seen = Sources(list(hospitals.values())), settings_for(rounds=3), {}
    before = set(psutil.Process().children(recursive=True))

    def look(*_):
        for process in set(psutil.Process().children()) - before:
            seen[process] = process.cmdline(), Path(f"/proc/{process.pid}/net/dev").read_text()

    rehearsed = run_federation(sources, tmp_path / "flare", settings, engine="flare", device="cpu", observe=look)
    embedded = run_federation(sources, tmp_path / "embedded", settings, device="cpu")
    start = run_federation(sources, tmp_path / "start", settings_for(rounds=1), device="cpu")

    assert [record.round for record in rehearsed.rounds] == [1, 2, 3]
    assert all(site.steps and not site.failure for record in rehearsed.rounds for site in record.sites.values())
    torch.testing.assert_close(weights_of(rehearsed.model), weights_of(embedded.model), rtol=1e-5, atol=1e-6)
    with pytest.raises(AssertionError):  # the tolerance is far below what two rounds change
        torch.testing.assert_close(weights_of(rehearsed.model), weights_of(start.model), rtol=1e-3, atol=1e-4)
    assert rehearsed.model == tmp_path / "flare" / "model"
    assert rehearsed.report.is_file()
    assert json.loads((tmp_path / "flare/server/server.json").read_text())["state"] == "finished"

    parties = [word for words, _ in seen.values() for word in words if word in ("server", "site")]
    assert sorted(parties) == ["server", "site", "site"]
    for _, devices in seen.values():
        assert [line.split(":")[0].strip() for line in devices.splitlines()[2:]] == ["lo"]
    assert not [process for process in seen if process.is_running()]


def test_processes_in_the_private_network_die_with_a_killed_parent(network):
    parent = """
import subprocess
from crswin_nnunet.federated.flare.namespace import loopback_only
with loopback_only() as network:
    subprocess.run(network.command(["sh", "-c", "echo inside; exec sleep 1000"]))
"""
    process = network.start([sys.executable, "-P", "-c", parent])
    network.until(lambda: "inside" in process.said(), process)
    children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) == 2
    process.kill()
    network.until(lambda: not any(map(network.lives, children)))


def test_a_forked_worker_dies_with_a_killed_service(network):
    service = """
import os, time
from crswin_nnunet.federated.flare.foreground import become_service
become_service()
if not os.fork():
    print("forked", flush=True)
time.sleep(1000)
"""
    process = network.start(network.python(service))
    network.until(lambda: "forked" in process.said(), process)
    (worker,) = psutil.Process(process.pid).children()
    process.kill()
    network.until(lambda: not network.lives(worker))


def test_without_a_private_network_nothing_is_started(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoNamespace, match=r"unshare.*embedded engine"), loopback_only():
        pass
