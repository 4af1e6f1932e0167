"""Where a volume's voxels lie in space."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

# In voxels. Headers hold float32, so tools that write the same grid differ by rounding.
TOLERANCE = 0.02


@dataclass(frozen=True)
class Grid:
    """SimpleITK's geometry: LPS millimetres, axes in the order x, y, z. Arrays on it are indexed z, y, x."""

    size: tuple[int, ...]
    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    direction: tuple[float, ...]

    @classmethod
    def of(cls, image: sitk.Image | sitk.ImageFileReader) -> "Grid":
        """The three spatial axes of an image."""
        spacing = np.array(image.GetSpacing()[:3])
        # A header may hold a negative spacing. Reading an image moves its sign into the direction, and so do we.
        direction = np.reshape(image.GetDirection(), (image.GetDimension(), -1))[:3, :3] * np.sign(spacing)
        return cls(
            image.GetSize()[:3], tuple(abs(spacing).tolist()), image.GetOrigin()[:3], tuple(direction.ravel().tolist())
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size[::-1]

    @property
    def orientation(self) -> str:
        """Such as ``LPS`` or ``RAS``."""
        return str(sitk.DICOMOrientImageFilter_GetOrientationFromDirectionCosines(self.direction))

    def image(self, array: NDArray[Any]) -> sitk.Image:
        if array.shape != self.shape:
            raise ValueError(f"An array of shape {array.shape} does not fit a grid of shape {self.shape} (z, y, x).")
        image = sitk.GetImageFromArray(array)
        image.SetSpacing(self.spacing)
        image.SetOrigin(self.origin)
        image.SetDirection(self.direction)
        return image

    def difference(self, other: "Grid") -> str | None:
        """How this grid departs from ``other``, in words, or None if their voxels coincide."""
        if self.size != other.size:
            return f"size {_shown(self.size)} against {_shown(other.size)}"
        tolerance = TOLERANCE * min(other.spacing)
        if self == other or np.abs(self._corners() - other._corners()).max() <= tolerance:
            return None
        return ", ".join(
            f"{part} {_shown(getattr(self, part))} against {_shown(getattr(other, part))}"
            for part in ("spacing", "origin", "direction")
            if _shown(getattr(self, part)) != _shown(getattr(other, part))
        )

    def _corners(self) -> NDArray[np.float64]:
        indices = np.array(list(itertools.product(*((0, length) for length in self.size))))
        return np.array(self.origin) + (indices * self.spacing) @ np.reshape(self.direction, (3, 3)).T


def align(array: NDArray[Any], grid: Grid, target: Grid) -> NDArray[Any] | None:
    """``array`` as indexed on ``target``, its axes flipped and swapped if need be. None if the grids really differ."""
    if grid.orientation != target.orientation:
        turned = sitk.DICOMOrient(grid.image(array), target.orientation)
        array, grid = sitk.GetArrayFromImage(turned), Grid.of(turned)
    return array if grid.difference(target) is None else None


def _shown(numbers: tuple[float, ...]) -> str:
    return "(" + ", ".join(f"{round(number, 6) + 0:.7g}" for number in numbers) + ")"
