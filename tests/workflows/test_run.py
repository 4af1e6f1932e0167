import csv
import json
import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from crswin_nnunet.cli.app import app
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import locked
from crswin_nnunet.inference import predict
from crswin_nnunet.preprocessing.phantoms import write_phantoms
from crswin_nnunet.workflows.run import run


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("données brutes")
    write_phantoms(root / "scans", 3, shape=(20, 24, 28), name="BraTS-SSA-{:05d}-000", labels="2023")
    run(root / "scans", root / "run", settings=tiny)
    return root


@pytest.fixture
def copy(finished, tmp_path):
    """The finished run, moved to another place."""
    return Path(shutil.copytree(finished / "run", tmp_path / "run", symlinks=True))


def weights(model):
    return torch.load(model / "fold_0/checkpoint_final.pth", weights_only=False)["network_weights"]


def test_a_run_ends_with_scores_and_a_model_and_leaves_the_environment_alone(finished):
    rows = list(csv.DictReader((finished / "run/cases.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert sorted(row["region"] for row in rows) == ["ET", "TC", "WT"]
    assert all(0 <= float(row["dice"]) <= 1 and float(row["hd95"]) >= 0 for row in rows)
    assert (finished / "run/report.html").is_file()
    assert json.loads((finished / "run/summary.json").read_text())["protocol"] == "2023-SSA"
    assert weights(finished / "run/model")
    assert str(finished) not in os.environ.get("nnUNet_raw", "")  # noqa: SIM112


def test_running_again_does_only_what_is_left(finished, copy):
    stages = set()
    assert run(finished / "scans", copy, progress=lambda stage, _: stages.add(stage)).folds[0].steps == 4
    assert not {"Importing", "Training fold 0", "Validating fold 0"} & stages

    command = ["run", str(finished / "scans"), "--folds", "0", "1", "-o", str(copy), "--epochs", "3"]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0
    for expected in ("Fold 0: 6 steps", "Fold 1: 6 steps", "Validating fold 0", "2 case(s)"):
        assert expected in result.output


def test_an_interrupted_run_continues_to_the_same_weights(finished, copy):
    def interrupt(stage, done):
        if stage == "Training fold 0" and done > 0.7:
            raise KeyboardInterrupt

    for made in (*copy.glob("nnunet/nnUNet_results"), copy / "model"):
        shutil.rmtree(made)
    with pytest.raises(KeyboardInterrupt):
        run(finished / "scans", copy, progress=interrupt)
    progress = []
    result = run(finished / "scans", copy, progress=lambda *report: progress.append(report))
    assert [done for stage, done in progress if stage == "Training fold 0"] == [0.75, 1]
    torch.testing.assert_close(weights(result.model), weights(finished / "run/model"), rtol=0, atol=0)


def test_the_fold_all_reports_no_validation(finished, copy):
    result = run(finished / "scans", copy, folds=["all"])
    assert result.evaluation is None
    assert (copy / "model/fold_all/checkpoint_final.pth").is_file()


def test_another_job_may_not_take_over_a_folder(finished, copy, tmp_path):
    write_phantoms(tmp_path / "other", 2, shape=(20, 24, 28))
    refusals = {
        "holds another run: now data is": lambda: run(tmp_path / "other", copy),
        "holds another run: now method is nnunet": lambda: run(finished / "scans", copy, network="nnunet"),
        "began with other settings: now seed is 2, not 1": lambda: run(finished / "scans", copy, seed=2),
        "now patch_size is": lambda: run(finished / "scans", copy, settings={"patch_size": [8, 8, 8]}),
        "would have no effect": lambda: run(finished / "scans", copy, settings={"dense_unet": {"dice_weight": 0}}),
        "is not a crswin run": lambda: run(finished / "scans", tmp_path / "other"),
        "lies inside the source": lambda: run(finished / "scans", finished / "scans/run"),
        "no fold '3'": lambda: run(finished / "scans", copy, folds=[3]),
        "Choose from: cr-swin2-vt": lambda: run(finished / "scans", copy, network="nnunet", preset="paper"),
    }
    for message, attempt in refusals.items():
        with pytest.raises(CrswinError, match=message):
            attempt()
    with locked(copy), pytest.raises(CrswinError, match="in use"):
        run(finished / "scans", copy)
    assert any("only the folds 0 to 2" in note for note in run(finished / "scans", copy).evaluation.notes)
    shutil.rmtree(copy / "nnunet")
    with pytest.raises(CrswinError, match="training anew would replace"):
        run(finished / "scans", copy)
    torch.testing.assert_close(weights(copy / "model"), weights(finished / "run/model"), rtol=0, atol=0)


def test_a_corrected_label_of_the_same_size_is_other_data(finished, copy, tmp_path):
    scans = Path(shutil.copytree(finished / "scans", tmp_path / "scans"))
    label = next(scans.glob("*/*-seg.nii.gz"))
    label.write_bytes(label.read_bytes()[::-1])
    with pytest.raises(CrswinError, match="now data is"):
        run(scans, copy)


def test_a_broken_raw_dataset_is_named(stock_dataset, tmp_path):
    raw = Path(shutil.copytree(Path(stock_dataset["nnUNet_raw"], "Dataset007_Phantoms"), tmp_path / "raw"))
    next(raw.glob("labelsTr/*")).unlink()
    with pytest.raises(CrswinError, match="bad case"):
        run(raw, tmp_path / "run")


def test_init_fine_tunes_a_model_on_an_existing_raw_dataset(finished, stock_dataset, tmp_path):
    raw = Path(stock_dataset["nnUNet_raw"], "Dataset007_Phantoms")
    settings = {"epochs": 1, "iterations_per_epoch": 1, "cr_swin2_vt": {"optimizer": {"learning_rate": 1e-6}}}
    result = run(raw, tmp_path / "run", init=finished / "run/model", settings=settings)
    assert (result.folds[0].steps, result.evaluation.problems) == (1, [])
    torch.testing.assert_close(weights(result.model), weights(finished / "run/model"), rtol=0, atol=2e-6)


def test_a_dataset_that_is_not_brats_trains_the_stock_network_and_is_not_scored(stock_dataset, tiny, tmp_path):
    raw = Path(shutil.copytree(Path(stock_dataset["nnUNet_raw"], "Dataset007_Phantoms"), tmp_path / "raw"))
    content = json.loads((raw / "dataset.json").read_text())
    (raw / "dataset.json").write_text(json.dumps(content | {"labels": {"background": 0, "a": 1, "b": 2, "c": 3}}))
    result = run(
        raw, tmp_path / "run", network="nnunet", configuration="2d", epochs=1, settings={"iterations_per_epoch": 1}
    )
    assert result.evaluation is None
    assert any(name.startswith("decoder.seg_layers") for name in weights(result.model))
    assert len(predict(raw, result.model, tmp_path / "masks").masks) == 5


def test_real_cases_of_mixed_editions_train_and_predict_at_full_size(real_data, tiny, tmp_path):
    settings = tiny | {"epochs": 1, "patch_size": [80, 96, 80]}
    source = tmp_path / "scans"
    for case in sorted((real_data / "brats_2mm/train").iterdir())[1:4]:
        shutil.copytree(case, source / case.name, copy_function=os.symlink)
    result = run(source, tmp_path / "run", settings=settings)
    assert result.evaluation.problems == []
    case = real_data / "brats_1mm/2023/BraTS-GLI-00000-000"
    mask = nibabel.load(predict(case, result.model, tmp_path / "masks").masks[case.name])
    scan = nibabel.load(case / f"{case.name}-t1n.nii.gz")
    assert mask.shape == scan.shape == (240, 240, 155)
    np.testing.assert_array_equal(mask.affine, scan.affine)


def test_cases_that_a_fold_trains_on_are_not_scored(stock_dataset, tiny, tmp_path):
    raw = Path(shutil.copytree(Path(stock_dataset["nnUNet_raw"], "Dataset007_Phantoms"), tmp_path / "raw"))
    *seen, unseen = (f"Synthetic_00{number}" for number in range(5))
    (raw / "splits_final.json").write_text(json.dumps([{"train": seen, "val": [seen[0], unseen]}]))
    result = run(raw, tmp_path / "run", settings=tiny | {"batch_size": 3})
    assert [case.name for case in result.evaluation.cases] == [unseen]
