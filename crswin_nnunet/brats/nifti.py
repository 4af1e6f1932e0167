"""Reads a NIfTI file in one checked pass: SimpleITK interprets its geometry, and the voxels are streamed.

``SimpleITK.ReadImage`` cannot be trusted with the voxels. Without a word it fills up a truncated file, turns NaN and
infinity into 0, and takes the voxels of ``x.nii.gz`` from an ``x.nii`` that lies beside it.
"""

import math
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from zlib_ng import gzip_ng, zlib_ng  # Several times as fast as gzip, and unpacking is most of the work.

from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.errors import CrswinError

MAX_VOXELS = 300_000_000  # In one file. The largest BraTS scans have a third of that.

_HEADER_BYTES = 348
_MAX_EXTRA_BYTES = 1 << 24  # Before or after the voxels, so that a gzip bomb is not unpacked.
_CHUNK_BYTES = 1 << 18  # Stays in the processor's cache.
# The header's size, pixdim, the units, both forms with their codes, and the magic word.
_GEOMETRY = (slice(0, 4), slice(76, 108), slice(123, 124), slice(252, 328), slice(344, 348))
_DTYPES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8"}


class NoGrid(CrswinError):
    """The file is a single picture, or SimpleITK cannot place it in space. Some of nnU-Net's readers take it."""


@dataclass(frozen=True)
class Header:
    grid: Grid
    volumes: int
    stored_dtype: np.dtype[Any]
    offset: int
    scaling: tuple[float, float] | None
    compressed: bool
    raw: bytes = field(repr=False)

    @property
    def voxels(self) -> int:
        return math.prod(self.grid.size) * self.volumes

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values read. Reals are float32, as everywhere in nnU-Net."""
        real = self.scaling or self.stored_dtype.kind == "f"
        return np.dtype(np.float32) if real else self.stored_dtype.newbyteorder("=")


def read_header(path: Path) -> Header:
    with _opened(path) as stream:
        try:
            return _parse(stream.read(_HEADER_BYTES), isinstance(stream, gzip_ng.GzipNGFile))
        except NoGrid as error:
            raise NoGrid(f"{path} {error}") from None
        except ValueError as error:
            raise CrswinError(f"{path} {error}") from None


def read_chunks(path: Path, header: Header) -> Iterator[NDArray[Any]]:
    """The finite values of a file in flat pieces. The file is known to be whole only once the last is taken."""
    with _opened(path) as stream:
        stream.seek(header.offset)
        total = header.voxels * header.stored_dtype.itemsize
        for start in range(0, total, _CHUNK_BYTES):
            wanted = min(_CHUNK_BYTES, total - start)
            data = stream.read(wanted)
            if len(data) < wanted:
                raise EOFError
            yield _values(data, header, path)
        # Reaching the end is what makes gzip compare its checksum.
        if all(stream.read(_CHUNK_BYTES) for _ in range(_MAX_EXTRA_BYTES // _CHUNK_BYTES)):
            raise CrswinError(f"{path} holds far more data than its header declares. Download or export it again.")


def encode_mask(labels: NDArray[np.uint8], like: Header) -> bytes:
    """A ``.nii`` file of ``labels`` with the geometry of ``like`` bit for bit: qform, sform, their codes and units.

    SimpleITK would write both forms anew from its own reading. The scan's free text and display range are left out.
    """
    if labels.shape != like.grid.shape:
        raise ValueError(f"An array of shape {labels.shape} does not fit a grid of shape {like.grid.shape} (z, y, x).")
    order, header = _byte_order(like.raw), bytearray(_HEADER_BYTES + 4)
    for kept in _GEOMETRY:
        header[kept] = like.raw[kept]
    struct.pack_into(f"{order}8h", header, 40, 3, *like.grid.size, 1, 1, 1, 1)
    struct.pack_into(f"{order}2h", header, 70, 2, 8)  # uint8
    struct.pack_into(f"{order}3f", header, 108, len(header), 1, 0)  # where the voxels start, and no scaling
    return bytes(header) + labels.tobytes()


@contextmanager
def _opened(path: Path) -> Iterator[BufferedIOBase]:
    try:
        with path.open("rb") as file:
            yield gzip_ng.GzipNGFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except EOFError:
        raise CrswinError(f"{path} is truncated. Download or copy it again.") from None
    except (gzip_ng.BadGzipFile, zlib_ng.error) as error:  # type: ignore[misc]  # Its stub for error is wrong.
        raise CrswinError(f"{path} is damaged ({error}). Download or copy it again.") from None
    except OSError as error:
        raise CrswinError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def _values(data: bytes, header: Header, path: Path) -> NDArray[Any]:
    values = np.frombuffer(data, header.stored_dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        if header.scaling:
            values = values * np.float64(header.scaling[0]) + header.scaling[1]
        values = values.astype(header.dtype, copy=False)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise CrswinError(f"{path} has NaN or infinite voxels. Replace them, with 0 if they are background.")
    return values


@lru_cache(maxsize=256)  # The files of a download share a few headers.
def _parse(raw: bytes, compressed: bool) -> Header:
    if len(raw) < _HEADER_BYTES:
        raise EOFError
    if not raw.endswith(b"n+1\0"):
        raise ValueError("is not a NIfTI-1 file. Download it again, or convert it.")
    order = _byte_order(raw)
    rank, *lengths = struct.unpack_from(f"{order}8h", raw, 40)
    (datatype,) = struct.unpack_from(f"{order}h", raw, 70)
    offset, slope, intercept = struct.unpack_from(f"{order}3f", raw, 108)
    volumes = _count_volumes(lengths[: max(rank, 0)])
    if datatype not in _DTYPES:
        raise ValueError(f"has voxels that are not plain numbers (NIfTI type {datatype}). Export it as grey values.")
    if not 0 <= offset <= _MAX_EXTRA_BYTES:
        raise ValueError(f"has a damaged header (voxels at byte {offset:g}). Download or export it again.")
    intercept = intercept if math.isfinite(intercept) else 0
    scaled = math.isfinite(slope) and slope != 0 and (slope, intercept) != (1, 0)
    dtype = np.dtype(order + _DTYPES[datatype])
    start = max(int(offset), _HEADER_BYTES + 4)
    return Header(_grid_of(raw), volumes, dtype, start, (slope, intercept) if scaled else None, compressed, raw)


def _byte_order(raw: bytes) -> str:
    return "<" if struct.unpack_from("<i", raw) == (_HEADER_BYTES,) else ">"


def _count_volumes(lengths: list[int]) -> int:
    size = " x ".join(map(str, lengths))
    if math.prod(lengths) > MAX_VOXELS:
        raise ValueError(f"declares {size} voxels, over the limit of {MAX_VOXELS:,}. Check the file, or crop it.")
    if len(lengths) < 3 or min(lengths) < 1 or math.prod(lengths[4:]) > 1:
        raise NoGrid(f"is not a 3-D or 4-D image: its size is {size}. Export it as a volume.")
    return math.prod(lengths[3:])


def _grid_of(raw: bytes) -> Grid:
    # SimpleITK gets a copy of the header, because it refuses endings in mixed case such as .NII.gz.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "header.nii")
        copy.write_bytes(raw + bytes(4))
        reader = sitk.ImageFileReader()
        reader.SetImageIO("NiftiImageIO")
        reader.SetFileName(str(copy))
        try:
            reader.ReadImageInformation()
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise NoGrid(f"has a header that SimpleITK refuses ({cause}). Mend its qform and sform.") from None
    if reader.GetDimension() < 3 or reader.GetNumberOfComponents() > 1:
        raise ValueError("is not a volume of grey values. Export it as one.")
    return Grid.of(reader)
