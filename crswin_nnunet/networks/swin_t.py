"""Converts the weights of the 2D Swin-T into those of CR-Swin2-VT's Swin encoder."""

import math
import re
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from crswin_nnunet.networks.cr_swin2_vt_settings import CRSwin2VTSettings

_BLOCK = re.compile(r"(layers\.\d+\.blocks\.(\d+))\.(.+)")
_MERGING = re.compile(r"(layers\.\d+\.downsample)\.(.+)")
_BIAS_TABLE = "attn.relative_position_bias_table"
_RENAMED = {_BIAS_TABLE: "attention.bias_table", "attn.": "attention."}


def convert_swin_t(
    source: Mapping[str, Tensor], target: Mapping[str, Tensor], settings: CRSwin2VTSettings
) -> dict[str, Tensor]:
    """The entries of the state dict ``target`` that ``source`` has values for, in timm's or Microsoft's naming.

    Layers are matched by width. Swin-T starts at 96, so at the paper's width of 48 its stages 1-3 fill our stages 2-4.
    """
    stage_of = {width: stage for stage, width in enumerate(settings.widths)}
    converted = _embedding(source, target, settings)
    for key, weight in source.items():
        if block := _BLOCK.fullmatch(key):
            stage = stage_of.get(len(source[f"{block[1]}.norm1.weight"]))
            name = f"encoder.{stage}.swin.{block[2]}.{_rename(block[3])}"
            is_table = name in target and block[3] == _BIAS_TABLE
            converted[name] = _inflate_bias_table(weight, target[name].shape) if is_table else weight
        elif merging := _MERGING.fullmatch(key):
            stage = stage_of.get(len(source[f"{merging[1]}.reduction.weight"]))
            converted[f"encoder.{stage}.merging.{merging[2]}"] = weight
    return {name: weight for name, weight in converted.items() if name in target and weight.shape == target[name].shape}


def _rename(name: str) -> str:
    return next((name.replace(old, new) for old, new in _RENAMED.items() if name.startswith(old)), name)


def _inflate_bias_table(table: Tensor, shape: torch.Size) -> Tensor:
    """Map (offsets, heads) to (heads, depth, height, width) offsets, with the same bias at every depth offset."""
    heads, depth, height, width = shape
    planes = rearrange(table, "(y x) heads -> 1 heads y x", y=math.isqrt(len(table)))
    planes = F.interpolate(planes, (height, width), mode="bicubic", align_corners=True)[0]
    # Each of our heads takes the table of the Swin-T head whose channels it took.
    return repeat(planes[torch.arange(heads) * len(planes) // heads], "heads y x -> heads z y x", z=depth)


def _embedding(
    source: Mapping[str, Tensor], target: Mapping[str, Tensor], settings: CRSwin2VTSettings
) -> dict[str, Tensor]:
    """Spread the colour kernel over our channels and slices, such that a grey picture gives Swin-T's tokens."""
    kernel = source.get("patch_embed.proj.weight")
    if kernel is None or (len(kernel), *kernel.shape[2:]) != (settings.width, *settings.token_size[1:]):
        return {}
    if settings.detail_widths:  # tokens are then made of features, not of voxels
        return {}
    copies = target["embedding.proj.weight"].shape[1] // kernel[0, 0].numel()
    converted = {f"embedding.{n}": source[f"patch_embed.{n}"] for n in ("proj.bias", "norm.weight", "norm.bias")}
    return converted | {"embedding.proj.weight": repeat(kernel.sum(1) / copies, "o y x -> o (n y x)", n=copies)}
