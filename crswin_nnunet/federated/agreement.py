"""What a federation settles once, before its first round: its sites, its seed and its plan."""

import math
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.messages import Describe, Description, Failure, M, Message, Summary, Task
from crswin_nnunet.federated.planning import ESTIMATE, common_description, make_plans, resolved_plans
from crswin_nnunet.federated.rounds import QuorumLost
from crswin_nnunet.federated.settings import Federation, Limits
from crswin_nnunet.federated.transport import Channel
from crswin_nnunet.files import read_json, write_json
from crswin_nnunet.plans.settings import differences

AGREEMENT = "federation.json"
_MAY_CHANGE = ("rounds", "minutes", "patches", "folds", "quorum", "timeout_minutes", "evaluate_every", "deliver")
_PREPARATION_SECONDS = 24 * 3600


class Agreement(BaseModel):
    version: Literal[1] = 1
    run: str
    settings: Federation
    seed: int  # the given one, or one that was drawn
    limits: dict[str, Limits]  # by site
    description: Description
    plans: dict[str, Any]

    def limits_of(self, site: str) -> Limits:
        """Unless a site has chosen its own limits, a batch outgrows the plan's only where the planner saw room."""
        limits, configuration = self.limits[site], self.plans["configurations"][self.settings.configuration]
        low, high = limits.batch_size
        if limits.batch_size == Limits().batch_size:
            room = self.settings.memory_gb / (configuration.get(ESTIMATE) or math.inf)
            high = min(high, max(1, math.floor(room * configuration["batch_size"]) / configuration["batch_size"]))
        return limits.model_copy(update={"batch_size": (low, high)})

    def tasks(self, fold: str) -> dict[str, Task]:
        settings = self.settings
        task = Task(
            run=self.run,
            rounds=settings.rounds,
            trainer=settings.trainer,
            configuration=settings.configuration,
            plans=self.plans,
            description=self.description,
            fold=fold,
            stream=0,
            local_norms=settings.aggregation == "fedbn",
            privacy=settings.privacy,
        )
        return {site: task.model_copy(update={"stream": index}) for index, site in enumerate(self.limits)}


def ask_all(
    channel: Channel, request: Callable[[str], Message], reply: type[M], progress: Callable[[float], None]
) -> dict[str, M]:
    """The replies in the order of the sites, all of which must answer."""
    sites: Sequence[str] = channel.transport.sites
    answers = {}
    progress(0)
    for site, answer in channel.ask(sites, request, reply, max(channel.timeout, _PREPARATION_SECONDS)):
        answers[site] = answer
        progress(len(answers) / len(sites))
    if failures := {site: answer for site, answer in answers.items() if isinstance(answer, Failure)}:
        raise QuorumLost("Every site must answer before the first round. Mend this and repeat the command.", failures)
    return {site: answer for site in sites if not isinstance(answer := answers[site], Failure)}


def agree(settings: Federation, channel: Channel, folder: Path, progress: Callable[[float], None]) -> Agreement:
    """Take up the agreement in ``folder``, or make one. It binds once a round rests on it."""
    file, sites = folder / AGREEMENT, list(channel.transport.sites)
    stored = _read(file) if file.exists() else None
    changed = _changes(stored, settings, sites) if stored else []
    if changed and any(folder.glob("checkpoints/[!.]*")):
        raise CrswinError(
            f"{folder} holds another federation: now {'; '.join(changed)[:1000]}. Only {', '.join(_MAY_CHANGE)} can "
            "change. Repeat the first command to continue it, or choose a new folder."
        )
    if stored and any(folder.glob("checkpoints/[!.]*")):
        agreement = stored.model_copy(update={"settings": settings})
    else:  # under the same id, so that a site's privacy ledger sees one federation
        agreement = _new(settings, stored.run if stored else secrets.token_hex(8), channel, progress)
    write_json(file, agreement.model_dump(mode="json"))
    return agreement


def _read(file: Path) -> Agreement:
    try:
        return Agreement.model_validate(read_json(file))
    except ValidationError:
        raise CrswinError(f"{file} is damaged or of another release. Restore it, or choose a new folder.") from None


def _changes(stored: Agreement, settings: Federation, sites: list[str]) -> list[str]:
    now, before = (each.model_dump(mode="json", exclude=set(_MAY_CHANGE)) for each in (settings, stored.settings))
    dropped = [f"{key} is not set" for key in before["overrides"].keys() - now["overrides"].keys()]
    found = differences(now | {"sites": sites}, before | {"sites": list(stored.limits)}) + dropped
    if settings.privacy.noise and settings.rounds != stored.settings.rounds:
        found.append(f"rounds is not {stored.settings.rounds}, which --noise has fixed together with the epsilon")
    return found or (["a setting is left out"] if now != before else [])


def _new(settings: Federation, run: str, channel: Channel, progress: Callable[[float], None]) -> Agreement:
    seed = secrets.randbits(32) if settings.seed is None else settings.seed
    request = Describe(run=run, fingerprint=not (settings.plans or settings.fingerprint), privacy=settings.privacy)
    summaries = ask_all(channel, lambda _: request, Summary, progress)
    description = common_description(summaries)
    agreement = Agreement(
        run=run,
        settings=settings,
        seed=seed,
        limits={site: summary.limits for site, summary in summaries.items()},
        description=description,
        plans=make_plans(settings.model_copy(update={"seed": seed}), summaries, description),
    )
    agreement.plans = resolved_plans(next(iter(agreement.tasks(settings.folds[0]).values())))
    return agreement
