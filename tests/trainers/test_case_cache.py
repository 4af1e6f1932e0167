from types import SimpleNamespace

import numpy as np
import pytest
import torch

from crswin_nnunet import host_memory
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.trainers import case_cache
from crswin_nnunet.trainers.case_cache import LIMIT_VARIABLE, CaseCache

CPU = torch.device("cpu")
BOX = (slice(1, 4), slice(0, 5), slice(2, 3))
CASE_BYTES = 1000 * (2 * 4 + 2)


class Dataset:
    def __init__(self, scale=1.0):
        rng = np.random.default_rng(0)
        self.images = {name: scale * rng.normal(size=(2, 10, 10, 10)).astype(np.float32) for name in "abc"}

    def load_case(self, name):
        return self.images[name], np.sign(self.images[name][:1]).astype(np.int8), None, {"class_locations": {}}


def read_box(cache, name):
    return cache.start_reading(cache.open_case(name), BOX)()


@pytest.fixture(autouse=True)
def spare_memory(monkeypatch):
    monkeypatch.setattr(case_cache, "get_spare_host_bytes", lambda: 10**9)


@pytest.mark.parametrize("thread_count", [0, 2])
@pytest.mark.parametrize("cached_count", [0, 2, 3])
def test_cached_and_uncached_cases_have_the_same_voxels(monkeypatch, cached_count, thread_count):
    monkeypatch.setenv(LIMIT_VARIABLE, str((cached_count + 0.5) * CASE_BYTES / 1e9))
    dataset = Dataset()
    cache = CaseCache(dataset, CPU, half_precision=False, thread_count=thread_count)
    for name in "abcabc":
        image, labels = read_box(cache, name)
        np.testing.assert_array_equal(image, dataset.images[name][:, *BOX])
        np.testing.assert_array_equal(labels, image[:1].sign())
    assert sum(cache.count_cases().values()) == cached_count
    cache.close()


def test_nothing_is_cached_without_spare_memory(monkeypatch):
    monkeypatch.setattr(case_cache, "get_spare_host_bytes", lambda: CASE_BYTES - 1)
    cache = CaseCache(Dataset(), CPU, half_precision=False, thread_count=0)
    read_box(cache, "a")
    assert cache.count_cases() == {}


@pytest.mark.parametrize(("scale", "expected_dtype"), [(1, torch.float16), (1e5, torch.float32)])
def test_half_precision_never_overflows(scale, expected_dtype):
    dataset = Dataset(scale)
    image, _ = read_box(CaseCache(dataset, CPU, half_precision=True, thread_count=0), "a")
    assert image.dtype == expected_dtype
    np.testing.assert_allclose(image, dataset.images["a"][:, *BOX], rtol=1e-3)


@pytest.mark.parametrize("text", ["8 GB", "-1", "nan"])
def test_invalid_limit_is_rejected(monkeypatch, text):
    monkeypatch.setenv(LIMIT_VARIABLE, text)
    with pytest.raises(CrswinError, match=LIMIT_VARIABLE):
        CaseCache(Dataset(), CPU, half_precision=False, thread_count=0)


@pytest.mark.parametrize(
    ("controller", "limit_name", "unlimited", "used_key"),
    [("", "memory.max", "max", "anon"), ("memory", "memory.limit_in_bytes", 2**63 - 4096, "total_rss")],
)
def test_spare_memory_respects_an_enclosing_cgroup(tmp_path, monkeypatch, controller, limit_name, unlimited, used_key):
    (tmp_path / "membership").write_text(f"3:cpu:/other\n1:{controller}:/job/step\n")
    for path, limit in (("job", 16_000), ("job/step", unlimited)):
        (directory := tmp_path / controller / path).mkdir(parents=True)
        (directory / limit_name).write_text(f"{limit}\n")
        (directory / "memory.stat").write_text(f"file 9000\n{used_key} 3000\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=100_000, available=90_000))
    assert host_memory.get_spare_host_bytes() == 5000
    (tmp_path / controller / "job/memory.stat").unlink()
    monkeypatch.setattr(host_memory.psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=1000))
    assert host_memory.get_spare_host_bytes() == 7000
    (tmp_path / "membership").unlink()
    assert host_memory.get_spare_host_bytes() == 40_000
