"""What a round costs on NVIDIA FLARE beyond the embedded engine, and the server's memory from round to round.

    python benchmarks/flare.py [--rounds 12] [--engines embedded flare] [--mbit 50]

Two sites train the full-size CR-Swin2-VT on phantoms, one step a round. The messages are as large as in real training,
and little else is left in a round.
"""

import argparse
import dataclasses
import statistics
import subprocess
import tempfile
from pathlib import Path

import psutil

from crswin_nnunet.federated.records import Round
from crswin_nnunet.networks.cr_swin2_vt_settings import PRESETS
from crswin_nnunet.preprocessing.phantoms import write_phantoms
from crswin_nnunet.workflows.federate import ENGINES, Sources, run_federation
from crswin_nnunet.workflows.federate_settings import federation_settings

WARM_UP = 2  # rounds


def watch_server(record: Round, memory: dict[int, float], mbit: float | None) -> None:
    for server in (child for child in psutil.Process().children() if "server" in child.cmdline()):
        memory[record.round] = server.memory_info().rss / 1e6
        if mbit:
            limit = f"tc qdisc replace dev lo root tbf rate {mbit}mbit burst 256kb latency 400ms"
            subprocess.run(["nsenter", f"--target={server.pid}", "--net", *limit.split()], check=True)


def beside_the_work(record: Round, engine: str) -> float:
    """Embedded sites take turns. On FLARE they work side by side, and each half of a round waits for its slowest."""
    together = sum if engine == "embedded" else max
    sites = record.sites.values()
    return record.seconds - together(s.training_seconds for s in sites) - together(s.validation_seconds for s in sites)


def measure(engine: str, root: Path, options: argparse.Namespace) -> tuple[float, float]:
    # The agent learns as usual, but may not change how much work a round holds.
    federation = {"rounds": options.rounds, "agent": {"tunes": ["learning_rate"]}}
    # A short run would get the slim network, unless one is named.
    full = {"architecture": dataclasses.asdict(PRESETS["default"])}
    little = {"iterations_per_epoch": 2, "validation_iterations": 1, "seed": 0, "cr_swin2_vt": full}
    settings, memory = federation_settings(federation=federation, settings=little), {}
    outcome = run_federation(
        Sources([root / "phantoms"], split=2),
        root / engine,
        settings,
        engine=engine,
        device=options.device,
        observe=lambda record, _: watch_server(record, memory, options.mbit),
    )
    rounds = outcome.rounds[WARM_UP:]
    seconds, rest = [record.seconds for record in rounds], [beside_the_work(record, engine) for record in rounds]
    moved = sum(site.bytes_down + site.bytes_up for site in rounds[-1].sites.values()) / 1e6
    print(
        f"{engine}: {statistics.median(seconds):.2f} s a round ({min(seconds):.2f} to {max(seconds):.2f}), of which "
        f"{statistics.median(rest):.2f} s beside training and validation; {moved:.0f} MB a round"
    )
    if engine == "flare":
        print("Server's resident MB by round:", ", ".join(f"{number}: {size:.0f}" for number, size in memory.items()))
    return statistics.median(seconds), statistics.median(rest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--mbit", type=float, help="Throttle the private network after round 1. Needs root and tc.")
    parser.add_argument("--device")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_phantoms(Path(folder, "phantoms"), 6, shape=(64, 64, 64))
        results = {engine: measure(engine, Path(folder), options) for engine in options.engines}
    if len(results) == len(ENGINES):
        whole, rest = (ours - theirs for ours, theirs in zip(results["flare"], results["embedded"], strict=True))
        print(f"FLARE adds {whole:.2f} s to a round, and {rest:.2f} s to the time beside training and validation")


if __name__ == "__main__":
    main()
