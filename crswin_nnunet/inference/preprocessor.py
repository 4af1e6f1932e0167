"""From scans to a network's input and from its logits back, as nnU-Net's ``DefaultPreprocessor`` and export do it."""

import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.inference.allowed import NORMALISATIONS, READERS
from crswin_nnunet.inference.scans import Scans
from crswin_nnunet.preprocessing.resampling import resample

Channels = NDArray[np.float32]
MAX_VOXELS = 150_000_000  # of one channel at the model's spacing: 45 times a brain at 1 mm
_OPPOSITE = dict(zip("LRPASI", "RLAPIS", strict=True))


@dataclass(frozen=True)
class _Layout:
    """How the axes of a scan become the network's: first put in ``order``, then some of them ``flipped``."""

    order: tuple[int, ...]
    flipped: tuple[int, ...]
    spacing: list[float]  # the scan's, in the network's order

    def forward(self, volume: NDArray[Any]) -> NDArray[Any]:
        return np.flip(volume.transpose(self.order), self.flipped)

    def backward(self, channels: Channels) -> Channels:
        unflipped = np.flip(channels, tuple(axis + 1 for axis in self.flipped))
        return unflipped.transpose(0, *np.argsort(self.order) + 1)


class Preprocessor:
    """It crops before it turns and converts, so that only the head is ever copied."""

    def __init__(self, plans: Mapping[str, Any], configuration: Mapping[str, Any], sequences: Sequence[str]) -> None:
        self._orientation = READERS[plans["image_reader_writer"]]
        self._transposed = plans["transpose_forward"]
        self._spacing = configuration["spacing"]
        self._resampling = {
            use: (configuration[f"resampling_fn_{use}"], configuration[f"resampling_fn_{use}_kwargs"])
            for use in ("data", "probabilities")
        }
        statistics = plans["foreground_intensity_properties_per_channel"]
        schemes = zip(
            sequences, configuration["normalization_schemes"], configuration["use_mask_for_norm"], strict=True
        )
        self._normalisers = {
            sequence: getattr(importlib.import_module(NORMALISATIONS[name]), name)(masked, statistics[str(channel)])
            for channel, (sequence, name, masked) in enumerate(schemes)
        }

    def network_input(self, scans: Scans) -> Channels:
        layout = self._layout(scans.grid)
        inside, spacing = layout.forward(scans.inside), self._network_spacing(layout)
        shape = [round(old / new * n) for old, new, n in zip(layout.spacing, spacing, inside.shape, strict=True)]
        if not 0 < math.prod(shape) <= MAX_VOXELS:
            raise CrswinError(
                f"At the model's spacing the scans would have {' x '.join(map(str, shape))} voxels, and the limit is "
                f"{MAX_VOXELS:,}. Check the voxel size in their headers, {scans.grid.spacing} mm."
            )
        outside = np.ascontiguousarray(inside).view(np.int8) - np.int8(1)  # nnU-Net's mark for it is -1
        image = np.empty((len(self._normalisers), *inside.shape), np.float32)
        for channel, (sequence, normaliser) in zip(image, self._normalisers.items(), strict=True):
            channel[:] = layout.forward(scans.arrays[sequence])
            with np.errstate(over="ignore", invalid="ignore"):
                channel[:] = normaliser.run(channel, outside)
            if not (np.isfinite(channel).all() and channel.any()):
                raise CrswinError(f"The {sequence} scan is blank, or has extreme values. Check the file.")
        return resample(image, shape, (layout.spacing, spacing), *self._resampling["data"])

    def on_scans(self, logits: Channels, scans: Scans) -> Channels:
        """The network's output as indexed inside the box of ``scans``."""
        layout = self._layout(scans.grid)
        shape, spacings = layout.forward(scans.inside).shape, (self._network_spacing(layout), layout.spacing)
        return layout.backward(resample(logits, shape, spacings, *self._resampling["probabilities"]))

    def _network_spacing(self, layout: _Layout) -> list[float]:
        """A 2D network keeps the distance between slices."""
        return [*layout.spacing[: 3 - len(self._spacing)], *self._spacing]

    def _layout(self, grid: Grid) -> _Layout:
        letters = grid.orientation[::-1]
        wanted = [(self._orientation or grid.orientation)[::-1][axis] for axis in self._transposed]
        order = tuple(letters.index(letter if letter in letters else _OPPOSITE[letter]) for letter in wanted)
        flipped = tuple(axis for axis, letter in enumerate(wanted) if letter not in letters)
        return _Layout(order, flipped, [grid.spacing[::-1][axis] for axis in order])
