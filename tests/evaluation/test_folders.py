"""Nothing is scored wrongly in silence."""

import json
import math
import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pytest

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation import evaluate, pairs
from crswin_nnunet.evaluation.planning import FEW_CASES

FIRST = "BraTS2021_00000.nii.gz"


def dices(result, region="ET"):
    return [case.scores[region]["dice"] for case in result.cases]


def test_the_command_scores_and_names_its_protocol(crswin, folders, tumour):
    status, text = crswin("evaluate", *folders, "--per-case", "--cross-check")
    dice = [(tumour(shift=shift)[tumour() == 4] == 4).mean() for shift in range(3)]
    assert status == 0
    assert "Protocol 2021 was chosen" in text
    assert "MedPy agrees" in text
    assert next(line for line in text.splitlines() if line.startswith("Dice")).split()[1] == f"{np.mean(dice):.3f}"
    assert next(line for line in text.splitlines() if "00002" in line).split()[1] == f"{dice[2]:.3f}"


def moved(shift):
    return np.array([[-1.0, 0, 0, shift], [0, -1, 0, 239], [0, 0, 1, 0], [0, 0, 0, 1]])


DAMAGE = {
    "no prediction": lambda path, save, mask: path.unlink(),
    "truncated": lambda path, save, mask: path.write_bytes(path.read_bytes()[:-20]),
    "not a NIfTI": lambda path, save, mask: path.write_text("<html>" * 100),
    "another shape": lambda path, save, mask: save(path, mask[1:]),
    "lost the affine": lambda path, save, mask: save(path, mask, np.eye(4)),
    "another affine": lambda path, save, mask: save(path, mask, moved(-5)),
    "labels 1, 2, 3, but": lambda path, save, mask: save(path, np.minimum(mask, 3)),
    "whole numbers": lambda path, save, mask: save(path, mask / 3),
    "Duplicate": lambda path, save, mask: save(path.with_suffix(""), mask),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_prediction_is_named_and_stays_in_the_mean(crswin, folders, save, tumour, tmp_path, cause):
    sound = dices(evaluate(*folders))
    DAMAGE[cause](folders[0] / FIRST, save, tumour())
    status, text = crswin("evaluate", *folders, "-o", tmp_path / "out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert status == 1
    assert any("BraTS2021_00000" in line and cause in line for line in text.splitlines())
    assert [*summary["missing"], *summary["failed"]] == ["BraTS2021_00000"]
    assert summary["regions"]["ET"]["dice"]["mean"] == pytest.approx(sum(sound[1:]) / 3)
    assert summary["regions"]["WT"]["hd95"]["mean"] == pytest.approx((374 + 1 + 2) / 3)


def test_a_bad_reference_stays_in_the_mean_too(folders):
    (folders[1] / FIRST).write_bytes(b"")
    result = evaluate(*folders)
    assert [case.status for case in result.cases] == ["failed", "scored", "scored"]
    assert result.mean("hd95", "WT") == pytest.approx((374 + 1 + 2) / 3)
    assert result.summary["WT"]["reference_ml"].count == 2


@pytest.mark.parametrize(
    ("protocol", "penalty"),
    [("2023-GLI", 374), ("2024-GLI", 337), ("2025-MET", math.hypot(20, 24, 30)), ("2026-GLI", 373), ("2026-MET", 373)],
)
def test_a_missing_case_has_the_worst_score_even_in_an_empty_region(folders, save, tumour, protocol, penalty):
    save(folders[1] / FIRST, tumour((1, 2, 1)))
    (folders[0] / FIRST).unlink()
    row = evaluate(*folders, protocol=protocol, labels="2021").cases[0].scores["ET"]
    assert (row["dice"], row["lesionwise_dice"], row["hd95"], row["lesionwise_hd95"]) == (0, 0, penalty, penalty)


@pytest.mark.parametrize("turn", [[[0, -1], [1, -1], [2, 1]], [[2, 1], [0, -1], [1, 1]]])
def test_another_orientation_is_aligned_with_a_note(folders, turn):
    sound = dices(evaluate(*folders))
    path = folders[0] / "BraTS2021_00001.nii.gz"
    nibabel.save(nibabel.load(path).as_reoriented(np.array(turn)), path)
    result = evaluate(*folders)
    assert (dices(result), result.problems) == (sound, [])
    assert any("BraTS2021_00001" in note and "would reject" in note for note in result.notes)


@pytest.mark.parametrize("pattern", ["{name}_seg", "team_{name}_pred", "{digits}", "ours-{digits}", "sub/{lower}"])
def test_predictions_are_found_under_the_names_of_other_tools(folders, pattern):
    sound = dices(evaluate(*folders))
    (folders[0] / "sub").mkdir()
    for path in list(folders[0].glob("*.gz")):
        name = path.name.removesuffix(".nii.gz")
        path.rename(folders[0] / f"{pattern.format(name=name, digits=name[-5:], lower=name.lower())}.nii.gz")
    assert dices(evaluate(*folders)) == sound


def test_doubtful_names_are_not_matched(folders):
    for name in "BraTS2021_00000_a", "BraTS2021_00000_b":
        shutil.copy(folders[0] / FIRST, folders[0] / f"{name}.nii.gz")
    (folders[0] / FIRST).unlink()
    (folders[0] / "BraTS2021_00001.nii.gz").rename(folders[0] / "BraTS-GoAT-00001.nii.gz")
    result = evaluate(*folders)
    assert [case.status for case in result.cases] == ["missing", "missing", "scored"]
    assert any("without a reference" in note and "BraTS-GoAT-00001" in note for note in result.notes)


def test_unrelated_folders_are_refused(folders, save, tumour, tmp_path):
    with pytest.raises(CrswinError, match="is named like one"):
        evaluate(save(tmp_path / "other/x.nii.gz", tumour()).parent, folders[1])


def test_cases_can_be_limited(folders):
    (folders[0] / FIRST).unlink()
    predicted = evaluate(*folders, only_predicted=True)
    assert (len(predicted.cases), predicted.problems) == (2, [])
    assert any("2 of 3 references" in note for note in predicted.notes)
    limited = evaluate(*folders, cases=["BraTS2021_00002", "BraTS2021_00000"])
    assert [case.status for case in limited.cases] == ["missing", "scored"]
    with pytest.raises(CrswinError, match="no reference for BraTS2021_00007"):
        evaluate(*folders, cases=["BraTS2021_00007"])


def test_two_files_are_a_pair_whatever_their_names(folders, save, tumour, tmp_path):
    result = evaluate(save(tmp_path / "output.nii", tumour()), folders[1] / FIRST)
    assert [(case.name, case.scores["TC"]["dice"]) for case in result.cases] == [("BraTS2021_00000", 1)]


@pytest.mark.parametrize("protocol", ["2021", "2023-GLI", "2025-GLI", "2026-GoAT"])
def test_the_cross_check_fails_on_a_wrong_distance(crswin, folders, monkeypatch, protocol):
    arguments = "evaluate", *folders, "--cross-check", "--protocol", protocol, "--labels", "2021"
    assert crswin(*arguments)[0] == 0
    monkeypatch.setattr(pairs, "HAUSDORFF_SHARE", 0.3)
    status, text = crswin(*arguments)
    assert status == 1
    assert "but MedPy gives" in text


def test_worker_processes_give_the_same_results_and_torch_is_never_imported(folders, tmp_path):
    for folder in folders:
        for number in range(3, FEW_CASES):
            shutil.copy(folder / f"BraTS2021_0000{number % 3}.nii.gz", folder / f"BraTS2021_{number:05}.nii.gz")
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import sys\nfrom crswin_nnunet.evaluation import evaluate\n"
        "evaluate(*sys.argv[1:], protocol='2025-GLI', labels='2021', workers=2)\n"
        "evaluate(*sys.argv[1:3], protocol='2025-GLI', labels='2021', cases=['BraTS2021_00001'])\n"
        "assert not {'torch', 'nnunetv2', 'medpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, script, *folders, tmp_path / "parallel"], check=True)
    evaluate(*folders, tmp_path / "serial", protocol="2025-GLI", labels="2021", workers=1)
    for name in "cases.csv", "lesions.csv", "report.html":
        assert (tmp_path / "parallel" / name).read_bytes() == (tmp_path / "serial" / name).read_bytes()
