"""Checked reading and writing of scans and masks. Arrays are indexed z, y, x, as SimpleITK's are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import DTypeLike, NDArray
from zlib_ng import gzip_ng

from crswin_nnunet.brats.cases import Case
from crswin_nnunet.brats.grids import Grid, align
from crswin_nnunet.brats.nifti import Header, encode_mask, read_chunks, read_header
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import atomic_file

# Scaled integers, as nibabel saves float arrays, miss whole numbers by a little.
_LABEL_ROUNDING = 0.01


@dataclass(frozen=True, eq=False)
class Volume:
    array: NDArray[Any]
    grid: Grid
    path: Path

    def on_grid(self, grid: Grid, owner: Path) -> NDArray[Any]:
        """The array as indexed on the grid of the file ``owner``, which may differ in orientation only."""
        aligned = align(self.array, self.grid, grid)
        if aligned is None:
            raise CrswinError(
                f"{self.path} is on another grid than {owner.name}: {self.grid.difference(grid)}. "
                "Register and resample them to one grid."
            )
        return aligned


def read_labels(path: Path) -> Volume:
    """A mask as uint8, whatever type it is stored in."""
    header = _header_of_volume(path)
    chunks = (_as_labels(chunk, path) for chunk in read_chunks(path, header))
    return Volume(_gather(chunks, header, np.uint8)[0], header.grid, path)


def read_scan(path: Path) -> Volume:
    header = _header_of_volume(path)
    return Volume(_gather(read_chunks(path, header), header, header.dtype)[0], header.grid, path)


def read_volumes(case: Case, sequences: Sequence[str]) -> list[Volume]:
    """The named sequences of a case, whole and finite, all on exactly the grid of the first."""
    paths = case.paths_of(sequences)
    if case.stacked:
        return _read_stacked(paths[0], case.stacked, sequences)
    grid = read_header(paths[0]).grid
    return [Volume(read_scan(path).on_grid(grid, paths[0]), grid, path) for path in paths]


def read_scans(case: Case, sequences: Sequence[str]) -> list[sitk.Image]:
    """``read_volumes`` as SimpleITK images."""
    return [volume.grid.image(volume.array) for volume in read_volumes(case, sequences)]


def check_scan(path: Path) -> Header:
    """Make the checks of ``read_scan`` without keeping the voxels."""
    header = _header_of_volume(path)
    for _ in read_chunks(path, header):
        pass
    return header


def write_mask(array: NDArray[Any], like: Path | Grid, path: Path) -> None:
    """Write labels atomically as uint8 on the grid of ``like``. If that is a scan's file, the mask gets its header."""
    labels = _as_labels(array, path)
    with atomic_file(path) as partial:
        if isinstance(like, Path):
            content = encode_mask(labels, read_header(like))
            partial.write_bytes(gzip_ng.compress(content, 6, mtime=0) if path.suffix == ".gz" else content)
        else:
            write_image(like.image(labels), partial)


def write_image(image: sitk.Image, path: Path) -> None:
    """Write a ``.nii`` or ``.nii.gz`` file, not atomically."""
    try:
        sitk.WriteImage(image, str(path))
        check_scan(path)  # SimpleITK does not notice every failed write.
    except (RuntimeError, CrswinError):
        raise OSError(f"{path} could not be written. Check the free space and the permissions there.") from None


def _header_of_volume(path: Path) -> Header:
    header = read_header(path)
    if header.volumes != 1:
        raise CrswinError(f"{path} holds {header.volumes} volumes where one is expected. Save each in its own file.")
    return header


def _read_stacked(path: Path, stacked: Sequence[str], sequences: Sequence[str]) -> list[Volume]:
    header = read_header(path)
    if header.volumes != len(stacked):
        raise CrswinError(
            f"{path} holds {header.volumes} volume(s), but its dataset.json names {len(stacked)}. Mend one of them."
        )
    volumes = _gather(read_chunks(path, header), header, header.dtype)
    return [Volume(volumes[stacked.index(sequence)], header.grid, path) for sequence in sequences]


def _gather(chunks: Iterable[NDArray[Any]], header: Header, dtype: DTypeLike) -> NDArray[Any]:
    flat = np.empty(header.voxels, dtype)
    start = 0
    for chunk in chunks:
        flat[start : start + chunk.size] = chunk
        start += chunk.size
    return flat.reshape(header.volumes, *header.grid.shape)


def _as_labels(values: NDArray[Any], path: Path) -> NDArray[np.uint8]:
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.uint8, copy=False)
        if labels is values or np.array_equal(labels, values):
            return labels
        labels = np.rint(values).astype(np.uint8)
    wrong = ~(np.abs(values.astype(np.float64) - labels) <= _LABEL_ROUNDING)
    if wrong.any():
        raise CrswinError(
            f"{path} has the value {values[wrong][0]:g}, but labels are whole numbers from 0 to 255. "
            "Check that it is a mask, and resample masks by nearest neighbour only."
        )
    return labels
