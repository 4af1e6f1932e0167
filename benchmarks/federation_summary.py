"""The tables of a folder that ``federation.py`` has filled: python benchmarks/federation_summary.py DIR"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from federation_studies import ALONE, ARMS, CONDITIONS, POOLED, STUDIES, Run
from scipy import stats

RESULTS = "results.jsonl"
Results = dict[Run, dict[str, Any]]
_CONTRASTS = (("rl-fedavg", "random"), ("rl-fedavg", "replay"), ("rl-fedavg", POOLED))


def read_results(folder: Path) -> Results:
    lines = (folder / RESULTS).read_text().splitlines(keepends=True) if (folder / RESULTS).exists() else []
    results = (json.loads(line) for line in lines if line.endswith("\n"))
    return {Run(*(result[name] for name in Run._fields)): result for result in results}


def _difference(ours: dict[int, float], theirs: dict[int, float]) -> str:
    """The mean over the seeds that both have, with its 95% t-interval."""
    gaps = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
    if len(gaps) < 2:
        return f"{gaps[0]:+.3f}" if gaps else ""
    return f"{np.mean(gaps):+.3f} ± {stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps):.3f}"


def _table(results: Results) -> Iterator[str]:
    conditions = [name for name in CONDITIONS if any(run.condition == name for run in results)]
    arms = [arm for arm in ARMS if any(run.arm == arm for run in results)]
    arms += sorted({run.arm for run in results if run.arm == POOLED or run.arm.startswith(ALONE)}, reverse=True)

    def dice(arm: str, condition: str) -> dict[int, float]:
        return {run.seed: result["dice"] for run, result in results.items() if run[1:3] == (condition, arm)}

    yield "| Method | " + " | ".join(f"{name}: Dice (seeds) | less fedavg" for name in conditions) + " |"
    yield "|---" * (1 + 2 * len(conditions)) + "|"
    for arm in arms:
        cells = []
        for ours, base in ((dice(arm, name), dice("fedavg", name)) for name in conditions):
            cells += [f"{np.mean(list(ours.values())):.3f} ({len(ours)})" if ours else ""]
            cells += [_difference(ours, base) if arm != "fedavg" else ""]
        yield f"| {arm} | " + " | ".join(cells) + " |"
    for first, second in (pair for pair in _CONTRASTS if set(pair) <= set(arms)):
        gaps = (f"{name} {_difference(dice(first, name), dice(second, name))}" for name in conditions)
        yield f"\n{first} less {second}: {'; '.join(gaps)}"
    for condition in conditions:
        schedules = [result["schedule"] for run, result in results.items() if run[1:3] == (condition, "rl-fedavg")]
        late = [actions for schedule in schedules for actions in schedule[len(schedule) // 2 :]]
        means = {site: np.exp(np.log([a[site] for a in late]).mean(0)).round(2).tolist() for site in (late or [{}])[0]}
        if means:
            yield f"\nRate, batch and epochs that rl-fedavg chose in the second half, {condition}: {means}"
    if failed := [run for run, result in results.items() if result["failures"]]:
        yield f"\nSites failed in some rounds of: {failed}"


def summarise(results: Results) -> str:
    parts = {name: {run: result for run, result in results.items() if run.study == name} for name in STUDIES}
    return "\n\n".join("\n".join([f"Study {name}\n", *_table(part)]) for name, part in parts.items() if part)


if __name__ == "__main__":
    print(summarise(read_results(Path(sys.argv[1]))))
