"""The server's state after a round, as one file that is replaced whole."""

from pathlib import Path

from pydantic import Field

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.agent import Policy
from crswin_nnunet.federated.messages import Message, Refusal, Tensors, decode, encode
from crswin_nnunet.federated.pacing import Member, Spent
from crswin_nnunet.federated.records import Round
from crswin_nnunet.federated.tensors import prefixed, section
from crswin_nnunet.files import atomic_file


class Checkpoint(Message):
    """It holds no random state, because each round's random numbers are made from the seed and the round's number."""

    model_config = Message.model_config | {"frozen": False}

    members: dict[str, Member]
    steps: dict[str, int]  # that each site has put into the model
    spent: Spent = Field(default_factory=Spent)
    policy: Policy = Field(default_factory=Policy)
    losses: list[float] = Field(default_factory=list)
    last: Round | None = None
    published: int | None = None  # the round that the model folder holds

    weights: Tensors = Field(default_factory=dict, exclude=True, repr=False)
    moments: Tensors = Field(default_factory=dict, exclude=True, repr=False)

    def save(self, file: Path) -> None:
        tensors = {key: value for part in _PARTS for key, value in prefixed(part, getattr(self, part)).items()}
        with atomic_file(file) as partial:
            partial.write_bytes(encode(self.model_copy(update={"tensors": tensors})))

    @classmethod
    def load(cls, file: Path) -> "Checkpoint":
        try:
            stored = decode(file.read_bytes(), cls)
        except Refusal:
            raise CrswinError(f"{file} is damaged or of another release. Restore it, or choose a new folder.") from None
        return stored.model_copy(update={part: section(part, stored.tensors) for part in _PARTS} | {"tensors": {}})


_PARTS = ("weights", "moments")
