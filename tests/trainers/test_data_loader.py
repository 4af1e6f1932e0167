"""Our loader against nnU-Net's own, from the same random numbers."""

import gc
import multiprocessing
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch

from crswin_nnunet.trainers import case_cache, data_loader
from crswin_nnunet.trainers.case_cache import CaseCache
from crswin_nnunet.trainers.data_loader import BatchStream

DENSE = "nnUNetTrainerDoubleAttentionDenseUNet"


def build_streams(make_trainer, configuration="3d_fullres", patch=None):
    trainer = make_trainer("seed=1", name=DENSE, configuration=configuration, base={})
    if patch:
        trainer.configuration_manager.configuration["patch_size"] = patch
    trainer._set_batch_size_and_oversample()
    return trainer.get_dataloaders()


@pytest.mark.parametrize(
    ("configuration", "patch"),
    [("3d_fullres", None), ("3d_fullres", [9, 12, 13]), ("3d_fullres", [4, 16, 16]), ("2d", None)],
)
def test_a_patch_is_the_one_that_nnunet_makes(make_trainer, configuration, patch):
    for ours in build_streams(make_trainer, configuration, patch):
        stock = BatchStream(ours.generator, ours.dataset.entropy, 0, 0, False, 0)
        pairs = [(ours.get_batch(number, 1), stock.get_batch(number, 1)) for number in range(60)]
        assert all(list(a["keys"]) == list(b["keys"]) for a, b in pairs)
        for key in ("data", "target"):
            actual, expected = (torch.cat([batch[key] for batch in side]) for side in zip(*pairs, strict=True))
            assert actual.dtype == expected.dtype
            assert expected.any()
            # Where two labels tie within nnU-Net's float16 rounding, either may win.
            assert ((actual.float() - expected.float()).abs() > 1e-3).float().mean() < 1e-4


def test_draw_makes_the_streams_batch_or_one_of_named_cases(make_trainer):
    stream, _ = build_streams(make_trainer)
    next(stream)
    assert torch.equal(next(stream)["data"], stream.get_batch(1)["data"])
    assert len(stream.get_batch(1, size=5)["data"]) == 5
    cases = stream.generator.indices[:3]
    assert stream.get_batch(1, case_names=cases)["keys"] == cases


def assert_batches_equal(actual, expected):
    assert list(actual["keys"]) == list(expected["keys"])
    assert torch.equal(actual["data"], expected["data"])
    assert torch.equal(actual["target"], expected["target"])


def test_reading_ahead_in_threads_changes_no_batch(make_trainer):
    expected, _ = build_streams(make_trainer)
    stream, _ = build_streams(make_trainer)
    stream.dataset.sampler.cache = CaseCache(stream.generator._data, torch.device("cpu"), False, thread_count=2)
    stream._producer.prefetch_count = 3
    for number in range(20):
        assert_batches_equal(next(stream), expected.get_batch(number))
    assert len(list(stream.iter_batches(0, 2, 1))) == 2
    stream.close()


def test_augmentation_never_writes_into_the_cache(make_trainer, monkeypatch):
    monkeypatch.setattr(case_cache, "get_spare_host_bytes", lambda: 10**9)
    stream, _ = build_streams(make_trainer, patch=[8, 8, 8])
    expected = [stream.get_batch(number) for number in range(20)]
    assert stream.dataset.sampler.cache.count_cases() == {"cpu": 4}
    for number, batch in enumerate(expected):
        assert_batches_equal(stream.get_batch(number), batch)


def test_workers_stay_between_rounds(make_trainer, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    monkeypatch.setattr(data_loader, "_persistent_loaders", weakref.WeakSet())
    stream, _ = build_streams(make_trainer)
    others = set(multiprocessing.active_children())
    unfinished_round = stream.iter_batches(0, 8, 1)
    next(unfinished_round)
    unfinished_round.close()
    workers = set(multiprocessing.active_children()) - others
    for number, batch in enumerate(stream.iter_batches(8, 8, 3), 8):
        assert_batches_equal(batch, stream.get_batch(number, 3))
    assert len(workers) == 2
    assert set(multiprocessing.active_children()) - others == workers
    stream.close()
    assert not any(worker.is_alive() for worker in workers)


def test_workers_of_a_gpu_run_get_no_device_tensors(make_trainer, monkeypatch):
    """Spawned workers unpickle the dataset, and each would open a CUDA context."""
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    slices, _ = build_streams(make_trainer, "2d")
    slices.enable_patch_sampler(torch.device("cuda"), [0, 1, 2, 3], half_precision=True)
    assert pickle.loads(pickle.dumps(slices.dataset)).sampler.device.type == "cpu"
    patches, _ = build_streams(make_trainer)
    patches.enable_patch_sampler(torch.device("meta"), [0, 1, 2, 3], half_precision=True)
    others = set(multiprocessing.active_children())
    assert next(patches)["data"].is_meta
    assert set(multiprocessing.active_children()) <= others
    patches.close()


def test_garbage_is_collected_before_workers_fork(make_trainer, monkeypatch):
    """A worker that collected an earlier fold's trainer would free its CUDA tensors."""
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    stream, _ = build_streams(make_trainer)
    gc.disable()
    try:
        garbage = torch.nn.Identity()
        garbage.cycle = [garbage]
        reference = weakref.ref(garbage)
        del garbage
        next(stream)
        assert reference() is None
    finally:
        gc.enable()
        stream.close()


@pytest.mark.parametrize(("free_batch_count", "expected_count"), [(0.5, 0), (5, 1)])
def test_only_workers_that_fit_into_shared_memory_start(make_trainer, monkeypatch, free_batch_count, expected_count):
    monkeypatch.setenv("nnUNet_n_proc_DA", "3")
    stream, _ = build_streams(make_trainer)
    expected = stream.get_batch(0)
    free_bytes = int(free_batch_count * (expected["data"].nbytes + expected["target"].nbytes))
    monkeypatch.setattr(data_loader.shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    others = set(multiprocessing.active_children())
    with pytest.warns(UserWarning, match="--shm-size"):
        assert_batches_equal(next(stream), expected)
    assert len(set(multiprocessing.active_children()) - others) == expected_count
    stream.close()
