"""All that crosses between the server and a site: listed fields and named tensors, as one safetensors file."""

import json
from typing import Annotated, Any, Literal, TypeVar

import safetensors.torch
import torch
from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError
from safetensors import SafetensorError

from crswin_nnunet.brats.datasets import convention_of_dataset, sequences_of_dataset
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.privacy.settings import PrivacySettings
from crswin_nnunet.federated.settings import Fingerprint, Fold, Limits, Share
from crswin_nnunet.plans.settings import Settings

Tensors = dict[str, torch.Tensor]
RunId = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]  # tells one federation's state from another's
_FIELDS = "fields.json"  # the tensor that holds the bytes of all other fields
_VERSION = 1


class Refusal(CrswinError):
    """An error whose text may leave a site. It names no case, path or host."""

    spent = False


class Message(Settings):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    tensors: Tensors = Field(default_factory=dict, exclude=True, repr=False)


M = TypeVar("M", bound=Message)


def encode(message: Message) -> bytes:
    fields = {"version": _VERSION, "kind": type(message).__name__, "fields": message.model_dump(mode="json")}
    text = torch.frombuffer(bytearray(json.dumps(fields).encode()), dtype=torch.uint8)
    return safetensors.torch.save({_FIELDS: text} | {name: t.contiguous() for name, t in message.tensors.items()})


def decode(data: bytes, *kinds: type[M]) -> M:
    """The message in ``data``, which must be of one of these kinds."""
    try:
        tensors = safetensors.torch.load(data)
        header = json.loads(tensors.pop(_FIELDS).numpy().tobytes())
        if header["version"] != _VERSION:
            raise Refusal("the message is of another release of crswin")
        kind = {kind.__name__: kind for kind in kinds}[header["kind"]]
        return kind.model_validate(header["fields"] | {"tensors": tensors})
    except ValidationError as error:
        raise Refusal(f"the message has {error.error_count()} invalid field(s)") from None
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise Refusal("the message is damaged or of an unexpected kind") from None


class Description(Settings):
    """The part of a ``dataset.json`` that says nothing of the cases."""

    channel_names: dict[str, str]
    labels: dict[str, int | list[int]]
    regions_class_order: list[int] | None = None
    file_ending: str
    overwrite_image_reader_writer: str

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def difference(self, other: "Description") -> str | None:
        """What would make one model wrong for both. Names may be spelt differently where their meaning is known."""
        ours, theirs = self._meaning(), other._meaning()
        return next((part for part in ours if ours[part] != theirs[part]), None)

    def _meaning(self) -> dict[str, Any]:
        content = self.as_json()
        names = convention_of_dataset(content) or [name.casefold() for name in self.labels]
        return {
            "channels": [name.casefold() for name in sequences_of_dataset(content)],
            "labels": (names, list(self.labels.values()), self.regions_class_order),
            "image readers": self.overwrite_image_reader_writer,
        }


class Task(Settings):
    """What is trained. Each request repeats it, so a site that was restarted needs no introduction."""

    run: RunId
    rounds: PositiveInt
    trainer: str
    configuration: Literal["2d", "3d_fullres"]
    plans: dict[str, Any]
    description: Description
    fold: Fold
    stream: NonNegativeInt  # the site's place in the list of sites, which gives it random numbers of its own
    local_norms: bool = False  # FedBN
    privacy: PrivacySettings = PrivacySettings()


# Requests


class Describe(Message):
    """Asks for a ``Summary``."""

    run: RunId
    fingerprint: bool
    privacy: PrivacySettings = PrivacySettings()


class Prepare(Message):
    """Asks the site to preprocess its cases and answer ``Ready``."""

    task: Task


class AtStep(Message):
    """A request with the global weights. ``step`` counts the site's steps that the server has accepted."""

    task: Task
    round: NonNegativeInt
    step: NonNegativeInt


class Train(AtStep):
    """Asks for an ``Update``."""

    steps: PositiveInt
    batch_size: PositiveInt
    learning_rate: PositiveFloat  # a multiplier on the trainer's own schedule
    progress: tuple[Share, Share]  # the stretch of that schedule which this round covers
    weight: PositiveFloat = 1  # that the server will give the update
    seconds: PositiveFloat | None = None  # after which to take no further step
    losses: list[float] = Field(default_factory=list)  # of each round's validation, for reduce-on-plateau
    proximal: NonNegativeFloat = 0  # FedProx's mu
    score: bool = False  # whether to validate the site's own weights afterwards


class Evaluate(AtStep):
    """Asks for a ``Score``."""

    gradient: bool = False


class Deliver(AtStep):
    """Asks the site to keep the finished model and answer ``Done``."""


# Replies


class Summary(Message):
    cases: PositiveInt
    description: Description
    fingerprint: Fingerprint | None
    limits: Limits
    gpu: bool = False


class Ready(Message):
    training_cases: PositiveInt
    validation_cases: NonNegativeInt


class Receipt(Settings):
    """Lets the other sites check that an encrypted update is part of a sum."""

    site: str
    weight: PositiveFloat
    nonce: str
    checksum: NonNegativeInt


class Update(Message):
    """The tensors are the site's weights after training or, with a ``receipt``, their encrypted change."""

    steps: PositiveInt
    patches: NonNegativeInt
    seconds: NonNegativeFloat = 0
    loss: float | None = None
    dice: Share | None = None  # of these weights on the site's validation patches
    scored_patches: NonNegativeInt = 0
    scoring_seconds: NonNegativeFloat = 0
    epsilon: NonNegativeFloat | None = None  # spent so far
    receipt: Receipt | None = None


class Score(Message):
    """The tensors, if asked for, are the gradient of the loss."""

    dice: Share | None  # None where there is nothing to find and nothing is found
    loss: float | None
    patches: NonNegativeInt
    seconds: NonNegativeFloat = 0


class Done(Message):
    pass


class Failure(Message):
    """In place of any reply. Transports use it too, for a site that is silent."""

    reason: Annotated[str, Field(max_length=2000)]
    spent: bool = False  # the site's privacy budget is used up, so it will not be back
