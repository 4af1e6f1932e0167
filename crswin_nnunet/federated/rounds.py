"""One round of Algorithm 1: configure, train at the sites, aggregate, validate, reward."""

import contextlib
import math
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import torch

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated import guards
from crswin_nnunet.federated.control import Control
from crswin_nnunet.federated.messages import Evaluate, Failure, Refusal, Score, Task, Tensors, Train, Update
from crswin_nnunet.federated.pacing import Pacer
from crswin_nnunet.federated.records import Round, SiteRound
from crswin_nnunet.federated.rewards import Changes, contribution, say
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.federated.state import Checkpoint
from crswin_nnunet.federated.strategies import Aggregator, Work
from crswin_nnunet.federated.summation import check_tensors
from crswin_nnunet.federated.tensors import flattened
from crswin_nnunet.federated.transport import Channel


class QuorumLost(CrswinError):
    """Too few sites answered. Nothing of the round is kept, and the same call continues the federation."""

    def __init__(self, message: str, failures: Mapping[str, Failure], for_good: bool = False) -> None:
        super().__init__(message + "".join(f"\n  Site {site}: {failure.reason}" for site, failure in failures.items()))
        self.failures = dict(failures)
        self.for_good = for_good  # spent privacy budgets alone leave too few sites


class Rounds:
    """The rounds of one fold. Each changes ``state``, which the caller then saves."""

    def __init__(
        self, pacer: Pacer, tasks: dict[str, Task], state: Checkpoint, trained: Collection[str], channel: Channel
    ) -> None:
        self.settings: Federation = pacer.settings
        self.pacer, self.tasks, self.state, self.channel = pacer, tasks, state, channel
        self.fold, self.trained = next(iter(tasks.values())).fold, list(trained)
        self.aggregator = Aggregator(self.settings, set(trained), state.moments)
        self.control = Control(self.settings, state)

    def run(self, scratch: Path, since: float) -> Round:
        """``since`` is the end of the round before, on the monotonic clock."""
        state = self.state
        record = Round(fold=self.fold, round=state.spent.rounds + 1, sites={site: SiteRound() for site in self.tasks})
        self.channel.sent.clear()
        self.channel.received.clear()
        requests = self._configure(record)
        with contextlib.closing(Changes(scratch)) as changes:
            before, gradient, began = state.weights, None, time.monotonic()
            shares = self._train(requests, record, changes, scratch)
            training_seconds = time.monotonic() - began
            ending = self.pacer.progress(state.spent, record.patches) >= 1
            if self.control.reward or record.round % self.settings.evaluate_every == 0 or ending:
                gradient = self._validate(record)
            if self.control.reward:
                self._attribute(record, changes, shares, before, gradient)
        record.seconds = time.monotonic() - since
        self.control.learn(record)
        for name, site in record.sites.items():
            site.bytes_down, site.bytes_up = self.channel.sent[name], self.channel.received[name]
        state.spent.add(record, training_seconds)
        state.last = record
        return record

    def _configure(self, record: Round) -> dict[str, Train]:
        settings, state, sites = self.settings, self.state, list(self.tasks)
        random = np.random.default_rng([settings.seed or 0, sum(self.fold.encode()), record.round])
        if settings.sample and settings.sample < len(sites):
            sites = [sites[index] for index in sorted(random.choice(len(sites), settings.sample, replace=False))]
        start = self.pacer.progress(state.spent)
        actions = self.control.choose(sites, start, random)
        assignments = self.pacer.assign(state.spent, actions)
        end = self.pacer.progress(state.spent, sum(work.steps * work.batch_size for work in assignments.values()))
        requests = {}
        for site, (steps, batch_size, seconds) in assignments.items():
            record.sites[site].action, record.sites[site].batch_size = actions[site], batch_size
            requests[site] = Train(
                tensors=state.weights,
                task=self.tasks[site],
                round=record.round,
                step=state.steps[site],
                steps=steps,
                batch_size=batch_size,
                learning_rate=actions[site].learning_rate,
                progress=(start, end),
                weight=self.aggregator.weight(Work(state.members[site].cases, steps)),
                seconds=seconds,
                losses=state.losses,
                proximal=settings.proximal if settings.aggregation == "fedprox" else 0,
                score=self.control.reward == "own",
            )
        return requests

    def _train(self, requests: dict[str, Train], record: Round, changes: Changes, folder: Path) -> dict[str, float]:
        """Take the step that the sites' updates give, and return each one's share in it."""
        state, works, failures = self.state, {}, {}
        summation = guards.summation(self.settings, state.weights, self.channel, folder, record)
        for site, update in self.channel.ask(list(requests), requests.__getitem__, Update):
            if isinstance(update, Update):
                work = Work(state.members[site].cases, min(update.steps, requests[site].steps))
                try:
                    weights = summation.add(site, update, self.aggregator.weight(work))
                except Refusal as refusal:
                    update = Failure(reason=f"its update was rejected, because {refusal}")
            if isinstance(update, Failure):
                failures[site], record.sites[site].failure = update, update.reason
            else:
                works[site] = work
                _note_update(record.sites[site], update, work)
                if self.control.reward and weights is not None:
                    changes.add(site, self._vector(weights) - self._vector(state.weights))
        quorum = min(self.settings.quorum or len(requests) // 2 + 1, len(requests))
        if len(works) < quorum:
            counts = f"{len(works)} of {len(requests)} sites finished round {record.round}, and {quorum} must"
            for_good = len(requests) - sum(failure.spent for failure in failures.values()) < quorum
            remedy = "The rounds before it are kept: mend this and repeat the command."
            raise QuorumLost(f"{counts}. {remedy}", failures, for_good)
        works = {site: works[site] for site in requests if site in works}  # sums must not depend on who came first
        try:
            state.weights = self.aggregator.step(state.weights, summation.mean_change(), list(works.values()))
        except Refusal as refusal:
            raise QuorumLost(f"Round {record.round} was not kept, because {refusal}.", failures) from None
        for site, work in works.items():
            state.steps[site] += work.steps
        total = sum(map(self.aggregator.weight, works.values()))
        return {site: self.aggregator.weight(work) / total for site, work in works.items()}

    def _validate(self, record: Round) -> torch.Tensor | None:
        """Note the new model's scores, and return the validation loss's gradient if the reward needs it."""
        state, wanted = self.state, self.control.reward == "contribution"
        sites = [site for site, member in state.members.items() if member.validates and not record.sites[site].failure]
        if self.settings.aggregation == "fedbn":  # a site that has not trained has no norms yet
            sites = [site for site in sites if state.steps[site]]

        def request(site: str) -> Evaluate:
            task, step = self.tasks[site], state.steps[site]
            return Evaluate(tensors=state.weights, task=task, round=record.round, step=step, gradient=wanted)

        sizes = {site: self.aggregator.size(member.cases) for site, member in state.members.items()}
        gradient, total = torch.zeros(1, dtype=torch.float64), 0.0
        for site, score in self.channel.ask(sites, request, Score):
            try:
                if isinstance(score, Failure):
                    raise Refusal(score.reason)
                check_tensors(score.tensors, {name: state.weights[name] for name in self.trained if wanted})
            except Refusal as refusal:
                record.sites[site].failure = f"its validation failed, because {refusal}"
                continue
            noted = record.sites[site]
            noted.dice, noted.loss = score.dice, score.loss
            noted.validation_seconds += score.seconds
            noted.reward_patches += _charge(score.patches, wanted) if self.control.reward else 0
            if wanted and score.loss is not None:
                weight = say(state.members[site].cases, score.loss)
                gradient, total = gradient.add(self._vector(score.tensors), alpha=weight), total + weight
        record.dice = _mean({name: site.dice for name, site in record.sites.items()}, sizes)
        record.loss = _mean({name: site.loss for name, site in record.sites.items()}, sizes)
        state.losses += [] if record.loss is None else [record.loss]
        return (gradient / total).float() if total else None

    def _attribute(
        self, record: Round, changes: Changes, shares: dict[str, float], weights: Tensors, gradient: torch.Tensor | None
    ) -> None:
        """Compare each site's change with the whole step, and with the validation gradient at its end."""
        step = self._vector(self.state.weights) - self._vector(weights)
        for site, change in changes:
            record.sites[site].alignment = float(torch.cosine_similarity(change, step, dim=0))
            if gradient is not None:
                record.sites[site].contribution = contribution(change, shares[site], gradient)

    def _vector(self, tensors: Tensors) -> torch.Tensor:
        return flattened(tensors[name] for name in self.trained)


def _charge(patches: int, gradient: bool) -> int:
    """In training patches, of which a forward pass is a third."""
    return patches if gradient else math.ceil(patches / 3)


def _note_update(noted: SiteRound, update: Update, work: Work) -> None:
    noted.steps, noted.patches = work.steps, update.patches
    noted.reward_patches = _charge(update.scored_patches, gradient=False)
    noted.training_seconds, noted.validation_seconds = update.seconds, update.scoring_seconds
    noted.training_loss, noted.own_dice, noted.epsilon = update.loss, update.dice, update.epsilon


def _mean(values: Mapping[str, float | None], sizes: Mapping[str, float]) -> float | None:
    known = {site: value for site, value in values.items() if value is not None}
    return float(np.average(list(known.values()), weights=[sizes[site] for site in known])) if known else None
