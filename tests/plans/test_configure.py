import json

import pytest
from typer.testing import CliRunner

from crswin_nnunet.cli.app import app
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.plans.configure import check_early, configure, parse_assignments


def crswin(*arguments):
    return CliRunner().invoke(app, ["configure", *arguments], catch_exceptions=False)


def test_settings_accumulate_and_nothing_else_in_the_file_changes(preprocessed):
    file = preprocessed / "nnUNetPlans.json"
    before = json.loads(file.read_text())
    crswin("7", "--set", "epochs=5", "--set", "cr_swin2_vt.vat.target=prediction")
    crswin("Dataset007_Phantoms", "--set", "cr_swin2_vt.vat.weight=1e-1", "--set", "batch_size=3")
    ours = {"epochs": 5, "cr_swin2_vt": {"vat": {"target": "prediction", "weight": 0.1}}}
    before["configurations"]["3d_fullres"] |= {"batch_size": 3, "crswin": ours}
    assert json.loads(file.read_text()) == before
    assert '"epochs": 5' in crswin(str(file)).output
    assert "epochs" not in crswin("7", "--reset").output


def test_a_child_configuration_starts_from_its_parents_settings(preprocessed):
    file = preprocessed / "nnUNetPlans.json"
    plans = json.loads(file.read_text())
    plans["configurations"]["child"] = {"inherits_from": "3d_fullres"}
    file.write_text(json.dumps(plans))
    configure(file, "3d_fullres", {"epochs": 5})
    assert configure(file, "child", {"seed": 1}).items() >= {"epochs": 5, "seed": 1}.items()
    assert "seed" not in configure(file, "3d_fullres", {})


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epoch=5", "epoch: no such setting"),
        ("epochs=0", r"epochs: .*greater than 0 \(got 0\)"),
        ("minutes=NaN", "minutes: .*finite"),
        ("minutes=1,5", r"minutes: .*\(got '1,5'\)"),
        ("version=2", "version: Input should be 1"),
        ("batch_size=0", "batch_size: .*greater than 0"),
        ("cr_swin2_vt=3", "cr_swin2_vt: .*valid dictionary"),
        ("cr_swin2_vt.vat.target=both", "cr_swin2_vt.vat.target: .*'labels' or 'prediction'"),
        ("cr_swin2_vt.architecture.windows=[4,4,4]", "cr_swin2_vt.architecture.windows: no such setting"),
        ("cr_swin2_vt.architecture.width=50", "head counts that divide it"),
        ("epochs", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named_and_not_written(preprocessed, assignment, message):
    file = preprocessed / "nnUNetPlans.json"
    before = file.read_bytes()
    with pytest.raises(CrswinError, match=message):
        configure(file, "3d_fullres", parse_assignments([assignment]))
    with pytest.raises(CrswinError, match=message):
        check_early(parse_assignments([assignment]), 3)
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["8"], "no single dataset 8"),
        (["7", "-p", "Other"], "has: nnUNetPlans"),
        (["7", "-c", "3d"], "Choose from: 2d"),
    ],
)
def test_what_is_not_there_is_named(preprocessed, arguments, message):
    with pytest.raises(CrswinError, match=message):
        crswin(*arguments)
