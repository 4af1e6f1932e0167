"""Integration tests of ``crswin benchmark``. No test compares times."""

import os

import psutil
import pytest
import torch

from crswin_nnunet.cli.benchmark import show_benchmark
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.workflows.benchmark import BenchmarkResult, TrainerResult, run_benchmark
from crswin_nnunet.workflows.benchmark_prediction import PredictionSpeed, get_seconds_per_mask
from crswin_nnunet.workflows.benchmark_training import TrainingProcess, TrainingSpeed


def test_other_trainers_are_measured_after_one_fails(monkeypatch):
    monkeypatch.setattr("crswin_nnunet.workflows.benchmark.STOCK_TRAINER", "nnUNetTrainerMissing")
    missing, measured = run_benchmark(device="cpu", seconds=0, compile_concurrently=True).trainers
    assert (missing.training, missing.prediction) == (None, None)
    assert missing.errors[0].startswith("Training failed")
    assert measured.errors == []
    assert measured.training.execution.startswith("eager")
    assert measured.training.throughput > 0
    assert measured.prediction.startup_seconds > 0


def test_timeout_ends_the_process(tmp_path):
    others = set(psutil.Process().children())
    process = TrainingProcess(("1", "nnUNetTrainer", "nnUNetPlans"), torch.device("cpu"), 1, tmp_path / "log")
    with pytest.raises(CrswinError, match="timed out"):
        process.wait_until_ready(timeout=0)
    process.close()
    assert set(psutil.Process().children()) <= others


@pytest.mark.parametrize("patch_edge", [0, 48, 4096])
def test_invalid_patch_edge_is_rejected(patch_edge):
    with pytest.raises(CrswinError, match="--patch-edge"):
        run_benchmark(device="cpu", patch_edge=patch_edge)


def test_time_per_case_leaves_out_the_startup(tmp_path):
    masks = [tmp_path / name for name in "abc"]
    for mask, seconds in zip(masks, (106, 100, 101), strict=True):
        mask.touch()
        os.utime(mask, (seconds, seconds))
    assert get_seconds_per_mask(masks) == 3


def test_ratios_are_to_stock_nnunet(capsys):
    stock = TrainerResult("stock", TrainingSpeed(10, 20, 60, 8, "compiled"), PredictionSpeed(2, 9))
    other = TrainerResult("other", TrainingSpeed(50, 60, 90, 4, "compiled"), PredictionSpeed(0.25, 5))
    show_benchmark(BenchmarkResult("GPU", 128, [stock, other]))
    output = capsys.readouterr().out
    assert all(text in output for text in ("50.0 samples/s (5.0x)", "60.0 samples/s (3.0x)", "0.250 s/case (8.0x)"))
