"""What is in the masks, and what that says about a submission. No organiser's validator looks at it."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from crswin_nnunet.brats.editions import Convention
from crswin_nnunet.evaluation.pairing import some_of
from crswin_nnunet.evaluation.voxels import Array, Box, LabelledVoxels
from crswin_nnunet.submission.challenges import Challenge

_MOST_OUTSIDE = 0.2  # of the tumour, on blank voxels of the scan
_ENOUGH_CASES = 5  # among which some tumour surely enhances


@dataclass(frozen=True)
class Contents:
    values: list[int]
    inside_out: bool  # more of the tumour's surface is non-enhancing core than oedema
    outside_head: bool
    digest: bytes

    @classmethod
    def of(cls, mask: LabelledVoxels, scan: Array, convention: Convention) -> Self:
        surface = _labels_at_surface(mask)
        core, oedema = (np.count_nonzero(surface == convention.tissues.get(name, -1)) for name in ("NETC", "ED"))
        outside = np.count_nonzero(scan.take(mask.positions) == 0)
        digest = hashlib.sha256(mask.positions.tobytes() + mask.labels.tobytes()).digest()
        return cls(mask.values, bool(core > oedema), bool(outside > _MOST_OUTSIDE * len(mask.labels)), digest)


def _labels_at_surface(mask: LabelledVoxels) -> Array:
    box = Box.around(mask.voxels, margin=1)
    positions = box.positions(mask.voxels)
    filled = box.mask(positions)
    enclosed = np.logical_and.reduce([filled[positions - step] & filled[positions + step] for step in box.strides])
    return mask.labels[~enclosed]


def doubts_about_labels(masks: Mapping[str, Contents], challenge: Challenge) -> Iterator[str]:
    """Signs that the values are legal, but mean other tissues than the organisers will take them for."""
    tissues, filled = challenge.convention.tissues, [mask for mask in masks.values() if mask.values]
    inside_out = sum(mask.inside_out for mask in filled)
    # Children's tumours often have no oedema round them.
    if 2 * inside_out > len(filled) and challenge.edition.numbering != "PED":
        yield (
            f"In {inside_out} of {len(filled)} tumours the outside is mostly label {tissues['NETC']} (necrosis) and "
            f"not {tissues['ED']} (oedema). The two look swapped, as they are in nnU-Net's converted labels."
        )
    if "ET" in tissues and len(filled) >= _ENOUGH_CASES and not any(tissues["ET"] in mask.values for mask in filled):
        yield f"No mask has label {tissues['ET']}, which is enhancing tumour in {challenge.name}."


def remarks_on(masks: Mapping[str, Contents], challenge: Challenge) -> Iterator[str]:
    if empty := [name for name, mask in masks.items() if not mask.values]:
        yield f"These masks are empty: {some_of(empty)}."
    used = {value for mask in masks.values() for value in mask.values}
    if used and (unused := [f"{v} ({name})" for name, v in challenge.convention.tissues.items() if v not in used]):
        yield f"These labels of {challenge.name} are in no mask: {', '.join(unused)}."
    if astray := [name for name, mask in masks.items() if mask.outside_head]:
        yield f"Much of the tumour lies outside the head, as when axes are flipped or swapped: {some_of(astray)}."
    first_with = {mask.digest: name for name, mask in reversed(list(masks.items()))}
    copies = [
        f"{name} as {first_with[mask.digest]}"
        for name, mask in masks.items()
        if mask.values and first_with[mask.digest] != name
    ]
    if copies:
        yield f"Different cases have the same mask: {some_of(copies)}."
