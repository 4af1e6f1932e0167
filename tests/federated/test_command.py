"""``crswin federate run``, and what the other commands make of its model."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

from crswin_nnunet.cli.app import app
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json
from crswin_nnunet.preprocessing.dataset_import import import_dataset
from crswin_nnunet.workflows.federate import Sources, make_sites, run_federation
from crswin_nnunet.workflows.federate_settings import federation_settings

HOSTILE = "<b>Süd & Co</b>"


def crswin(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def options(settings):
    values = settings.overrides.items()
    return ["--network=dense-unet", "--configuration=2d", *(f"--set={k}={json.dumps(v)}" for k, v in values)]


def test_from_a_sites_file_to_masks(hospitals, tmp_path):
    source, run, sites = hospitals.data / "north", tmp_path / "run", tmp_path / "sites.csv"
    rows = ["Our sites", "", "partition_id;SUBJECT_ID", *(f"{HOSTILE if n else 1};synthetic_00{n}" for n in range(4))]
    sites.write_text("\r\n".join(rows), encoding="utf-8-sig")
    command = ["federate", "run", source, "--sites", sites, "-o", run, "--rounds", 3, *options(hospitals.settings())]
    output = crswin(*command, "--set", "dense_unet.architecture.output_bias=0")
    assert "Round 3:" in output and "FeTS convergence score" in output and HOSTILE in output
    page = (run / "report.html").read_text()
    assert HOSTILE not in page and "&lt;b&gt;Süd" in page
    for title in ("Dice at each site", "Learning rate", "Batch size", "Local epochs", "Reward", "MB sent"):
        assert f"<figcaption>{title}<" in page
    assert not any(b"ynthetic" in file.read_bytes() for file in (run / "model").rglob("*.*"))

    crswin("export", run / "model", "-o", tmp_path / "bundle")
    crswin("predict", source / "Synthetic_000", "-m", tmp_path / "bundle", "-o", tmp_path / "ours", "--quality=exact")
    (dataset := tmp_path / "results/Dataset001_Shared").mkdir(parents=True)
    (dataset / "nnUNetTrainerDoubleAttentionDenseUNet__Plans__2d").symlink_to(run / "model")
    stock = [
        Path(sys.executable).with_name("nnUNetv2_predict"),
        "-i",
        run / "sites/1/data/imagesTr",
        "-o",
        tmp_path / "stock",
    ]
    names = (
        "-d Dataset001_Shared -tr nnUNetTrainerDoubleAttentionDenseUNet -p Plans -c 2d -f 0 -device cpu -npp 0 -nps 0"
    )
    subprocess.run([*stock, *names.split()], check=True, env=os.environ | {"nnUNet_results": str(dataset.parent)})
    ours, theirs = (sitk.ReadImage(tmp_path / name / "Synthetic_000.nii.gz") for name in ("ours", "stock"))
    assert sitk.GetArrayFromImage(theirs).any()
    assert np.mean(sitk.GetArrayFromImage(ours) == sitk.GetArrayFromImage(theirs)) > 0.99

    sites.write_text(sites.read_text(encoding="utf-8-sig").replace(f"{HOSTILE};synthetic_001", "1;synthetic_001"))
    with pytest.raises(CrswinError, match="the sites have other cases"):
        crswin(*command)


def test_datasets_are_sites_and_a_bad_case_is_named(hospitals, tmp_path):
    for number, name in enumerate(("north", "south"), start=1):
        import_dataset(hospitals.data / name, tmp_path / "raw" / f"Dataset00{number}_{name}", copy=True)
    specs = make_sites(Sources([tmp_path / "raw"]), tmp_path / "listed")
    assert [spec.name for spec in specs] == ["Dataset001_north", "Dataset002_south"]
    label = specs[1].data / "labelsTr" / "Synthetic_011.nii.gz"
    good = shutil.copy(label, tmp_path)
    sitk.WriteImage(sitk.ReadImage(label) * 2, label)
    sources, settings = Sources([spec.data for spec in specs]), hospitals.settings(rounds=1)
    with pytest.raises(CrswinError, match=r"Synthetic_011.*label\(s\) 4"):
        run_federation(sources, tmp_path / "run", settings, device="cpu")
    shutil.copy(good, label)
    assert run_federation(sources, tmp_path / "run", settings, device="cpu").model.is_dir()


def test_a_folder_with_other_files_is_refused(hospitals, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(CrswinError, match="is not empty"):
        run_federation(Sources([hospitals.data / "north"], split=2), tmp_path, hospitals.settings())
    assert [file.name for file in tmp_path.iterdir()] == ["report.html"]


def test_mixed_fedunet_is_the_papers_model():
    settings = federation_settings(preset="mixed-fedunet")
    assert (settings.trainer, settings.configuration) == ("nnUNetTrainerDoubleAttentionDenseUNetPaper", "2d")
    assert (settings.strategy, settings.reward) == ("rl-fedavg", "own")


@pytest.mark.parametrize(
    ("choice", "named"),
    [
        ({"federation": {"strategy": "fedsgd"}}, "Choose from: rl-fedavg"),
        ({"federation": {"strategy": "replay"}}, "--replay"),
        ({"federation": {"folds": ["7"]}}, "folds"),
        ({"federation": {"strategy": "fedavg", "agent": {"reward": "own"}}}, "no effect"),
        ({"settings": {"federation": {"proximity": 1}}}, "federation.proximity: no such setting"),
    ],
)
def test_bad_choices_are_named(choice, named):
    with pytest.raises(CrswinError, match=named):
        federation_settings(**choice)


def test_real_cases(real_data, hospitals, tmp_path):
    source = tmp_path / "source"
    for case in sorted((real_data / "brats_2mm" / "train").iterdir())[:4]:
        shutil.copytree(case, source / case.name)
    crswin("federate", "run", source, "--split=2", "-o", tmp_path / "run", "--rounds=2", *options(hospitals.settings()))
    assert read_json(tmp_path / "run" / "model" / "plans.json")["configurations"]["2d"]["spacing"] == [2, 2]


def test_sites_keep_the_folds_of_a_divided_dataset(hospitals, tmp_path):
    import_dataset(hospitals.data / "north", tmp_path / "raw")
    a, b, c, d = (f"Synthetic_00{number}" for number in range(4))
    (tmp_path / "raw/splits_final.json").write_text(json.dumps([{"train": [a], "val": [b, c, d]}]))
    (tmp_path / "sites.csv").write_text(f"site,case\n1,{a}\n1,{b}\n1,{c}\n2,{d}")
    specs = make_sites(Sources([tmp_path / "raw"], tmp_path / "sites.csv"), tmp_path / "run")
    folds = [read_json(spec.data / "splits_final.json") for spec in specs]
    assert folds == [[{"train": [a], "val": [b, c]}], [{"train": [d], "val": []}]]
