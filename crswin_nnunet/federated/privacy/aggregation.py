"""Secure aggregation: the sites encrypt their changes, the server adds them, and one site decrypts the sum."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from crswin_nnunet.federated.messages import Failure, Message, Receipt, Refusal, Tensors, Train, Update
from crswin_nnunet.federated.privacy.encryption import EncryptedSum, SiteKey
from crswin_nnunet.federated.privacy.settings import SitePolicy
from crswin_nnunet.federated.privacy.vectors import as_tensors, as_vector
from crswin_nnunet.federated.summation import Summation
from crswin_nnunet.federated.transport import Channel
from crswin_nnunet.files import read_json, write_json

FEWEST_SITES = 2
_LARGEST_SHARE = 0.99  # of the weight; beyond it, a sum is one site's update in all but name
_SUM = "sum"


class Open(Message):
    """Asks for ``Opened``. The tensors are the encrypted sum of the updates with these receipts."""

    receipts: list[Receipt]


class Opened(Message):
    """The tensor is the weighted sum of the changes, in float64."""


def _refuse_small_sum(receipts: Sequence[Receipt], fewest: int) -> None:
    weights = {receipt.site: receipt.weight for receipt in receipts}
    if len(weights) != len(receipts):
        raise Refusal("the sum holds a site twice")
    if len(weights) < fewest:
        raise Refusal(f"a sum of {len(weights)} update(s) is not decrypted, since at least {fewest} are needed")
    if max(weights.values()) > _LARGEST_SHARE * sum(weights.values()):
        raise Refusal(f"one site has over {_LARGEST_SHARE:.0%} of the weight, so the sum would show its update")


class SecureSummation(Summation):
    """The server's part.

    A round that is repeated after a crash has the same updates, so two sums over different sites would give one away.
    ``record`` is a file that holds the sites of the last sum, and their round.
    """

    def __init__(self, weights: Tensors, channel: Channel, record: Path, round_number: int) -> None:
        super().__init__(weights)
        self._record, self._round = record, round_number
        last = read_json(record) if record.exists() else {}
        self._summed_before: list[str] = last["sites"] if last.get("round") == round_number else []
        self._channel, self._size = channel, sum(tensor.numel() for tensor in weights.values())
        self._encrypted = EncryptedSum(self._size)
        self._receipts: list[Receipt] = []
        self._senders: list[str] = []

    def add(self, site: str, update: Update, weight: float) -> None:
        """The site has applied its weight already."""
        if not update.receipt:
            raise Refusal("its update is not encrypted")
        if self._summed_before and site not in self._summed_before:
            raise Refusal("this round was summed without it before, and the two sums would show its update")
        self._encrypted.add(update.tensors)
        self._receipts.append(update.receipt)
        self._senders.append(site)

    def mean_change(self) -> Tensors:
        """Raises ``Refusal`` if no site decrypts the sum."""
        _refuse_small_sum(self._receipts, FEWEST_SITES)
        if missing := [site for site in self._summed_before if site not in self._senders]:
            raise Refusal(
                f"it was summed before with {', '.join(missing)}, whose update a second sum would give away. Repeat "
                f"the command when they are back or, if nobody has kept the first sum, delete {self._record.name}"
            )
        write_json(self._record, {"version": 1, "round": self._round, "sites": self._senders})
        request, reasons = Open(tensors=self._encrypted.ciphertext(), receipts=self._receipts), []
        for site in self._senders:
            [(_, reply)] = self._channel.ask([site], lambda _: request, Opened)
            total = reply.tensors.get(_SUM, torch.empty(0))
            if total.shape == (self._size,) and total.isfinite().all():
                return as_tensors(total.double() / sum(receipt.weight for receipt in self._receipts), self.weights)
            reasons.append(f"{site}: {reply.reason if isinstance(reply, Failure) else 'its answer is unusable'}")
        if not self._summed_before:
            self._record.unlink()
        raise Refusal(f"no site decrypted the sum ({'; '.join(reasons)})")


@dataclass(frozen=True)
class _Sent:
    receipt: Receipt
    subject: bytes
    size: int


class Sealer:
    """A site's part. It decrypts one sum for each update that it has sent, and only a sum that holds that update."""

    def __init__(self, site: str, policy: SitePolicy) -> None:
        self._site, self._policy = site, policy
        self._sent: _Sent | None = None

    @cached_property
    def key(self) -> SiteKey:
        if not (self._policy.key and self._policy.key.exists()):
            raise Refusal("it has no key for secure aggregation. Provision the kits with the extra privacy installed")
        return SiteKey(self._policy.key)

    def seal(self, request: Train, update: Update) -> Update:
        start = as_vector(request.tensors)
        # With the weights in the subject, a server that gives each site a model of its own gets no sum.
        subject = hashlib.sha256(f"{request.task.run} {request.task.fold} {request.round} ".encode())
        subject.update(start.numpy().data)
        change = as_vector(update.tensors).double().sub_(start).numpy()
        ciphertext, receipt = self.key.seal(change, request.weight, subject.digest(), self._site)
        self._sent = _Sent(receipt, subject.digest(), len(change))
        return update.model_copy(update={"tensors": ciphertext, "receipt": receipt})

    def open(self, request: Open) -> Opened:
        sent, self._sent = self._sent, None
        if not sent or sent.receipt not in request.receipts:
            raise Refusal("it decrypts only one sum a round, which must hold its own update")
        _refuse_small_sum(request.receipts, self._policy.min_sites or FEWEST_SITES)
        total = self.key.open(request.tensors, sent.size, sent.subject, request.receipts)
        return Opened(tensors={_SUM: torch.from_numpy(total)})
