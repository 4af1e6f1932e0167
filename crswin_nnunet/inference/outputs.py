"""What the output channels of a network stand for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from crswin_nnunet.brats.datasets import convention_of_dataset
from crswin_nnunet.brats.editions import Convention


@dataclass(frozen=True)
class Outputs:
    """In channel order: regions under a sigmoid each, or all labels, the background first, under one softmax."""

    names: tuple[str, ...]
    values: tuple[tuple[int, ...], ...]  # the labels that make up each channel
    painted: tuple[int, ...] | None  # the label that each region is painted with; None for a softmax
    convention: Convention | None  # None if the labels are not BraTS's

    @classmethod
    def of(cls, dataset_json: Mapping[str, Any]) -> Self:
        """As nnU-Net's ``LabelManager`` reads a ``dataset.json``."""
        labels = {name: tuple(map(int, np.atleast_1d(values))) for name, values in dataset_json["labels"].items()}
        labels.pop("ignore", None)
        convention = convention_of_dataset(dataset_json)
        if all(len(values) == 1 for values in labels.values()):
            name_of = {values: name for name, values in labels.items()}
            return cls(tuple(name_of[values] for values in sorted(name_of)), tuple(sorted(name_of)), None, convention)
        regions = {name: values for name, values in labels.items() if any(values)}
        painted = tuple(map(int, dataset_json["regions_class_order"]))
        if len(painted) != len(regions):
            raise ValueError("regions_class_order needs one value a region")
        return cls(tuple(regions), tuple(regions.values()), painted, convention)

    @property
    def meanings(self) -> list[frozenset[str | int]]:
        """Each channel's tissues if the labels are BraTS's, else its label values."""
        convention = self.convention
        return [frozenset(convention.meaning_of(values) or () if convention else values) for values in self.values]

    def channels_of(self, other: "Outputs") -> list[list[int]] | None:
        """For each channel of ``other``, those of ours that add up to it. None if one cannot be made of ours."""
        if not (self.convention and other.convention) and self.names != other.names:
            return None  # only the names say that two models mean the same by a value
        found = [self._parts(meaning) for meaning in other.meanings]
        covers_all = frozenset().union(*self.meanings) - {0} == frozenset().union(*other.meanings) - {0}
        return found if all(found) and covers_all and (other.painted or not self.painted) else None

    def _parts(self, meaning: frozenset[str | int]) -> list[int]:
        if meaning in self.meanings:
            return [self.meanings.index(meaning)]
        # Only the channels of a softmax exclude each other.
        return [] if self.painted else [at for at, own in enumerate(self.meanings) if own and own <= meaning]
