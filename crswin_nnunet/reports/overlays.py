"""Pictures of masks on a scan, in radiological view: the patient's right is on the left."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont

from crswin_nnunet.brats.editions import Convention
from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.files import atomic_file

Array: TypeAlias = NDArray[Any]
Labelled: TypeAlias = tuple[Array, Convention]

# From Okabe and Ito's palette for colour-blind readers. Yellow, red and blue are used as in the CR-Swin2-VT paper.
_TISSUES = {
    "ET": ("Enhancing tumour", "#d55e00"),
    "NETC": ("Non-enhancing core", "#56b4e9"),
    "ED": ("Oedema", "#f0e442"),
    "CC": ("Cyst", "#cc79a7"),
    "RC": ("Resection cavity", "#009e73"),
    "GTV": ("Gross tumour volume", "#d55e00"),
}
PANEL = 300  # pixels a side
_FILL_OPACITY = 0.3
_VIEWS = ("Axial", "Coronal", "Sagittal")
_LEGEND_HEIGHT = 26


def legend(convention: Convention) -> list[tuple[str, str]]:
    """The name and colour of each tissue."""
    return [entry for tissue, entry in _TISSUES.items() if tissue in convention.tissues]


def _upright(array: Array, grid: Grid) -> tuple[Array, list[float]]:
    """A view whose axes run downwards, backwards and to the patient's left, with their spacing."""
    letters = grid.orientation[::-1]
    axes = [next(axis for axis, letter in enumerate(letters) if letter in pair) for pair in ("IS", "PA", "LR")]
    flipped = tuple(place for place, axis in enumerate(axes) if letters[axis] in "SAR")
    return np.flip(array.transpose(axes), flipped), [grid.spacing[::-1][axis] for axis in axes]


def _fullest_slices(mask: Array) -> list[int]:
    """Along each axis, the slice with the most of ``mask``, or the middle one."""
    voxels = np.unravel_index(np.flatnonzero(mask), mask.shape)
    return [
        int(np.bincount(along).argmax()) if len(along) else length // 2
        for along, length in zip(voxels, mask.shape, strict=True)
    ]


def _grey(scan: Array) -> Array:
    foreground = scan[scan != scan[0, 0]]
    low, high = np.percentile(foreground, (0.5, 99.7)) if foreground.size else (0, 1)
    low = min(low, scan[0, 0])
    return np.clip((scan.astype(np.float32) - low) * (255 / max(high - low, 1e-12)), 0, 255).astype(np.uint8)


def _fitted(pixels: Array, spacing: Sequence[float], resample: Image.Resampling) -> Image.Image:
    height, width = np.multiply(pixels.shape, spacing)
    scale = PANEL / max(height, width)
    return Image.fromarray(pixels).resize((max(round(width * scale), 1), max(round(height * scale), 1)), resample)


def _head(scan: Array, masks: Sequence[Array]) -> tuple[slice, ...]:
    """The part of a slice that is not background."""
    shown = np.nonzero(np.logical_or.reduce([scan != scan[0, 0], *masks]))
    return tuple(slice(max(at.min() - 4, 0), at.max() + 5) if len(at) else slice(None) for at in shown)


def _panel(grey: Array, mask: Array, convention: Convention, spacing: Sequence[float]) -> Image.Image:
    from skimage.segmentation import find_boundaries

    pixels = np.array(_fitted(grey, spacing, Image.Resampling.BICUBIC).convert("RGB"), np.float32)
    labels = np.asarray(_fitted(mask.astype(np.uint8), spacing, Image.Resampling.NEAREST))
    opacity = np.where(find_boundaries(labels, mode="inner"), 1.0, _FILL_OPACITY)
    for tissue, value in convention.tissues.items():
        inside = labels == value
        pixels[inside] += opacity[inside, None] * (ImageColor.getrgb(_TISSUES[tissue][1]) - pixels[inside])
    return Image.fromarray(pixels.astype(np.uint8))


def _sheet(scan: Array, rows: dict[str, Labelled], grid: Grid, foot: int = 0) -> Image.Image:
    """Three views in a row for each mask, through the slices that show the most of all masks."""
    sheet = Image.new("RGB", (PANEL * len(_VIEWS), PANEL * len(rows) + foot))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    upright, spacing = _upright(scan, grid)
    masks = [_upright(mask, grid)[0] for mask, _ in rows.values()]
    anywhere = _upright(np.logical_or.reduce([mask != 0 for mask, _ in rows.values()]), grid)[0]
    for axis, index in enumerate(_fullest_slices(anywhere)):
        image, *cuts = (np.moveaxis(volume, axis, 0)[index] for volume in (upright, *masks))
        grey, head = _grey(image), _head(image, cuts)
        for row, (title, (_, convention)) in enumerate(rows.items()):
            panel = _panel(grey[head], cuts[row][head], convention, spacing[:axis] + spacing[axis + 1 :])
            left, top = axis * PANEL, row * PANEL
            sheet.paste(panel, (left + (PANEL - panel.width) // 2, top + (PANEL - panel.height) // 2))
            pen.text((left + 6, top + 4), f"{title} {_VIEWS[axis]}".strip().capitalize(), font=font)
    return sheet


def comparison_png(scan: Array, reference: Labelled, prediction: Labelled, grid: Grid) -> bytes:
    """The reference above the prediction. All arrays are (z, y, x) on ``grid``."""
    buffer = io.BytesIO()
    _sheet(scan, {"reference,": reference, "prediction,": prediction}, grid).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def write_overlay(path: Path, scan: Array, mask: Array, convention: Convention, grid: Grid) -> None:
    """Write a PNG of ``mask`` on ``scan`` in three views, with a legend. Both arrays are (z, y, x) on ``grid``."""
    sheet = _sheet(scan, {"": (mask, convention)}, grid, foot=_LEGEND_HEIGHT)
    pen, font, left = ImageDraw.Draw(sheet), ImageFont.load_default(13), 8.0
    for name, colour in legend(convention):
        pen.rectangle((left, PANEL + 7, left + 11, PANEL + 18), colour)
        pen.text((left + 17, PANEL + 5), name, font=font)
        left += pen.textlength(name, font) + 40
    with atomic_file(path) as partial:
        sheet.save(partial, "PNG")
