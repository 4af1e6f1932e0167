"""A whole federation, over any transport."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated import guards
from crswin_nnunet.federated.agreement import AGREEMENT, Agreement, agree, ask_all
from crswin_nnunet.federated.messages import Deliver, Done, Failure, Prepare, Ready, Task
from crswin_nnunet.federated.models import write_model
from crswin_nnunet.federated.pacing import Member, Pacer
from crswin_nnunet.federated.planning import server_trainer
from crswin_nnunet.federated.records import ROUNDS, Round, append_round, keep_rounds, read_rounds
from crswin_nnunet.federated.report import notes_on, write_report
from crswin_nnunet.federated.rounds import QuorumLost, Rounds
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.federated.state import Checkpoint
from crswin_nnunet.federated.tensors import CPU, NetworkTensors, assign, copied
from crswin_nnunet.federated.transport import Channel, Transport
from crswin_nnunet.files import locked, remove_partials
from crswin_nnunet.inference.bundles import CHECKPOINT
from crswin_nnunet.progress import Progress

__all__ = ["Outcome", "QuorumLost", "federate"]
Observer = Callable[[Round, Checkpoint | None], None]
"""Called after each round has been saved. The state is None where the loop runs in another process."""


@dataclass(frozen=True)
class Outcome:
    model: Path | None  # None under FedBN, where only the sites have whole models
    report: Path
    rounds: list[Round]
    notes: list[str]


def federate(
    settings: Federation,
    transport: Transport,
    folder: Path,
    progress: Progress = lambda stage, done: None,
    observe: Observer = lambda record, state: None,
) -> Outcome:
    """Plan, train each fold and write the model and the report. Called again, it does only what is left."""
    settings = guards.protected(settings, len(transport.sites))
    _check_sites(settings, list(transport.sites))
    model, report, log = folder / "model", folder / "report.html", folder / ROUNDS
    channel, notes = Channel(transport, 60 * settings.timeout_minutes), []
    with locked(folder):
        if not (folder / AGREEMENT).exists() and any(path.exists() for path in (model, report, log)):
            raise CrswinError(f"{folder} holds results that are not of a federation. Choose a new folder.")
        agreement = agree(settings, channel, folder, lambda done: progress("Planning", done))
        try:
            for name in dict.fromkeys(settings.folds):
                fold = _Fold(agreement, name, channel, folder, progress)
                notes += [*fold.train(observe), *fold.publish(model)]
        except QuorumLost as error:
            with contextlib.suppress(OSError):
                write_report(report, settings, list(read_rounds(log)), [str(error)])
            raise
        rounds = list(read_rounds(log))
        notes += notes_on(settings, rounds)
        write_report(report, settings, rounds, notes)
    return Outcome(None if settings.aggregation == "fedbn" else model, report, rounds, notes)


def _check_sites(settings: Federation, sites: list[str]) -> None:
    if (settings.sample or 0) > len(sites):
        raise CrswinError(f"There are {len(sites)} sites, so {settings.sample} cannot be sampled. Lower --sample.")
    if (settings.quorum or 0) > (asked := settings.sample or len(sites)):
        raise CrswinError(f"A round has {asked} sites, so a quorum of {settings.quorum} is never met. Lower --quorum.")
    if unknown := sorted({site for actions in settings.schedule or () for site in actions} - set(sites)):
        raise CrswinError(f"The saved schedule is for other sites: {', '.join(unknown)}. Replay it with the same ones.")


class _Fold:
    def __init__(self, agreement: Agreement, name: str, channel: Channel, folder: Path, progress: Progress) -> None:
        self.settings = agreement.settings.model_copy(update={"seed": agreement.seed})
        self.name, self.channel, self.progress = name, channel, progress
        self.file, self.log = folder / "checkpoints" / f"fold_{name}.safetensors", folder / ROUNDS
        self.tasks = agreement.tasks(name)
        self.task: Task = next(iter(self.tasks.values()))
        if not self.file.exists() and (folder / "model" / f"fold_{name}" / CHECKPOINT).exists():
            raise CrswinError(f"{self.file} is gone, and training anew would replace the model. Choose a new folder.")
        self.trainer = server_trainer(self.task, untrained=not self.file.exists())
        self.tensors = NetworkTensors(self.trainer.network, self.task.local_norms)
        self.file.parent.mkdir(exist_ok=True)
        remove_partials(self.file.parent)
        self.state = Checkpoint.load(self.file) if self.file.exists() else self._first_state(agreement)
        keep_rounds(self.log, name, self.state.spent.rounds)

    def _first_state(self, agreement: Agreement) -> Checkpoint:
        stage = f"Preparing fold {self.name} at the sites"
        ready = ask_all(self.channel, lambda s: Prepare(task=self.tasks[s]), Ready, lambda x: self.progress(stage, x))
        members = {
            site: Member(
                cases=reply.training_cases, validates=reply.validation_cases > 0, limits=agreement.limits_of(site)
            )
            for site, reply in ready.items()
        }
        return Checkpoint(members=members, steps=dict.fromkeys(members, 0), weights=copied(self.tensors.shared, CPU))

    def train(self, observe: Observer) -> Iterator[str]:
        """Run the rounds that are left, and yield what the user should know."""
        state, trainer = self.state, self.trainer
        sizes = trainer.num_iterations_per_epoch, trainer.configuration_manager.batch_size
        pacer = Pacer(self.settings, state.members, *sizes)
        rounds, since = Rounds(pacer, self.tasks, state, self.tensors.trained, self.channel), time.monotonic()
        while not pacer.is_over(state.spent):
            self.progress(f"Training fold {self.name}", pacer.progress(state.spent))
            try:
                record = rounds.run(self.file.parent, since)
            except QuorumLost as error:
                if not (state.spent.rounds and error.for_good):
                    raise
                yield f"Fold {self.name} ended after round {state.spent.rounds}, because a privacy budget was spent."
                return
            since += record.seconds  # so saving counts towards the next round
            append_round(self.log, record)
            state.save(self.file)
            observe(record, state)

    def publish(self, model: Path) -> Iterator[str]:
        state, local = self.state, self.task.local_norms
        if not local and (state.published != state.spent.rounds or not (model / f"fold_{self.name}").exists()):
            assign(self.tensors.shared, state.weights)
            write_model(model, self.task, self.trainer)
            state.published = state.spent.rounds
            state.save(self.file)

        def request(site: str) -> Deliver:
            return Deliver(
                tensors=state.weights, task=self.tasks[site], round=state.spent.rounds, step=state.steps[site]
            )

        sites = (
            [site for site in self.tasks if state.steps[site] or not local] if local or self.settings.deliver else []
        )
        for site, reply in self.channel.ask(sites, request, Done) if sites else ():
            if isinstance(reply, Failure):
                yield f"Site {site} has not got fold {self.name}, because {reply.reason}. Repeat the command."
        if local and (idle := [site for site in self.tasks if site not in sites]):
            yield f"These sites never trained fold {self.name}, so under FedBN they have no model: {', '.join(idle)}."
