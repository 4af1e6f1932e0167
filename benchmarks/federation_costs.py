"""What a federation costs beside its training: time, and memory over rounds and sites. Linux only.

    python benchmarks/federation_costs.py TRAIN -o DIR --split 3 --rounds 3 iterations_per_epoch=100

Further arguments are settings, as for --set. DIR must be new.
"""

import argparse
import resource
from pathlib import Path

from crswin_nnunet.plans.configure import parse_assignments
from crswin_nnunet.workflows.federate import Sources, run_federation
from crswin_nnunet.workflows.federate_settings import federation_settings


def resident_gb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--output", "-o", type=Path, required=True)
    parser.add_argument("--split", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--network")
    parser.add_argument("--configuration")
    arguments = parser.parse_intermixed_args()
    settings = federation_settings(
        arguments.network,
        configuration=arguments.configuration,
        federation={"rounds": arguments.rounds, "seed": 0},
        settings=parse_assignments(arguments.settings),
    )
    memory: list[float] = []
    sources = Sources([arguments.train], split=arguments.split)
    outcome = run_federation(sources, arguments.output, settings, observe=lambda *_: memory.append(resident_gb()))
    print("round  seconds  training  validation  the rest  MB up  GB resident")
    for record in outcome.rounds[-len(memory) :][:: max(1, len(memory) // 10)]:
        sites = record.sites.values()
        training, validation = sum(s.training_seconds for s in sites), sum(s.validation_seconds for s in sites)
        rest, sent = 1 - (training + validation) / record.seconds, sum(site.bytes_up for site in sites) / 1e6
        resident = memory[record.round - 1 - len(outcome.rounds)]
        times = f"{record.seconds:8.1f} {training:9.1f} {validation:11.1f} {rest:9.1%}"
        print(f"{record.round:5} {times} {sent:6.0f} {resident:12.3f}")
    print(f"Peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB", *outcome.notes, sep="\n")


if __name__ == "__main__":
    main()
