"""Whole commands, each in a process of its own."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from crswin_nnunet.brats.volumes import read_labels
from crswin_nnunet.preprocessing.phantoms import write_phantoms
from crswin_nnunet.workflows.doctor import check_training_step

pytestmark = pytest.mark.gpu


def run_command(name, *arguments, directory):
    executable = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    process = subprocess.run([executable, *map(str, arguments)], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


def compute_agreement(first_directory, second_directory):
    """Return the fraction of the voxels with a label in either mask whose labels are equal."""
    paths = sorted(first_directory.glob("*.nii.gz"))
    first, second = (
        np.stack([read_labels(directory / path.name).array for path in paths])
        for directory in (first_directory, second_directory)
    )
    return 1 - np.count_nonzero(first != second) / np.count_nonzero(first | second)


def read_mean_dice(directory):
    with (directory / "cases.csv").open() as file:
        return np.mean([float(row["dice"]) for row in csv.DictReader(file)])


def test_run_learns_and_its_masks_match_those_of_a_cpu(device, tmp_path):
    write_phantoms(tmp_path / "scans", 6, (28, 32, 28))
    settings = ["--epochs=2", "--set=iterations_per_epoch=100", "--seed=0", f"--device={device}"]
    run_command("crswin", "run", "scans", "-o", "run", *settings, directory=tmp_path)
    assert ("Training step: eager with CUDA graphs" in (tmp_path / "run/nnunet.log").read_text()) == (
        device.type == "cuda"
    )
    assert read_mean_dice(tmp_path / "run") > 0.6
    for output, name in (("device", device), ("cpu", "cpu")):
        options = ["-m", "run/model", "-o", output, "--quality=exact", f"--device={name}"]
        run_command("crswin", "predict", "scans", *options, directory=tmp_path)
    assert compute_agreement(tmp_path / "device", tmp_path / "cpu") > 0.99


@pytest.mark.parametrize("trainer_name", ["nnUNetTrainerCRSwin2VT", "nnUNetTrainerFast"])
def test_stock_commands_train_and_predict(make_trainer, device, tmp_path, trainer_name):
    trainer = make_trainer("iterations_per_epoch=60", name=trainer_name)
    images = Path(os.environ["nnUNet_raw"], "Dataset007_Phantoms", "imagesTr")  # noqa: SIM112
    options = ["-tr", trainer_name, "-device", device]
    run_command("nnUNetv2_train", 7, "3d_fullres", 0, *options, directory=tmp_path)
    options += ["-d", 7, "-c", "3d_fullres", "-f", 0, "-npp", 1, "-nps", 1]
    run_command("nnUNetv2_predict", "-i", images, "-o", "stock", *options, directory=tmp_path)
    options = ["-m", trainer.output_folder_base, "--quality=exact", f"--device={device}"]
    run_command("crswin", "predict", images, "-o", "masks", *options, directory=tmp_path)
    assert compute_agreement(tmp_path / "stock", tmp_path / "masks") > 0.98


ONE_RANK = """
import sys, torch, torch.distributed as dist
from nnunetv2.run.run_training import get_trainer_from_args
torch.cuda.set_device(0)
dist.init_process_group("nccl", f"file://{sys.argv[1]}", rank=0, world_size=1)
trainer = get_trainer_from_args("7", sys.argv[3], 0, sys.argv[2], device=torch.device("cuda"))
trainer.run_training()
assert trainer.is_ddp
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("trainer_name", "configuration", "expected_path"),
    [
        ("nnUNetTrainerCRSwin2VT", "3d_fullres", "eager with CUDA graphs in"),
        ("nnUNetTrainerDoubleAttentionDenseUNet", "2d", "eager in"),  # batch Dice and SyncBatchNorm
    ],
)
def test_one_rank_ddp_trains(make_trainer, cuda, tmp_path, monkeypatch, trainer_name, configuration, expected_path):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    settings = {"epochs": 2, "iterations_per_epoch": 30, "validation_iterations": 1, "batch_size": 2}
    trainer = make_trainer(name=trainer_name, configuration=configuration, base=settings)
    output = run_command(
        Path(sys.executable).name, "-c", ONE_RANK, tmp_path / "store", trainer_name, configuration, directory=tmp_path
    )
    assert f"Training step: {expected_path}" in output
    assert "Rejected" not in output
    assert Path(trainer.output_folder, "checkpoint_final.pth").is_file()


def run_federation(directory, device, *options):
    cases = write_phantoms(directory / "scans", 10, (28, 32, 28))
    rows = [f"{index % 2 + 1},{case.name}\n" for index, case in enumerate(cases)]
    (directory / "sites.csv").write_text("Partition_ID,Subject_ID\n" + "".join(rows))
    arguments = ["scans", "--sites=sites.csv", "-o", "run", "--seed=0", f"--device={device}", *options]
    run_command("crswin", "federate", "run", *arguments, directory=directory)
    return [json.loads(line) for line in next((directory / "run").rglob("rounds.jsonl")).read_text().splitlines()]


def test_federation_learns(device, tmp_path):
    rounds = run_federation(tmp_path, device, "--rounds=5", "--set=iterations_per_epoch=60")
    assert rounds[-1]["dice"] > 0.5


def test_private_federation_yields_a_model(device, tmp_path):
    options = [
        "--rounds=2",
        "--set=iterations_per_epoch=4",
        "--epsilon=8",
        "--secure-aggregation",
        "--set=patch_size=[32,32,32]",
    ]
    assert len(run_federation(tmp_path, device, *options)) == 2
    run_command(
        "crswin", "predict", "scans", "-m", "run/model", "-o", "masks", f"--device={device}", directory=tmp_path
    )
    assert len(list((tmp_path / "masks").glob("*.nii.gz"))) == 10


def test_doctor_finds_the_compiled_step_working(device):
    finding = check_training_step(device.type)
    assert finding.status == "ok", finding.detail
    assert finding.detail.startswith("compiled")
