"""A model's probabilities for one case, in memory and as a file. No torch."""

import json
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crswin_nnunet.brats.editions import CONVENTIONS
from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import atomic_file
from crswin_nnunet.inference.outputs import Outputs
from crswin_nnunet.inference.postprocessing import Postprocessing
from crswin_nnunet.preprocessing.cropping import Box

_VERSION = 1
_STEPS = 4096  # a power of two, so that scaling is exact


@dataclass(frozen=True, eq=False)
class Probabilities:
    """``cropped`` is (channel, z, y, x) inside ``box`` on ``grid``. Outside it the scans are blank: all background."""

    cropped: NDArray[np.float32]
    box: Box
    grid: Grid
    outputs: Outputs

    @property
    def array(self) -> NDArray[np.float32]:
        """(channel, z, y, x) on the whole grid."""
        whole = np.zeros((len(self.cropped), *self.grid.shape), np.float32)
        if self.outputs.painted is None:
            whole[0] = 1
        whole[:, *self.box] = self.cropped
        return whole

    def labels(self, postprocessing: Postprocessing | None = None) -> NDArray[np.uint8]:
        """The mask on the whole grid, in the model's labels. Without ``postprocessing`` it is nnU-Net's."""
        mask = np.zeros(self.grid.shape, np.uint8)
        mask[self.box] = (postprocessing or Postprocessing()).mask(self.cropped, self.outputs, self.grid.spacing)
        return mask


def write_probabilities(probabilities: Probabilities, path: Path) -> None:
    """Write an ``.npz`` file, in steps of 1/4096. No voxel crosses 0.5 by that."""
    cropped, outputs = probabilities.cropped, probabilities.outputs
    steps = np.rint(cropped * _STEPS).astype(np.uint16)
    steps[(steps == _STEPS // 2) & (cropped > 0.5)] += 1
    description = {
        "version": _VERSION,
        "box": [[side.start, side.stop] for side in probabilities.box],
        "grid": asdict(probabilities.grid),
        "outputs": vars(outputs) | {"convention": outputs.convention.name if outputs.convention else None},
    }
    # NumPy's own savez_compressed has no quick level.
    with atomic_file(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in {"steps": steps, "description": np.array(json.dumps(description))}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def read_probabilities(path: Path) -> Probabilities:
    """What ``crswin predict --probabilities`` wrote."""
    try:
        with np.load(path) as archive:
            description = json.loads(str(archive["description"]))
            if description["version"] != _VERSION:
                raise CrswinError(f"{path} has format {description['version']}. Upgrade crswin to read it.")
            cropped = archive["steps"] / np.float32(_STEPS)
        outputs = description["outputs"]
        outputs["convention"] = outputs["convention"] and CONVENTIONS[outputs["convention"]]
        box = tuple(slice(*side) for side in description["box"])
        return Probabilities(cropped, box, Grid(**_frozen(description["grid"])), Outputs(**_frozen(outputs)))
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise CrswinError(f"{path} holds no probabilities of crswin's ({error}). Predict the case again.") from None


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
