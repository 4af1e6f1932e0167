"""Where privacy takes hold of a site and of the server. Without privacy settings, nothing is changed."""

import functools
from pathlib import Path
from typing import ClassVar

import torch

from crswin_nnunet.federated.learner import Learner
from crswin_nnunet.federated.local_data import LocalData
from crswin_nnunet.federated.messages import (
    AtStep,
    Describe,
    Evaluate,
    Message,
    Prepare,
    Ready,
    Refusal,
    Summary,
    Task,
    Tensors,
    Train,
    Update,
)
from crswin_nnunet.federated.privacy.aggregation import Open, Sealer, SecureSummation
from crswin_nnunet.federated.privacy.cohort import Cohort, check_no_privacy_promised, list_ledger_names
from crswin_nnunet.federated.privacy.errors import require
from crswin_nnunet.federated.privacy.learners import PatientLearner, UpdateLearner
from crswin_nnunet.federated.privacy.public_plan import public_fingerprint
from crswin_nnunet.federated.privacy.rules import describe, protected
from crswin_nnunet.federated.privacy.settings import PrivacySettings, SitePolicy
from crswin_nnunet.federated.records import Round
from crswin_nnunet.federated.settings import Federation, Limits
from crswin_nnunet.federated.summation import Summation
from crswin_nnunet.federated.transport import Channel

__all__ = ["SiteGuard", "describe", "protected", "summation"]


class SiteGuard:
    """Sees each request before the site does, and each reply before it leaves. It refuses by raising ``Refusal``.

    It repeats the server's checks, because a site cannot know that the server has made them.
    """

    requests: ClassVar[tuple[type[Message], ...]] = (Open,)  # further kinds, which ``admit`` answers itself

    def __init__(self, name: str, policy: SitePolicy, data: LocalData, limits: Limits, gpu: bool = False) -> None:
        self.name, self.policy, self.data, self.limits, self.gpu = name, policy, data, limits, gpu
        self._sealer = Sealer(name, policy)
        self._cohort: Cohort | None = None
        self.news: str | None = None  # of the last request, for the site's own people
        if policy.budget:
            require("opacus", "--budget")
        if policy.min_sites:
            require("tenseal", "--min-sites")

    def admit(self, request: Message) -> Message | None:
        """A reply, or None to let the site answer."""
        self.news = None
        if isinstance(request, Open):  # It decrypts what the server has, and reads no case.
            return self._sealer.open(request)
        assert isinstance(request, Describe | Prepare | AtStep)
        privacy = request.privacy if isinstance(request, Describe) else request.task.privacy
        self._insist_on_policy(privacy)
        if not privacy.dp and self.policy.ledger.exists():  # for each request, since another run may charge meanwhile
            check_no_privacy_promised(self._ledger_names, self.policy)
        if privacy.dp or privacy.secure_aggregation:
            _refuse_leaks(request, privacy)
        if isinstance(request, Evaluate) and request.gradient and not self.policy.send_gradients:
            raise Refusal("it sends no gradients: use --reward shared, or have it add --send-gradients")
        return self._public_summary(request) if privacy.dp and isinstance(request, Describe) else None

    def learner(self, task: Task, device: torch.device) -> Learner:
        self._cohort = None
        if not task.privacy.dp:
            return Learner(task, self.data, self.data.split(task.fold), device)
        kind = PatientLearner if task.privacy.dp == "patients" else UpdateLearner
        self._cohort = Cohort(task, self.data.cases, self.name, self.policy)
        return kind(task, self.data, self._cohort, device)

    def release(self, request: Message, reply: Message) -> Message:
        if isinstance(reply, Ready) and self._cohort:
            return Ready(training_cases=self._cohort.sizes.training, validation_cases=self._cohort.sizes.held_out)
        if isinstance(reply, Update) and self._cohort:
            lifetime = self._cohort.lifetime_epsilon()
            self.news = f"Epsilon is {reply.epsilon:.3g} in this federation, and {lifetime:.3g} in all private ones."
            print(self.news)  # noqa: T201 - into site.log
        if isinstance(request, Train) and isinstance(reply, Update) and request.task.privacy.secure_aggregation:
            return self._sealer.seal(request, reply)
        return reply

    @functools.cached_property
    def _ledger_names(self) -> set[str]:
        return list_ledger_names(self.data.cases, self.name)

    def _insist_on_policy(self, privacy: PrivacySettings) -> None:
        if self.policy.budget and not privacy.dp:
            raise Refusal("it takes part only with differential privacy (--epsilon)")
        if self.policy.min_sites and not privacy.secure_aggregation:
            raise Refusal("it takes part only with --secure-aggregation")
        if privacy.secure_aggregation:
            _ = self._sealer.key  # fails now, not after a round of training

    def _public_summary(self, request: Describe) -> Summary:
        """The number of patients comes later, with noise."""
        description = self.data.description
        return Summary(
            cases=1,
            gpu=self.gpu,
            description=description,
            fingerprint=public_fingerprint(request.privacy, description) if request.fingerprint else None,
            limits=self.limits.model_copy(update={"batch_size": (1.0, 1.0), "epochs": (1.0, 1.0)}),
        )


def _refuse_leaks(request: Message, privacy: PrivacySettings) -> None:
    if (isinstance(request, Evaluate) and request.gradient) or (isinstance(request, Train) and request.score):
        raise Refusal("with privacy it sends neither gradients nor scores of its own weights")
    if privacy.dp and isinstance(request, Train) and request.seconds:
        raise Refusal("with differential privacy its steps cannot depend on the clock")
    if privacy.dp == "updates" and isinstance(request, Prepare | AtStep) and request.task.local_norms:
        raise Refusal("with noised updates it keeps no norms of its own")


def summation(settings: Federation, weights: Tensors, channel: Channel, folder: Path, record: Round) -> Summation:
    """An empty sum for this round's updates to ``weights``. ``folder`` holds the checkpoints."""
    if not settings.privacy.secure_aggregation:
        return Summation(weights)
    return SecureSummation(weights, channel, folder / f"summed_in_fold_{record.fold}.json", record.round)
