"""nnU-Net's batches, in an order that repeats.

nnU-Net's workers are unseeded and race each other. Here batch number n is drawn from a seed made of n, so a run
depends neither on the number of workers nor on where it was resumed.
"""

import functools
import gc
import itertools
import math
import os
import random
import shutil
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader, Dataset

from crswin_nnunet.environment import SHARED_MEMORY, available_cores
from crswin_nnunet.trainers.case_cache import CaseCache
from crswin_nnunet.trainers.patch_sampler import PatchCrop, PatchSampler

WORKERS_VARIABLE = "nnUNet_n_proc_DA"
Batch = dict[str, Any]
_MIN_BATCHES_PER_WORKER = 4
_SHARED_BATCHES_PER_WORKER = 4  # two prefetched and one in use, and one for the validation loader's workers
_MAX_PERSISTENT_LOADERS = 4  # per process, which may simulate dozens of sites


def derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def get_worker_count(device: torch.device) -> int:
    """Return nnU-Net's choice, except on a CPU, where workers take their cores from the network."""
    if device.type == "cpu" and WORKERS_VARIABLE not in os.environ:
        return min(get_allowed_n_proc_DA(), available_cores() // 4)
    return get_allowed_n_proc_DA()


def disable_blur_benchmark(transforms: Any) -> None:
    """The blur times two algorithms that round differently and takes the faster, which no seed can repeat."""
    for step in transforms.transforms:
        if isinstance(blur := getattr(step, "transform", None), GaussianBlurTransform):
            blur.benchmark = False


_get_thread_pools = functools.cache(ThreadpoolController)  # finding them takes as long as making a small patch
_persistent_loaders: weakref.WeakSet[DataLoader] = weakref.WeakSet()


class _BatchRequest(NamedTuple):
    """Batch ``number`` of the stream: ``size`` patches, one from each of ``case_names`` if those are given."""

    number: int
    size: int
    case_names: Sequence[str] | None = None


class _PendingBatch(NamedTuple):
    """A batch whose voxels are being read, with the random state in which its augmentation continues."""

    seed: int
    crops: list[PatchCrop]
    random_state: tuple[Any, Any, torch.Tensor]


class _BatchDataset(Dataset):
    """Maps a ``_BatchRequest`` to its batch, with nnU-Net's loader or with a ``PatchSampler``."""

    def __init__(self, loader: nnUNetDataLoader, entropy: Sequence[int]) -> None:
        self.loader = loader
        self.entropy = entropy
        self.sampler: PatchSampler | None = None

    def __getitem__(self, request: _BatchRequest) -> Batch:
        if self.sampler:
            return self.finish_batch(self.start_batch(request))
        self._seed_generators(request)
        return self._configure_loader(request).generate_train_batch()

    def start_batch(self, request: _BatchRequest) -> _PendingBatch:
        assert self.sampler is not None
        seed = self._seed_generators(request)
        loader = self._configure_loader(request)
        names = enumerate(loader.get_indices())
        crops = [self.sampler.draw_crop(name, loader.get_do_oversample(index)) for index, name in names]
        return _PendingBatch(seed, crops, (random.getstate(), np.random.get_state(), torch.get_rng_state()))

    def finish_batch(self, pending: _PendingBatch) -> Batch:
        assert self.sampler is not None
        random.setstate(pending.random_state[0])
        np.random.set_state(pending.random_state[1])
        torch.set_rng_state(pending.random_state[2])
        if self.sampler.device.type == "cuda":
            torch.cuda.manual_seed(pending.seed)  # for the noise of each voxel
            return self.sampler.build_batch(pending.crops)
        with _get_thread_pools().limit(limits=1):  # as in a worker, since sums round by the number of threads
            return self.sampler.build_batch(pending.crops)

    def _seed_generators(self, request: _BatchRequest) -> int:
        seed = derive_seed(*self.entropy, request.number)
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        return seed

    def _configure_loader(self, request: _BatchRequest) -> nnUNetDataLoader:
        if request.size == self.loader.batch_size and not request.case_names:
            return self.loader
        loader = copy(self.loader)
        loader.batch_size = request.size
        # nnU-Net forces foreground into the last third of a batch, which of one sample is nothing.
        is_single = request.size == 1
        loader.get_do_oversample = (
            loader._probabilistic_oversampling if is_single else loader._oversample_last_XX_percent
        )
        if request.case_names:
            loader.get_indices = functools.partial(list, request.case_names)
        return loader


class _RequestSampler:
    """A ``DataLoader``'s sampler whose requests can be replaced while the workers stay alive."""

    requests: Iterable[_BatchRequest] = ()

    def __iter__(self) -> Iterator[_BatchRequest]:
        return iter(self.requests)


def _fit_into_shared_memory(worker_count: int, batch_bytes: int) -> int:
    """Return how many workers can send their batches. One that finds the shared memory full would deadlock the run."""
    if not SHARED_MEMORY.is_dir():
        return worker_count
    free_bytes = shutil.disk_usage(SHARED_MEMORY).free
    fitting_count = min(worker_count, free_bytes // (_SHARED_BATCHES_PER_WORKER * batch_bytes))
    if fitting_count < worker_count:
        warnings.warn(
            f"{SHARED_MEMORY} has {free_bytes / 1e6:.0f} MB free, so {fitting_count} of {worker_count} loader workers "
            "start, which may slow the training. Start Docker with --shm-size=8g.",
            stacklevel=1,
        )
    return fitting_count


def _initialize_worker(_worker_index: int) -> None:
    gc.freeze()  # A forked worker that collected its parent's garbage would free CUDA tensors.
    # A worker whose parent exits during a transfer would print a traceback. Errors in a batch go to the parent instead.
    sys.excepthook = lambda *_: None


def _return_unchanged(batch: Any) -> Any:
    return batch


class _BatchProducer:
    """Makes requested batches in worker processes, or in this process while threads read ahead."""

    def __init__(self, dataset: _BatchDataset, worker_count: int, pin_memory: bool, voxel_bytes: int) -> None:
        self._sample_bytes = voxel_bytes * math.prod(dataset.loader.final_patch_size)
        self.dataset = dataset
        self.worker_count = worker_count
        self.prefetch_count = 0
        self._pin_memory = pin_memory
        self._sampler = _RequestSampler()
        self._persistent_loader: DataLoader | None = None

    def iter_batches(
        self, requests: Iterable[_BatchRequest], worker_count: int, batch_size: int
    ) -> Generator[Batch, None, None]:
        if worker_count and self._persistent_loader is None:
            worker_count = _fit_into_shared_memory(worker_count, batch_size * self._sample_bytes)
        if worker_count or self._persistent_loader is not None:
            self._sampler.requests = requests
            yield from self._get_loader(worker_count)
        elif self.prefetch_count:
            started = map(self.dataset.start_batch, requests)
            pending = deque(itertools.islice(started, self.prefetch_count))
            while pending:
                pending.extend(itertools.islice(started, 1))
                yield self.dataset.finish_batch(pending.popleft())
        else:
            yield from map(self.dataset.__getitem__, requests)

    def close(self) -> None:
        self._persistent_loader = None  # which stops its workers
        if self.dataset.sampler:
            self.dataset.sampler.cache.close()

    def _get_loader(self, worker_count: int) -> DataLoader:
        if self._persistent_loader is not None:
            return self._persistent_loader
        gc.collect()  # as in _initialize_worker, for the moment between the fork and that call
        loader = DataLoader(
            self.dataset,
            batch_size=None,
            sampler=self._sampler,
            num_workers=worker_count,
            collate_fn=_return_unchanged,
            pin_memory=self._pin_memory,
            worker_init_fn=_initialize_worker,
            persistent_workers=len(_persistent_loaders) < _MAX_PERSISTENT_LOADERS,
        )
        if loader.persistent_workers:
            self._persistent_loader = loader
            _persistent_loaders.add(loader)
        return loader


class BatchStream:
    """An endless iterator over the batches of an nnU-Net ``loader``, from number ``start`` on.

    Workers start with the first batch, and they and the cached cases stay until ``close``. ``voxel_bytes`` is the size
    of one voxel of a batch, with all channels of its image and its target.
    """

    def __init__(
        self,
        loader: nnUNetDataLoader,
        entropy: Sequence[int],
        start: int,
        worker_count: int,
        pin_memory: bool,
        voxel_bytes: int,
    ) -> None:
        self.generator = loader  # under this name nnU-Net writes its transforms to debug.json
        self.dataset = _BatchDataset(loader, entropy)
        self._producer = _BatchProducer(self.dataset, worker_count, pin_memory, voxel_bytes)
        self._next_number = start
        self._batches: Generator[Batch, None, None] | None = None

    def enable_patch_sampler(self, device: torch.device, label_values: Sequence[int], half_precision: bool) -> None:
        """Use a ``PatchSampler`` from the first batch on.

        On a GPU, 3D patches are augmented there, and threads replace the workers. Slices are too many and too small
        for that, so they stay on the CPU.
        """
        producer = self._producer
        dataset = self.generator._data
        if device.type in ("cpu", "mps") or self.generator.patch_size_was_2d:
            device = torch.device("cpu")
            cache = CaseCache(dataset, device, half_precision=False, thread_count=0, enabled=not producer.worker_count)
        else:
            cache = CaseCache(dataset, device, half_precision, producer.worker_count)
            producer.prefetch_count = -(-producer.worker_count // self.generator.batch_size)
            producer.worker_count = 0
        self.dataset.sampler = PatchSampler(self.generator, cache, device, label_values)

    def __next__(self) -> Batch:
        if self._batches is None:
            sizes = itertools.repeat(self.generator.batch_size)
            requests = map(_BatchRequest, itertools.count(self._next_number), sizes)
            self._batches = self._producer.iter_batches(
                requests, self._producer.worker_count, self.generator.batch_size
            )
        self._next_number += 1
        return next(self._batches)

    def get_batch(self, number: int, size: int | None = None, case_names: Sequence[str] | None = None) -> Batch:
        """Make batch ``number`` in this process: of another ``size``, or of one patch from each of ``case_names``."""
        size = len(case_names) if case_names else size or self.generator.batch_size
        return self.dataset[_BatchRequest(number, size, case_names)]

    def iter_batches(self, start: int, batch_count: int, batch_size: int) -> Generator[Batch, None, None]:
        """Yield ``batch_count`` batches of ``batch_size`` samples, from number ``start`` on."""
        self._batches = None  # The workers serve one iterator at a time.
        requests = [_BatchRequest(number, batch_size) for number in range(start, start + batch_count)]
        worker_count = min(self._producer.worker_count, batch_count // _MIN_BATCHES_PER_WORKER)
        return self._producer.iter_batches(requests, worker_count, batch_size)

    def close(self) -> None:
        self._batches = None
        self._producer.close()
