"""The second paper's Table 3 at equal patches, and federated against pooled training. See docs/federation.md.

    python benchmarks/federation.py TRAIN --test TEST --sites CSV -o DIR --jobs 2
    python benchmarks/federation_summary.py DIR

Each finished run adds a line to DIR/results.jsonl, and the same command continues with those that are missing.
Without --test, some training cases are held out and scored: that is how settings are to be chosen.
"""

import argparse
import json
import os
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from federation_studies import ARMS, STUDIES, Run, Study, chains
from federation_summary import RESULTS, read_results, summarise
from joblib import Parallel, delayed

from crswin_nnunet.files import read_json, write_json


def _work(chain: list[Run], study: Study, cases: Any, arguments: argparse.Namespace, deadline: float) -> None:
    from federation_runs import train_and_score

    from crswin_nnunet.plans.configure import parse_assignments

    changes, results = parse_assignments(arguments.set), read_results(arguments.output)
    for run in chain:
        if run not in results:
            if time.time() > deadline:
                return
            try:
                results[run] = train_and_score(run, study, cases, arguments.device, changes)
            except Exception:
                print(f"{run} failed:\n{traceback.format_exc()}", flush=True)
                return
            with (arguments.output / RESULTS).open("a") as file:
                file.write(json.dumps(run._asdict() | results[run]) + "\n")
            print(
                *run,
                f"Dice {results[run]['dice']:.3f}",
                *(f"{results[run][k]} {k}" for k in ("steps", "seconds")),
                sep=" | ",
                flush=True,
            )
        changes["federation"] = changes.get("federation", {}) | {"schedule": results[run]["schedule"]}  # to replay


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--sites", type=Path, required=True)
    parser.add_argument("--output", "-o", type=Path, required=True)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=["pooled", "2d", "3d"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes, of one thread each")
    parser.add_argument("--seconds", type=float, default=1e9, help="start no run after this time")
    parser.add_argument("--scale", type=float, default=1, help="of each study's patches")
    parser.add_argument("--seeds", type=int, default=100, help="run only the first so many")
    parser.add_argument("--only", nargs="+", default=[], help="these methods or conditions")
    parser.add_argument("--set", action="append", default=[], help="as for crswin federate run")
    parser.add_argument("--cache", type=Path, help="for the preprocessed cases, in place of DIR/cases")
    return parser.parse_args()


def _refuse_other_settings(arguments: argparse.Namespace) -> None:
    settings = {name: str(getattr(arguments, name)) for name in ("train", "test", "sites", "scale", "set")}
    settings |= {name: repr(value) for name, value in ({n: STUDIES[n] for n in arguments.studies} | ARMS).items()}
    file = arguments.output / "settings.json"
    before = read_json(file) if read_results(arguments.output) else {}
    if changed := [name for name in settings if before.get(name, settings[name]) != settings[name]]:
        sys.exit(f"{arguments.output} holds results with other settings for {changed}. Choose a new folder.")
    write_json(file, before | settings)


def _is_wanted(run: Run, study: Study, only: list[str]) -> bool:
    conditions = set(only) & set(study.conditions)
    return run.condition in (conditions or study.conditions) and run.arm in (set(only) - conditions or {run.arm})


def main() -> None:
    arguments = _arguments()
    deadline = time.time() + arguments.seconds
    _refuse_other_settings(arguments)
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", nnUNet_n_proc_DA="0")
    studies = {n: replace(STUDIES[n], patches=round(STUDIES[n].patches * arguments.scale)) for n in arguments.studies}
    from federation_runs import prepare

    sources = arguments.train, arguments.test, arguments.sites
    cache = arguments.cache or arguments.output / "cases"
    cases = {name: prepare(*sources, name, cache / name) for name in {each.configuration for each in studies.values()}}
    jobs = [
        (chain, study, cases[study.configuration], arguments, deadline)
        for seed in range(max(study.seeds for study in studies.values()))
        for name, study in studies.items()
        for chain in chains(name, study, seed, list(cases[study.configuration].sites))
        if seed < min(study.seeds, arguments.seeds) and _is_wanted(chain[0], study, arguments.only)
    ]
    Parallel(arguments.jobs, batch_size=1)(delayed(_work)(*job) for job in jobs)
    print(summarise(read_results(arguments.output)))


if __name__ == "__main__":
    main()
