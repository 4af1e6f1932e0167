"""The runs of ``federation.py``: which model, under which condition, by which method."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

WELL_SET, TOO_LOW, CORRUPTED = CONDITIONS = ("well-set rate", "rate ten times too low", "corrupted site")
CORRUPTED_SITE = 1  # the second in the sites file
RATE = 0.02  # On held-out training cases, fedavg ends within 0.02 Dice of its best from 0.01 to 0.1.
POOLED, ALONE = "pooled", "alone: "


@dataclass(frozen=True)
class Arm:
    federation: dict[str, Any]
    budget: float = 1  # a share of the study's patches


ARMS = {
    "fedavg": Arm({"strategy": "fedavg"}),
    "fedavg, half the patches": Arm({"strategy": "fedavg"}, 0.5),
    "fedavg, uniform": Arm({"strategy": "fedavg", "weighting": "uniform"}),
    "fedprox": Arm({"strategy": "fedprox"}),
    "fednova": Arm({"strategy": "fednova"}),
    "fedbn": Arm({"strategy": "fedbn"}),
    "fedadam": Arm({"strategy": "fedadam", "server_learning_rate": 0.03}),
    "random": Arm({"strategy": "random"}),
    "replay": Arm({"strategy": "replay"}),  # of the choices that rl-fedavg made under another seed
    "rl-fedavg": Arm({}),
    "rl-fedavg, half the patches": Arm({}, 0.5),
    **{f"rl-fedavg, {name} reward": Arm({"agent": {"reward": name}}) for name in ("own", "shared", "contribution")},
}
_NAMED_REWARDS = tuple(name for name in ARMS if name.endswith("reward"))


@dataclass(frozen=True)
class Study:
    configuration: str
    patches: int
    sizes: dict[str, Any]
    arms: tuple[str, ...]
    seeds: int
    conditions: tuple[str, ...] = CONDITIONS
    alone: bool = False  # whether to train on the pooled cases and at each site alone too


_SLICES = {"patch_size": [32, 32], "batch_size": 8, "iterations_per_epoch": 14, "validation_iterations": 1}
_VOLUMES = _SLICES | {"patch_size": [24, 24, 24], "batch_size": 2}
_TABLE_3 = Study("2d", 2400, _SLICES, tuple(name for name in ARMS if name not in _NAMED_REWARDS), 5)
STUDIES = {
    "pooled": replace(
        _TABLE_3,
        patches=9600,
        sizes=_SLICES | {"iterations_per_epoch": 24},
        arms=("fedavg", "rl-fedavg"),
        conditions=(WELL_SET,),
        alone=True,
    ),
    "2d": _TABLE_3,
    "3d": Study("3d_fullres", 480, _VOLUMES, ("fedavg", "random", "rl-fedavg"), 5),
    "rewards": replace(_TABLE_3, arms=_NAMED_REWARDS),
}


class Run(NamedTuple):
    study: str
    condition: str
    arm: str
    seed: int


def chains(name: str, study: Study, seed: int, sites: list[str]) -> Iterator[list[Run]]:
    """The runs of one seed. Those of one list follow each other, since a replay needs the run that it repeats."""
    others = [POOLED, *(ALONE + site for site in sites)] if study.alone else []
    for arm in (*study.arms, *others):
        for condition in study.conditions if arm != "replay" else ():
            replayed = arm == "rl-fedavg" and "replay" in study.arms
            yield [
                Run(name, condition, arm, seed),
                *[Run(name, condition, "replay", (seed + 1) % study.seeds)] * replayed,
            ]
