"""From a network's probabilities to a mask: thresholds, size filters and the rule for small enhancing tumour."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat

from crswin_nnunet.brats.editions import Convention
from crswin_nnunet.evaluation.instances import Instances
from crswin_nnunet.evaluation.voxels import Array, Floats, LabelledVoxels, select

if TYPE_CHECKING:
    from crswin_nnunet.inference.outputs import Outputs

PLAIN_THRESHOLD = 0.5
RegionName = Literal["WT", "TC", "ET", "CC", "RC", "GTV"]


class Postprocessing(BaseModel):
    """What is done to a prediction. The default is nnU-Net's plain mask.

    ``thresholds`` are probabilities. A component under its region's ``smallest_mm3`` joins the region around it, or the
    background, but the largest of the whole tumour always stays. If the enhancing tumour that is left totals under
    ``least_enhancing_mm3``, it becomes non-enhancing.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    version: Literal[1] = 1
    thresholds: dict[RegionName, Annotated[float, Field(gt=0, lt=1)]] = {}
    smallest_mm3: dict[RegionName, NonNegativeFloat] = {}
    least_enhancing_mm3: NonNegativeFloat = 0
    protocol: Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,32}$")] | None = None  # that it was tuned for

    @property
    def filters(self) -> bool:
        return any(self.smallest_mm3.values()) or self.least_enhancing_mm3 > 0

    @property
    def changes(self) -> bool:
        return self.filters or any(value != PLAIN_THRESHOLD for value in self.thresholds.values())

    def describe(self) -> str:
        parts = [f"{region} from probability {value:g}" for region, value in self.thresholds.items()]
        parts += [f"no {region} component under {size:g} mm³" for region, size in self.smallest_mm3.items() if size]
        if self.least_enhancing_mm3:
            parts.append(f"no ET if under {self.least_enhancing_mm3:g} mm³ in all")
        return "; ".join(parts) or "none"

    def mask(self, probabilities: Array, outputs: "Outputs", spacing: Sequence[float]) -> NDArray[np.uint8]:
        """The mask, in the model's labels, of ``probabilities`` (channel, z, y, x), which may be cropped."""
        mask = self.painted(probabilities, outputs)
        return self.filtered(mask, outputs.convention, spacing) if outputs.convention else mask

    def painted(self, probabilities: Array, outputs: "Outputs") -> NDArray[np.uint8]:
        """The mask before any filter. A softmax has no thresholds: its most probable label wins."""
        if outputs.painted is None:
            return np.array([values[0] for values in outputs.values], np.uint8)[probabilities.argmax(axis=0)]
        convention = outputs.convention
        thresholds = (
            {convention.values_of(name): value for name, value in self.thresholds.items()} if convention else {}
        )
        mask = np.zeros(probabilities.shape[1:], np.uint8)
        for channel, values, paint in zip(probabilities, outputs.values, outputs.painted, strict=True):
            mask[channel > thresholds.get(tuple(sorted(values)), PLAIN_THRESHOLD)] = paint
        return mask

    def filtered(self, mask: NDArray[np.uint8], convention: Convention, spacing: Sequence[float]) -> NDArray[np.uint8]:
        """``mask`` without what is too small. ``spacing`` is in mm, in any order."""
        if not self.filters:
            return mask
        labelled = LabelledVoxels.of(mask)
        result = np.zeros(mask.shape, np.uint8)
        result.ravel()[labelled.positions] = Components(labelled, convention, spacing).labels_after(self)
        return result


class Components:
    """The 26-connected components of a mask's regions, found once for any number of settings."""

    def __init__(self, labelled: LabelledVoxels, convention: Convention, spacing: Sequence[float]) -> None:
        self.labelled, self.convention, self.voxel_mm3 = labelled, convention, float(math.prod(spacing))
        self._volumes: dict[str, Floats] = {}

    def volumes(self, region: str) -> Floats:
        """For each labelled voxel, the mm³ of its component of ``region``. Infinite where no filter applies."""
        if region not in self._volumes:
            inside = np.isin(self.labelled.labels, self.convention.values_of(region))
            instances = Instances.of(select(self.labelled.voxels, inside))
            by_id = instances.sizes * self.voxel_mm3
            if region == self.convention.region_names[0]:  # A filter tuned on large tumours must not erase a small one.
                by_id[by_id == by_id.max()] = np.inf
            self._volumes[region] = np.full(len(inside), np.inf)
            self._volumes[region][inside] = by_id[instances.ids]
        return self._volumes[region]

    def labels_after(self, settings: Postprocessing) -> NDArray[np.uint8]:
        """The new label of each labelled voxel."""
        labels = self.labelled.labels.astype(np.uint8)
        smallest = {str(region): size for region, size in settings.smallest_mm3.items()}
        # Inner regions go first, so that a component that is dropped takes all that it holds along.
        for region in reversed(self.convention.region_names):
            if smallest.get(region):
                labels[self.volumes(region) < smallest[region]] = self._value_around(region)
        enhancing = labels == self.convention.tissues.get("ET", -1)
        if 0 < np.count_nonzero(enhancing) * self.voxel_mm3 < settings.least_enhancing_mm3:
            labels[enhancing] = self._value_around("ET")
        return labels

    def _value_around(self, region: str) -> int:
        """The label of the smallest region that holds ``region``, or the background's."""
        painted = zip(self.convention.regions.values(), self.convention.painted_values, strict=True)
        around = [paint for values, paint in painted if set(values) > set(self.convention.values_of(region))]
        return around[-1] if around else 0
