"""nnU-Net's augmented patches, from fewer voxel reads.

nnU-Net reads a box of four times the patch's volume, in case the patch is rotated or scaled, which most are not. Here
the transform is drawn first and only what it covers is read. Drawing and augmenting are separate steps, so that the
voxels can be read in between. From the same random numbers, both loaders give the same patch.
"""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

from crswin_nnunet.devices import move_to_device
from crswin_nnunet.trainers.augmentation import OUTSIDE_LABEL, adapt_transform, apply_transforms, resample_patch
from crswin_nnunet.trainers.case_cache import CaseCache, Voxels

_GEOMETRIC_TRANSFORMS = (SpatialTransform, Convert2DTo3DTransform, Convert3DTo2DTransform)


class PatchCrop(NamedTuple):
    """The part of a case that one patch needs.

    Attributes:
        case_name: The case.
        wait_for_voxels: Returns the voxels that lie inside the case.
        padding: The argument of ``F.pad`` that adds the rest.
        theta: Maps the patch into the padded crop. None if that is the patch already.
    """

    case_name: str
    wait_for_voxels: Callable[[], Voxels]
    padding: list[int]
    theta: Tensor | None


class PatchSampler:
    """Takes the sampling and the transforms of a stock ``loader``, reads from ``cache`` and augments on ``device``."""

    def __init__(
        self, loader: nnUNetDataLoader, cache: CaseCache, device: torch.device, label_values: Sequence[int]
    ) -> None:
        self.cache = cache
        self.device = device
        self._loader = loader
        self._label_values = label_values
        self._patch_size = np.array(loader.final_patch_size)  # a slice has a first axis of 1
        transforms = loader.transforms.transforms
        self._spatial = copy(next((step for step in transforms if isinstance(step, SpatialTransform)), None))
        if self._spatial:  # it only draws the matrix here, so its grid can be one voxel
            self._spatial.patch_size = (1,) * len(self._spatial.patch_size)
        self._transforms = [
            adapt_transform(step, device) for step in transforms if not isinstance(step, _GEOMETRIC_TRANSFORMS)
        ]

    def draw_crop(self, case_name: str, force_foreground: bool) -> PatchCrop:
        """Draw the position, rotation and scale of a patch, and start reading its voxels."""
        case = self.cache.open_case(case_name)
        shape = case.image.shape[1:]
        low, high = map(np.array, self._loader.get_bbox(shape, force_foreground, case.class_locations))
        matrix = self._draw_matrix()
        if matrix is None:
            start = low + (high - low) // 2 - self._patch_size // 2
            end = start + self._patch_size
            theta = None
        else:
            centre = (low + high - 1) / 2
            half_extent = np.abs(matrix) @ (self._patch_size - 1) / 2
            start = np.maximum.reduce([np.floor(centre - half_extent).astype(int), low, 0 * low])
            end = np.minimum.reduce([np.ceil(centre + half_extent).astype(int) + 1, high, shape])
            theta = _compute_theta(matrix, centre, self._patch_size, start, end)
        inner_start, inner_end = np.clip([start, end], 0, shape)
        box = tuple(map(slice, inner_start.tolist(), inner_end.tolist()))
        padding = np.stack([inner_start - start, end - inner_end], axis=1)[::-1].ravel().tolist()
        return PatchCrop(case_name, self.cache.start_reading(case, box), padding, theta)

    @torch.no_grad()
    def build_batch(self, crops: Sequence[PatchCrop]) -> dict[str, Any]:
        """Augment ``crops`` into one of nnU-Net's batches, on the device."""
        data, target = tree_map(lambda *tensors: torch.stack(tensors), *map(self._augment_crop, crops))
        return {"data": data, "target": target, "keys": [crop.case_name for crop in crops]}

    def _draw_matrix(self) -> NDArray[np.float64] | None:
        if not self._spatial:
            return None
        affine = self._spatial.get_parameters(image=torch.empty(1, *self._spatial.patch_size))["affine"]
        if affine is None:
            return None
        matrix = np.eye(3)  # slices and thin patches rotate in their plane only
        matrix[-len(affine) :, -len(affine) :] = affine
        return matrix

    def _augment_crop(self, crop: PatchCrop) -> tuple[Tensor, Any]:
        image, labels = (move_to_device(tensor, self.device) for tensor in crop.wait_for_voxels())
        # F.pad copies even if it adds nothing, so the transforms never write into the cache.
        image = F.pad(image, crop.padding).float()
        labels = F.pad(labels, crop.padding, value=OUTSIDE_LABEL)
        theta = crop.theta
        patch_size = self._patch_size.tolist()
        if self._loader.patch_size_was_2d:
            image = image[:, 0]
            labels = labels[:, 0]
            patch_size = patch_size[1:]
            theta = None if theta is None else theta[:2, [0, 1, 3]]
        if theta is not None:
            image, labels = resample_patch(image, labels, theta, patch_size, self._label_values)
        return apply_transforms(self._transforms, image, labels)


def _compute_theta(
    matrix: NDArray[Any], centre: NDArray[Any], patch_size: NDArray[Any], start: NDArray[Any], end: NDArray[Any]
) -> Tensor:
    """Return the matrix of ``affine_grid``, in which the patch and the crop each span -1 to 1 and x comes first."""
    half_size = (end - start) / 2
    linear = matrix * (patch_size / 2) / half_size[:, None]
    translation = (centre - (start + end - 1) / 2) / half_size
    return torch.from_numpy(np.column_stack([linear[::-1, ::-1], translation[::-1]])).float()
