"""Synthetic brains with tumours, in the layout of a BraTS download. They are for demos and tests only."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from crswin_nnunet.brats.editions import SEQUENCE_SPELLINGS, SEQUENCES, Convention, get_convention
from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.brats.volumes import write_image, write_mask
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import atomic_file

MIN_LENGTH = 16

# Brightness in T1, T1ce, T2 and FLAIR. No single sequence tells all tissues apart.
_BRIGHTNESS = {
    "white": (1.0, 1.0, 0.8, 0.9),
    "grey": (0.8, 0.85, 1.0, 1.05),
    "fluid": (0.35, 0.35, 1.9, 0.35),
    "ED": (0.8, 0.8, 1.55, 1.7),
    "ET": (0.8, 1.8, 1.35, 1.45),
    "GTV": (0.8, 1.8, 1.35, 1.45),
    "NETC": (0.5, 0.5, 1.8, 1.3),
    "CC": (0.3, 0.3, 2.4, 1.9),
    "RC": (0.2, 0.2, 2.4, 0.2),
}
# Each tissue's outer radius as a share of the tumour's, outermost first.
_SHELLS = {"ED": 1.0, "GTV": 0.8, "ET": 0.72, "NETC": 0.45, "CC": 0.27, "RC": 0.27}
_NOISE = 0.08


def write_phantoms(
    folder: Path,
    count: int,
    shape: Sequence[int] = (40, 48, 40),
    seed: int = 0,
    *,
    labels: str = "2021",
    spacing: Sequence[float] = (1.0, 1.0, 1.0),
    name: str = "Synthetic_{:03d}",
    first: int = 0,
) -> list[Path]:
    """Write ``count`` cases, numbered from ``first``, and return their folders.

    ``shape`` and ``spacing`` are in array order (z, y, x). A case depends on ``seed`` and its number only. The default
    names and labels import as they are; other ``labels`` need the same option there, or a ``name`` of their edition.
    """
    if len(shape) != 3 or min(shape) < MIN_LENGTH:
        raise CrswinError(f"A phantom needs three lengths of at least {MIN_LENGTH} voxels, not {tuple(shape)}.")
    convention = get_convention(labels)
    grid = Grid(tuple(shape)[::-1], tuple(spacing)[::-1], (0.0, 0.0, 0.0), tuple(np.eye(3).ravel().tolist()))
    cases = {number: folder / name.format(number) for number in range(first, first + count)}
    for number, case in cases.items():
        _write_case(case, convention, grid, np.random.default_rng([seed, number]))
    return list(cases.values())


def _write_case(folder: Path, convention: Convention, grid: Grid, random: np.random.Generator) -> None:
    points = np.stack(np.meshgrid(*(np.linspace(-1, 1, n, dtype=np.float32) for n in grid.shape), indexing="ij"), -1)
    tissues = _anatomy(points, convention, random)
    mask = np.zeros(grid.shape, np.uint8)
    for tissue, inside in tissues.items():
        mask[inside] = convention.tissues.get(tissue, 0)
    write_mask(mask, grid, folder / _file_name(folder.name, "seg", convention))
    for sequence in convention.sequences:
        with atomic_file(folder / _file_name(folder.name, sequence, convention)) as partial:
            write_image(grid.image(_scan(points, tissues, sequence, random)), partial)


def _file_name(case: str, role: str, convention: Convention) -> str:
    if convention.name in ("2021", "nnunet"):
        return f"{case}_{role}.nii.gz"
    if convention.name == "MEN-RT":
        return f"{case}_{'gtv' if role == 'seg' else 't1c'}.nii.gz"
    return f"{case}-{role if role == 'seg' else SEQUENCE_SPELLINGS[role][1]}.nii.gz"


def _anatomy(
    points: NDArray[np.float32], convention: Convention, random: np.random.Generator
) -> dict[str, NDArray[np.bool_]]:
    """Where each tissue lies. Later ones cover earlier ones, and the first is the whole brain."""
    depth = _distance(points, np.zeros(3), random.uniform(0.8, 0.9, 3)) + 0.03 * _waves(points, 4, random)
    ventricles = _distance(np.abs(points), np.array([0, 0, 0.14]), np.array([0.16, 0.32, 0.09]))
    tumour = _distance(points, random.uniform(-0.3, 0.3, 3), random.uniform(0.34, 0.5, 3))
    brain = depth < 1
    tissues = {"grey": brain, "white": depth + 0.08 * _waves(points, 12, random) < 0.78, "fluid": ventricles < 1}
    for tissue, radius in _SHELLS.items():
        if tissue in convention.tissues:
            tissues[tissue] = tumour * (1 + 0.12 * _waves(points, 6, random)) < radius
    return {tissue: inside & brain for tissue, inside in tissues.items()}


def _scan(
    points: NDArray[np.float32], tissues: dict[str, NDArray[np.bool_]], sequence: str, random: np.random.Generator
) -> NDArray[np.int16]:
    signal = np.zeros(points.shape[:3], np.float32)
    for tissue, inside in tissues.items():
        signal[inside] = _BRIGHTNESS[tissue][SEQUENCES.index(sequence)] * random.uniform(0.94, 1.06)
    bias_field = 1 + 0.06 * _waves(points, 1.5, random)
    noisy = (signal * bias_field + random.normal(0, _NOISE, signal.shape)) * random.uniform(300, 900)
    return np.where(signal > 0, np.maximum(noisy, 1), 0).astype(np.int16)


def _distance(points: NDArray[np.float32], centre: NDArray[np.float64], radii: NDArray[np.float64]) -> NDArray:
    """1 on the surface of an ellipsoid, 0 at its centre."""
    return np.linalg.norm((points - centre) / radii, axis=-1)


def _waves(points: NDArray[np.float32], frequency: float, random: np.random.Generator) -> NDArray[np.float32]:
    """A smooth random field of about unit variance."""
    directions = random.normal(0, frequency / np.sqrt(3), (3, 4)).astype(np.float32)
    phases = random.uniform(0, 2 * np.pi, 4).astype(np.float32)
    return np.sin(points @ directions + phases).sum(axis=-1) / np.float32(np.sqrt(2))
