"""What is written down of each round: one line of ``rounds.jsonl``."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import atomic_file

ROUNDS = "rounds.jsonl"


class Action(NamedTuple):
    """Multipliers on the plan's values."""

    learning_rate: float = 1.0
    batch_size: float = 1.0
    epochs: float = 1.0


class SiteRound(BaseModel):
    action: Action | None = None  # None if the site was not asked to train
    batch_size: int | None = None
    steps: int = 0  # that went into the model
    patches: int = 0
    reward_patches: int = 0
    training_seconds: float = 0
    validation_seconds: float = 0
    training_loss: float | None = None
    dice: float | None = None  # of the new global model
    loss: float | None = None
    own_dice: float | None = None  # of the site's weights before averaging
    alignment: float | None = None  # the cosine between the site's change and the mean one
    contribution: float | None = None  # the rise in validation loss without the site's change
    reward: float | None = None
    epsilon: float | None = None
    bytes_down: int = 0
    bytes_up: int = 0
    failure: str | None = None


class Round(BaseModel):
    version: Literal[1] = 1
    fold: str
    round: int  # from 1
    seconds: float = 0
    dice: float | None = None
    loss: float | None = None
    sites: dict[str, SiteRound] = Field(default_factory=dict)

    @property
    def patches(self) -> int:
        return sum(site.patches + site.reward_patches for site in self.sites.values())

    @property
    def simulated_seconds(self) -> float:
        """As FeTS counts: the sites work side by side, and a round lasts as long as its slowest."""
        return max(site.training_seconds + site.validation_seconds for site in self.sites.values())


def append_round(file: Path, record: Round) -> None:
    with file.open("a", encoding="utf-8") as log:
        log.write(record.model_dump_json(exclude_none=True) + "\n")
        log.flush()
        os.fsync(log.fileno())


def read_rounds(file: Path) -> Iterator[Round]:
    """A last line with no end is what a killed writer left, and is skipped."""
    with file.open("rb") as log:
        for number, line in enumerate(log, start=1):
            try:
                yield Round.model_validate_json(line)
            except ValidationError:
                if line.endswith(b"\n"):
                    raise CrswinError(
                        f"Line {number} of {file} is not a round of a federation. Check the file."
                    ) from None


def keep_rounds(file: Path, fold: str, rounds: int) -> None:
    """Drop the lines of ``fold`` that its checkpoint does not cover."""
    with atomic_file(file) as partial, partial.open("w", encoding="utf-8") as log:
        for record in read_rounds(file) if file.exists() else ():
            if record.fold != fold or record.round <= rounds:
                log.write(record.model_dump_json(exclude_none=True) + "\n")


def read_schedule(source: Path) -> list[Mapping[str, Action]]:
    """Each round's choices in the first fold of a run, which is named by its folder or its ``rounds.jsonl``."""
    file = source / ROUNDS if source.is_dir() else source
    rounds = list(read_rounds(file))
    if not rounds:
        raise CrswinError(f"{file} holds no rounds to replay. Name the {ROUNDS} of a finished run.")
    first = (record for record in rounds if record.fold == rounds[0].fold)
    return [{name: site.action for name, site in record.sites.items() if site.action} for record in first]


def convergence_score(rounds: list[Round]) -> float | None:
    """FeTS's score: the area under the best Dice so far, over simulated time, as a share of that time."""
    best = area = total = 0.0
    for record in rounds:
        best = max(best, record.dice or 0)
        area, total = area + best * record.simulated_seconds, total + record.simulated_seconds
    return area / total if total and any(record.dice is not None for record in rounds) else None
