"""From the choices that a user makes to the settings of a federation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.guards import protected
from crswin_nnunet.federated.records import read_schedule
from crswin_nnunet.federated.settings import KEY, Federation, Strategy
from crswin_nnunet.files import read_json
from crswin_nnunet.inference.allowed import check_plans
from crswin_nnunet.plans.settings import merged
from crswin_nnunet.workflows.methods import choose_method

MIXED_FEDUNET = "mixed-fedunet"
_OF_THE_FEDERATION = {"epochs": "rounds", "minutes": "minutes", "seed": "seed"}  # a trainer's name: ours
_USED_BY = {"agent": ("rl-fedavg", "random", "replay"), "proximal": ("fedprox",), "server_learning_rate": ("fedadam",)}


def federation_settings(
    network: str | None = None,
    preset: str | None = None,
    configuration: str | None = None,
    *,
    federation: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    plans: Path | None = None,
    replay: Path | None = None,
) -> Federation:
    """``federation`` holds fields of ``Federation``, and ``settings`` what ``--set`` takes."""
    overrides = dict(settings or {})
    chosen = overrides.pop(KEY, {})
    if not isinstance(chosen, Mapping):
        raise CrswinError(f"{KEY} is a group of settings. An example is --set {KEY}.weighting=uniform.")
    chosen = {ours: overrides.pop(name) for name, ours in _OF_THE_FEDERATION.items() if name in overrides} | {**chosen}
    chosen = merged(chosen, federation or {})
    if preset == MIXED_FEDUNET:
        if network not in (None, "dense-unet") or chosen.get("strategy", "rl-fedavg") != "rl-fedavg":
            raise CrswinError(f"{MIXED_FEDUNET} is dense-unet with rl-fedavg. Leave out --network and --strategy.")
        network, preset, configuration = "dense-unet", "paper", configuration or "2d"
        if not chosen.get("privacy"):  # which allows only the shared reward
            chosen = merged({"agent": {"reward": "own"}}, chosen)
    if replay:
        chosen = {"strategy": "replay", "schedule": read_schedule(replay), **chosen}
    if chosen.get("strategy", "fedavg") not in get_args(Strategy):
        raise CrswinError(f"There is no strategy {chosen['strategy']!r}. Choose from: {', '.join(get_args(Strategy))}.")
    _refuse_idle_settings(chosen)
    method = choose_method(network, preset, configuration, None)
    method.check(overrides)
    if plans:
        chosen["plans"] = read_json(plans)
        check_plans(chosen["plans"], plans, method.configuration)
    names = {"trainer": method.trainer, "planner": method.planner, "plans_name": method.plans}
    return protected(Federation.of(chosen | names | {"configuration": method.configuration, "overrides": overrides}))


def _refuse_idle_settings(chosen: Mapping[str, Any]) -> None:
    strategy, agent = chosen.get("strategy", "rl-fedavg"), chosen.get("agent", {})
    used = {strategy, agent.get("aggregation") if isinstance(agent, Mapping) else None}
    for name, users in _USED_BY.items():
        if name in chosen and not used & set(users):
            raise CrswinError(f"{KEY}.{name} would have no effect on {strategy}. It is for {', '.join(users)}.")
