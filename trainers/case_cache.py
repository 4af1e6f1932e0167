"""Keeps preprocessed cases on the device or in host memory while they fit, and reads the others from disk."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from crswin_nnunet.devices import move_to_device
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.host_memory import get_spare_host_bytes
from crswin_nnunet.thread_pool import ThreadPool

LIMIT_VARIABLE = "CRSWIN_CASE_CACHE_GB"
Box = tuple[slice, ...]
Voxels = tuple[Tensor, Tensor]  # an image (channels, z, y, x) and its labels (1, z, y, x)
_CPU = torch.device("cpu")
_WHOLE_CASE: Box = ()


class Case(NamedTuple):
    """A case on disk. ``image`` and ``labels`` are arrays that read only what is indexed."""

    name: str
    image: Any
    labels: Any
    class_locations: dict[Any, Any]


def _open_case(dataset: Any, name: str) -> Case:
    image, labels, _, properties = dataset.load_case(name)
    return Case(name, image, labels, properties["class_locations"])


_open_recent_case = functools.lru_cache(maxsize=64)(_open_case)  # each holds two files open


def _read_voxels(case: Case, box: Box, half_precision: bool) -> Voxels:
    """Read from disk into host memory. The result never aliases a memory-mapped file."""
    image = torch.tensor(np.asarray(case.image[:, *box]), dtype=torch.float32)
    labels = torch.tensor(np.asarray(case.labels[:, *box]), dtype=torch.int16)
    if half_precision and max(map(abs, image.aminmax())) <= torch.finfo(torch.float16).max:
        image = image.half()
    return image, labels


@dataclass
class _Entry:
    """A cached case. It moves to ``device`` on first use, in the caller's thread."""

    case: Case
    device: torch.device
    wait_for_voxels: Callable[[], Voxels] | None
    voxels: Voxels | None = None

    def crop_voxels(self, box: Box) -> Voxels:
        if self.wait_for_voxels:
            image, labels = self.wait_for_voxels()
            self.voxels = (move_to_device(image, self.device), move_to_device(labels, self.device))
            self.wait_for_voxels = None
        assert self.voxels is not None
        return self.voxels[0][:, *box], self.voxels[1][:, *box]


class CaseCache:
    """Caches each case when it is first read, as long as the use of that memory stays below 50%.

    Args:
        dataset: One of nnU-Net's datasets.
        device: The device that uses the cases. It is filled first, and host memory second.
        half_precision: Whether images are rounded to float16. That holds for uncached ones too.
        thread_count: How many threads read from disk. They never touch CUDA. With 0, the caller reads.
        enabled: False in worker processes, each of which would keep its own copy.
    """

    def __init__(
        self, dataset: Any, device: torch.device, half_precision: bool, thread_count: int, enabled: bool = True
    ) -> None:
        self._dataset = dataset
        self._device = device
        self._half_precision = half_precision
        self._pool = ThreadPool(thread_count) if thread_count else None
        self._entries: dict[str, _Entry] = {}
        self._remaining_bytes = _read_limit() if enabled else 0.0
        self._full_devices: set[torch.device] = set()

    def open_case(self, name: str) -> Case:
        if name in self._entries:
            return self._entries[name].case
        # Two threads must not read through one file handle.
        return (_open_case if self._pool else _open_recent_case)(self._dataset, name)

    def start_reading(self, case: Case, box: Box) -> Callable[[], Voxels]:
        """Return a function that waits for the voxels in ``box``. They may be views of the cache: do not write."""
        if case.name not in self._entries and (device := self._reserve_memory(case)):
            # Only the shape is needed from now on, and open files are limited in number.
            placeholder = case._replace(image=np.broadcast_to(0, case.image.shape), labels=None)
            self._entries[case.name] = _Entry(placeholder, device, self._start_task(case, _WHOLE_CASE))
        if case.name in self._entries:
            return functools.partial(self._entries[case.name].crop_voxels, box)
        return self._start_task(case, box)

    def count_cases(self) -> dict[str, int]:
        """Return the number of cached cases by device type."""
        types = [entry.device.type for entry in self._entries.values()]
        return {name: types.count(name) for name in sorted(set(types))}

    def close(self) -> None:
        """Stop the threads and free the memory."""
        if self._pool:
            self._pool.close()
        self._entries.clear()

    def _start_task(self, case: Case, box: Box) -> Callable[[], Voxels]:
        read = functools.partial(_read_voxels, case, box, self._half_precision)
        return self._pool.start(read).result if self._pool else read

    def _reserve_memory(self, case: Case) -> torch.device | None:
        """Return where ``case`` is to be cached, if anywhere."""
        byte_count = math.prod(case.image.shape) * (2 if self._half_precision else 4) + 2 * math.prod(case.labels.shape)
        if byte_count > self._remaining_bytes:
            return None
        for device in (self._device, _CPU):
            if device not in self._full_devices and byte_count <= _get_spare_bytes(device):
                self._remaining_bytes -= byte_count
                return device
            self._full_devices.add(device)
        return None


def _get_spare_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return get_spare_host_bytes()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return free_bytes - total_bytes // 2


def _read_limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or "inf"
    try:
        if float(text) >= 0:
            return 1e9 * float(text)
    except ValueError:
        pass
    raise CrswinError(f"{LIMIT_VARIABLE} is {text!r}. Set it to a number of gigabytes, or to 0 to cache no cases.")
