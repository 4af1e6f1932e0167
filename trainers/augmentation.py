"""Applies nnU-Net's transforms on any device. All random decisions are drawn on the host, which never waits."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
import torch.nn.functional as F
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform
from torch import Tensor

from crswin_nnunet.devices import move_to_device

OUTSIDE_LABEL = -1  # nnU-Net's label for what lies outside the brain or the scan
_LABELS_PER_CALL = 4


class _DeviceBlur(GaussianBlurTransform):
    """nnU-Net's blur, with its kernel made on the image's device."""

    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        with img.device:
            return super()._apply_to_image(img, **params)


def adapt_transform(transform: Any, device: torch.device) -> Any:
    """Return a copy of ``transform`` for ``device``. Two of nnU-Net's transforms hold or make tensors on the CPU."""
    transform = copy(transform)
    if isinstance(transform, ConvertSegmentationToRegionsTransform):
        transform.regions = [move_to_device(region.short(), device) for region in transform.regions]
    elif isinstance(blur := getattr(transform, "transform", None), GaussianBlurTransform):
        options = (blur.blur_sigma, blur.synchronize_channels, blur.synchronize_axes, blur.p_per_channel)
        transform.transform = _DeviceBlur(*options)
    return transform


def apply_transforms(transforms: Sequence[Any], image: Tensor, labels: Tensor) -> tuple[Tensor, Any]:
    """Return the transformed image and target. ``image`` and ``labels`` may be overwritten."""
    sample = {"image": image, "segmentation": labels}
    # get_parameters draws on the device of the image that is passed to it, and reads the result back.
    placeholder = torch.empty(()).expand(image.shape)
    for transform in transforms:
        if isinstance(transform, RandomTransform):
            if not transform.get_parameters()["apply_transform"]:
                continue
            transform = transform.transform
        parameters = transform.get_parameters(image=placeholder)
        if "apply_idx" in parameters:  # the noise transform passes it to a kernel; other parameters are read as scalars
            parameters["apply_idx"] = move_to_device(parameters["apply_idx"], image.device)
        sample = transform.apply(sample, **parameters)
    return sample["image"], sample["segmentation"]


def resample_patch(
    image: Tensor, labels: Tensor, theta: Tensor, patch_size: Sequence[int], label_values: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Sample a patch along the affine map ``theta``, which is in ``affine_grid``'s convention.

    Args:
        image: (channels, *shape), interpolated linearly.
        labels: (1, *shape). Each voxel of the patch gets the label with the largest interpolation weight.
        theta: (axes, axes + 1), on the host.
        patch_size: The shape of the result.
        label_values: Every label that can occur, except ``OUTSIDE_LABEL``.
    """
    grid = _build_grid(move_to_device(theta, image.device), patch_size)
    if labels.device.type == "cpu":  # elsewhere the host would wait for the answer
        label_values = [value for value in label_values if (labels == value).any()]
    best_label = labels.new_full(patch_size, OUTSIDE_LABEL)
    best_weight = grid.new_zeros(patch_size)
    total_weight = grid.new_zeros(patch_size)
    for start in range(0, len(label_values), _LABELS_PER_CALL):
        values = label_values[start : start + _LABELS_PER_CALL]
        weights = _interpolate_channels(torch.cat([labels == value for value in values]).float(), grid)
        for value, weight in zip(values, weights, strict=True):
            best_label.masked_fill_(weight > best_weight, value)
            best_weight = torch.maximum(best_weight, weight)
            total_weight += weight
    best_label.masked_fill_(1 - total_weight > best_weight, OUTSIDE_LABEL)
    return _interpolate_channels(image, grid), best_label[None]


def _build_grid(theta: Tensor, patch_size: Sequence[int]) -> Tensor:
    """Return ``affine_grid``'s result as a sum over the axes, which needs one full-size operation and no product."""
    grid = theta[:, -1]
    for axis, size in enumerate(patch_size):
        coordinates = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=theta.device)
        grid = torch.addcmul(grid.unsqueeze(-2), coordinates[:, None], theta[:, len(patch_size) - 1 - axis])
    return grid[None]


def _interpolate_channels(channels: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(channels[None], grid, align_corners=False)[0]
