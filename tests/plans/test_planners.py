import itertools
import json
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from nnunetv2.run.run_training import get_trainer_from_args

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.networks import CRSwin2VT
from crswin_nnunet.plans import sizing, step_time
from crswin_nnunet.plans.configure import configure
from crswin_nnunet.plans.memory import RUNTIME_BYTES, MemoryModel
from crswin_nnunet.plans.planners import (
    CRSwin2VTPaperPlanner,
    CRSwin2VTPlanner,
    DoubleAttentionDenseUNetPaperPlanner,
    DoubleAttentionDenseUNetPlanner,
)


@pytest.fixture
def plan(preprocessed):
    """Plans for 1,000 scans of the given shape and spacing."""

    def plan(planner=CRSwin2VTPlanner, shape=(140, 171, 136), spacing=(1, 1, 1), **options):
        instance = planner(7, **options)
        instance.dataset_fingerprint |= {"shapes_after_crop": [shape], "spacings": [spacing]}
        instance.dataset_json["numTraining"] = 1000
        configurations = instance.plan_experiment()["configurations"]
        assert "3d_fullres" in configurations
        return configurations["3d_fullres"]

    return plan


def architecture(configuration):
    return configuration["architecture"]["arch_kwargs"]["settings"]


def test_the_paper_planner_gives_the_published_set_up_on_brats(plan):
    configuration = plan(CRSwin2VTPaperPlanner)
    assert (configuration["patch_size"], configuration["batch_size"]) == ([128, 128, 128], 1)
    assert set(configuration["normalization_schemes"]) == {"Percentile1To99Normalization"}
    trainer = get_trainer_from_args(
        "7", "3d_fullres", 0, "nnUNetTrainerCRSwin2VTPaper", "CRSwin2VTPaperPlans", device=torch.device("cpu")
    )
    assert trainer.configuration_manager.configuration["departures_from_paper"] == []


def test_patch_and_batch_grow_with_the_budget_and_stay_inside_it(plan):
    voxels = []
    for budget in (1.2, 2, 8, 40):
        configuration = plan(gpu_memory_target_in_gb=budget)
        assert configuration["estimated_memory_gb"] <= budget
        voxels.append(math.prod(configuration["patch_size"]) * configuration["batch_size"])
    assert voxels == sorted(set(voxels))
    assert configuration["patch_size"] == [144, 176, 128]
    with pytest.raises(CrswinError, match="Raise -gpu_memory_target"):
        plan(shape=(32, 32, 32), gpu_memory_target_in_gb=0.5)


def write_settings(preprocessed, settings):
    content = {"configurations": {"3d_fullres": {"crswin": settings}}}
    (preprocessed / "CRSwin2VTPlans.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("settings", "step_seconds", "width", "batch"),
    [
        ({}, None, 48, 2),
        ({"minutes": 120}, 0.28, 48, 2),
        ({"minutes": 120}, 0.29, 32, 1),
        ({"epochs": 20, "minutes": 120}, None, 32, 1),
        ({"epochs": 20, "cr_swin2_vt": {"architecture": {"mlp_ratio": 3}}}, None, 48, 1),
    ],
)
def test_only_a_short_run_gets_the_slim_network(plan, preprocessed, monkeypatch, settings, step_seconds, width, batch):
    monkeypatch.setattr(sizing, "measure_step_seconds", lambda *_: step_seconds or pytest.fail("no time is needed"))
    write_settings(preprocessed, settings)
    configuration = plan()
    assert (architecture(configuration)["width"], configuration["batch_size"]) == (width, batch)
    assert configuration["patch_size"] == [128, 128, 128]
    assert configuration.get("measured_step", {}).get("seconds") == step_seconds


@pytest.mark.parametrize(("minutes", "width"), [(10, 32), (120, 48)])
def test_time_limit_counts_without_a_device_to_measure_on(plan, preprocessed, monkeypatch, minutes, width):
    monkeypatch.setattr("crswin_nnunet.plans.planners.choose_device", lambda: None)
    write_settings(preprocessed, {"minutes": minutes})
    assert architecture(plan())["width"] == width


def test_step_is_timed_again_only_for_another_device_or_patch(plan, preprocessed, monkeypatch):
    durations = iter([1.0, 2.0, 3.0])
    monkeypatch.setattr(sizing, "measure_step_seconds", lambda *_: next(durations))
    write_settings(preprocessed, {"minutes": 5})
    measured = [plan(), plan(), plan(shape=(40, 40, 40))]
    monkeypatch.setattr(sizing, "get_device_name", lambda _: "another")
    measured.append(plan(shape=(40, 40, 40)))
    assert [configuration["measured_step"]["seconds"] for configuration in measured] == [1, 1, 2, 3]


def test_cpu_step_time_is_a_probes_time_scaled_by_the_voxels(monkeypatch):
    ticks = itertools.count(0, 0.5)
    monkeypatch.setattr(step_time, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    network = torch.nn.Conv3d(4, 1, 1)
    assert step_time.measure_step_seconds(network, (2, 4, 128, 128, 32), torch.device("cpu"), torch.float32) == 4


def test_thick_slices_get_flat_tokens(plan):
    configuration = plan(shape=(10, 250, 220), spacing=(10, 1.5, 1.5))
    assert architecture(configuration)["token_size"] == [1, 4, 4]
    assert configuration["patch_size"][0] <= 12


def test_plans_share_a_data_folder_only_if_their_data_is_the_same(plan, preprocessed):
    stock = json.loads((preprocessed / "nnUNetPlans.json").read_text())["configurations"]["3d_fullres"]
    small = {"shape": (32, 32, 32)}
    variants = [
        stock,
        plan(**small),
        plan(overwrite_target_spacing=[2.0, 2.0, 2.0], **small),
        plan(CRSwin2VTPaperPlanner, plans_name="nnUNetPlans", **small),
    ]
    assert len({variant["data_identifier"] for variant in variants}) == 4
    assert plan(gpu_memory_target_in_gb=2, **small)["data_identifier"] == variants[1]["data_identifier"]


def test_planning_again_keeps_settings_and_plans_for_them(plan, preprocessed):
    narrow = plan(shape=(64, 64, 64))
    settings = {"epochs": 500, "cr_swin2_vt": {"architecture": {"width": 96}}}
    configure(preprocessed / "CRSwin2VTPlans.json", "3d_fullres", settings)
    wide = plan(shape=(64, 64, 64))
    assert wide["crswin"] == settings
    assert wide["estimated_memory_gb"] > narrow["estimated_memory_gb"]


def test_the_dense_unet_planner_fits_depth_patch_and_batch_in_2d_and_3d(plan, preprocessed):
    shallow = plan(DoubleAttentionDenseUNetPlanner, shape=(14, 30, 30))
    assert (shallow["patch_size"], len(architecture(shallow)["dense_layers"])) == ([16, 32, 32], 2)
    full = plan(DoubleAttentionDenseUNetPlanner, gpu_memory_target_in_gb=4)
    assert len(architecture(full)["dense_layers"]) == 3
    slices = json.loads((preprocessed / "DoubleAttentionDenseUNetPlans.json").read_text())["configurations"]["2d"]
    assert slices["patch_size"] == [176, 144]
    assert 16 < slices["batch_size"] <= 32
    assert max(full["estimated_memory_gb"], slices["estimated_memory_gb"]) <= 4
    assert slices["data_identifier"] != full["data_identifier"]


@pytest.mark.parametrize("configuration", ["2d_plain_unet", "3d_fullres_plain_unet"])
def test_the_papers_plain_unet_is_a_configuration_for_stock_trainers(plan, configuration):
    plan(DoubleAttentionDenseUNetPaperPlanner, shape=(32, 32, 48))
    trainer = get_trainer_from_args(
        "7",
        configuration,
        0,
        "nnUNetTrainerVanillaAdam1en3",
        "DoubleAttentionDenseUNetPaperPlans",
        False,
        torch.device("cpu"),
    )
    network = trainer.build_network_architecture(trainer.plans_manager, trainer.configuration_manager, 4, 3, False)
    patch = trainer.configuration_manager.patch_size
    assert (type(network).__name__, network.encoder.output_channels) == ("PlainConvUNet", [32, 64, 128, 256, 512])
    assert network(torch.randn(2, 4, *patch)).shape == (2, 3, *patch)


def test_the_baseline_refuses_our_plans(plan):
    plan(shape=(32, 32, 32))
    with pytest.raises(CrswinError, match="not a U-Net"):
        get_trainer_from_args(
            "7", "3d_fullres", 0, "nnUNetTrainerBaseline", "CRSwin2VTPlans", device=torch.device("cpu")
        )


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_memory_estimate_covers_a_measured_peak_without_waste():
    script = Path(__file__).parents[2] / "benchmarks" / "memory.py"
    command = [sys.executable, script, "--one", "CRSwin2VT", "default", "2", "64", "96", "80"]
    measured = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    network = CRSwin2VT.from_preset("default", input_channels=4, num_classes=3, patch_size=(64, 96, 80))
    estimate = MemoryModel.of(network, 4, (64, 64, 64)).peak((64, 96, 80), 2) - RUNTIME_BYTES
    assert 0.9 < estimate / (measured["peak"] - measured["before"]) < 1.6
