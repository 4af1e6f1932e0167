"""A site: it answers the server's bytes with bytes, and nothing else leaves it."""

import contextlib
import hashlib
import json
import traceback
from datetime import UTC, datetime
from pathlib import Path

import torch

from crswin_nnunet.devices import choose_device
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.guards import SiteGuard
from crswin_nnunet.federated.local_data import LocalData
from crswin_nnunet.federated.messages import (
    Deliver,
    Describe,
    Done,
    Evaluate,
    Failure,
    Message,
    Prepare,
    Ready,
    Refusal,
    Summary,
    Task,
    Train,
    Update,
    decode,
    encode,
)
from crswin_nnunet.federated.models import write_model
from crswin_nnunet.federated.privacy.settings import SitePolicy
from crswin_nnunet.federated.settings import Limits
from crswin_nnunet.federated.site_state import SiteState
from crswin_nnunet.files import require_outside
from crswin_nnunet.inference.allowed import check_plans
from crswin_nnunet.plans.settings import Settings

_REQUESTS = (Describe, Prepare, Train, Evaluate, Deliver)


class SiteSpec(Settings):
    """All that makes a site. None of it comes from the server."""

    name: str
    data: Path  # a BraTS download or an nnU-Net raw dataset
    work: Path
    labels: str | None = None
    device: str | None = None
    limits: Limits = Limits()
    policy: SitePolicy = SitePolicy()


class Site:
    def __init__(self, spec: SiteSpec, data: LocalData | None = None) -> None:
        self.spec, self.device = spec, choose_device(spec.device)
        require_outside(spec.work, spec.data)
        self.data = data or LocalData(spec.data, spec.work, spec.labels)
        self.guard = SiteGuard(spec.name, spec.policy, self.data, spec.limits, gpu=self.device.type == "cuda")
        self.log, self.audit = spec.work / "site.log", spec.work / "audit.jsonl"
        self.error: str | None = None  # why the last request failed, in full, for the site's own people
        self._state: SiteState | None = None
        spec.work.mkdir(0o700, parents=True, exist_ok=True)  # it will hold scans

    def answer(self, data: bytes) -> bytes:
        self.error = None
        try:
            with self.log.open("a", encoding="utf-8") as log, contextlib.redirect_stdout(log):
                request = decode(data, *_REQUESTS, *self.guard.requests)
                reply = self.guard.admit(request) or self._handle(request)
                return self._audited(self.guard.release(request, reply))
        except Exception as error:
            self._log_error(error)
            cause = error.__cause__ if isinstance(error, Refusal) else None
            self.error, failure = str(cause or error), _failure(error)
        with contextlib.suppress(OSError):  # on a full disk, the server should still hear of the failure
            return self._audited(failure)
        return encode(failure)

    def _log_error(self, error: Exception) -> None:
        with contextlib.suppress(OSError), self.log.open("a", encoding="utf-8") as log:
            traceback.print_exception(error, file=log)

    def _audited(self, reply: Message) -> bytes:
        data = encode(reply)
        entry = {
            "version": 1,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "kind": type(reply).__name__,
            "fields": reply.model_dump(mode="json"),
            "tensors": len(reply.tensors),
            "bytes": len(data),
            "sha256": hashlib.sha256(data).hexdigest(),
        }
        with self.audit.open("a", encoding="utf-8") as audit:
            audit.write(json.dumps(entry) + "\n")
        return data

    def _handle(self, request: Message) -> Message:
        if isinstance(request, Describe):
            data, limits = self.data, self.spec.limits
            fingerprint = data.fingerprint() if request.fingerprint else None
            return Summary(
                cases=len(data.cases),
                description=data.description,
                fingerprint=fingerprint,
                limits=limits,
                gpu=self.device.type == "cuda",
            )
        assert isinstance(request, Prepare | Train | Evaluate | Deliver)
        state = self._take_up(request.task)
        learner = state.learner
        if isinstance(request, Prepare):
            return Ready(training_cases=len(learner.split.training), validation_cases=len(learner.split.validation))
        with state.restored(request):
            if isinstance(request, Train):
                return self._train(request, state)
            if isinstance(request, Evaluate):
                return learner.score(request.gradient)
            write_model(self.spec.work / "model", request.task, learner.trainer)
            return Done()

    def _take_up(self, task: Task) -> SiteState:
        if not self._state or self._state.learner.task != task:
            self._state = None
            try:
                check_plans(task.plans, "the server's plan", trainer=task.trainer)
            except CrswinError as error:
                raise Refusal(str(error)) from None  # it quotes only what the server sent
            self._state = SiteState(self.guard.learner(task, self.device), self.spec.work)
        return self._state

    def _train(self, request: Train, state: SiteState) -> Update:
        learner, limits = state.learner, self.spec.limits
        planned = learner.trainer.batch_size
        low, high = limits.batch_sizes(planned)
        if not limits.learning_rate[0] <= request.learning_rate <= limits.learning_rate[1]:
            raise Refusal(f"a learning rate of {request.learning_rate:g} times the plan's is outside its limits")
        if not low <= request.batch_size <= high:
            raise Refusal(f"a batch of {request.batch_size} is outside its limits")
        most_patches = limits.epochs[1] * learner.trainer.num_iterations_per_epoch * planned
        if (request.steps - 1) * request.batch_size > most_patches:
            raise Refusal(f"{request.steps} steps in one round are outside its limits")
        update = learner.train(request)
        state.save(request, update.steps)
        if not (request.score and learner.split.validation):
            return update
        score = learner.score(gradient=False)
        scored = {"dice": score.dice, "scored_patches": score.patches, "scoring_seconds": score.seconds}
        return update.model_copy(update=scored)


def _failure(error: Exception) -> Failure:
    """Any other error's text may name a case or a path."""
    if isinstance(error, Refusal):
        return Failure(reason=str(error)[:1000], spent=error.spent)
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return Failure(reason="it ran out of memory")
    return Failure(reason="it met an error, which its own site.log describes")
