import csv
import json
import shutil
import statistics

import numpy as np
import pytest
from scipy import stats

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation import evaluate
from crswin_nnunet.evaluation.statistics import describe


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text(), parse_constant=pytest.fail)


def test_statistics_equal_those_of_scipy_and_skip_undefined_scores():
    values = np.random.default_rng(3).beta(5, 1, 60)
    plain, with_gaps, undefined = describe(
        np.stack([values, np.where(values > 0.9, np.nan, values), values * np.nan], 1)
    )
    interval = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert (plain.mean, plain.sd) == pytest.approx((statistics.mean(values), statistics.stdev(values)))
    assert [plain.q1, plain.median, plain.q3] == pytest.approx(statistics.quantiles(values, method="inclusive"))
    assert (plain.ci_low, plain.ci_high) == pytest.approx(interval, abs=0.003)
    assert (with_gaps.count, with_gaps.mean) == pytest.approx(((values <= 0.9).sum(), values[values <= 0.9].mean()))
    assert undefined.count == 0


def test_the_summary_agrees_with_the_table_of_cases(folders, tmp_path, save, tumour):
    save(folders[0] / "BraTS2021_00000.nii.gz", tumour((1, 2, 1)))
    evaluate(*folders, tmp_path, protocol="2026-GLI", labels="2021")
    summary, rows = summary_in(tmp_path), rows_of(tmp_path / "cases.csv")
    enhancing = [row for row in rows if row["region"] == "ET"]
    assert summary["regions"]["ET"]["nsd"]["mean"] == pytest.approx(np.mean([float(row["nsd"]) for row in enhancing]))
    assert [row["lesionwise_hd95"] for row in enhancing] == ["inf", "1.0", "2.0"]
    assert summary["regions"]["ET"]["lesionwise_hd95"]["mean"] == pytest.approx((373 + 1 + 2) / 3)
    assert any("infinite" in note for note in summary["notes"])
    assert summary["regions"]["RC"]["dice"]["mean"] is None
    assert summary["empty_cases"]["ET"] == {"both": 0, "reference_only": 0, "prediction_only": 1}
    assert summary["empty_cases"]["RC"]["both"] == 3
    lesion = rows_of(tmp_path / "lesions.csv")[0]
    assert [lesion[column] for column in ("region", "outcome", "x", "y", "z")] == ["ET", "missed", "10", "10", "8"]


def test_the_class_table_pools_the_voxels_of_all_cases(folders, tmp_path, tumour):
    (folders[0] / "BraTS2021_00000.nii.gz").unlink()
    evaluate(*folders, tmp_path)
    actual, predicted = np.stack([tumour()] * 3), np.stack([0 * tumour(), tumour(shift=1), tumour(shift=2)])
    classes, ious = summary_in(tmp_path)["classes"], []
    for name, label in {"background": 0, "NETC": 1, "ED": 2, "ET": 4}.items():
        ours, theirs = predicted == label, actual == label
        precision, recall = theirs[ours].mean(), ours[theirs].mean()
        ious.append((ours & theirs).sum() / (ours | theirs).sum())
        expected = [precision, recall, statistics.harmonic_mean([precision, recall]), ious[-1]]
        assert list(classes[name].values()) == pytest.approx(expected)
    assert classes["mean"]["iou"] == pytest.approx(np.mean(ious))


def test_sites_get_their_means_and_the_worst_is_named(crswin, folders, tmp_path):
    (tmp_path / "sites.csv").write_text(
        "Partition_ID,Subject_ID\n10,FeTS2022_00001\n2,FeTS2022_00000\n2,FeTS2022_00009"
    )
    status, text = crswin("evaluate", *folders, "--sites", tmp_path / "sites.csv", "-o", tmp_path)
    summary = summary_in(tmp_path)
    means = [(name, site["means"]["WT"]["hd95"]) for name, site in summary["sites"].items()]
    assert (status, means) == (0, [("2", 0), ("10", 1), ("(no site)", 2)])
    assert summary["worst_site"]["WT"] == {
        "dice": {"site": "10", "mean": pytest.approx(13 / 14)},
        "hd95": {"site": "10", "mean": 1},
    }
    assert "does not list BraTS2021_00002" in text


def test_a_sites_file_of_other_cases_is_refused(folders, tmp_path):
    (tmp_path / "sites.csv").write_text("site,case\n1,other")
    with pytest.raises(CrswinError, match="lists none of the cases"):
        evaluate(*folders, sites=tmp_path / "sites.csv")


def test_millimetres_are_shown_where_the_official_hd95_counts_voxels(crswin, tmp_path, save, tumour):
    files = [save(tmp_path / f"{shift}.nii", tumour(shift=shift), np.diag([2.0, 2, 2, 1])) for shift in (1, 0)]
    _, text = crswin("evaluate", *files, "--protocol", "2021")
    assert [line.split()[-1] for line in text.splitlines() if line.startswith("HD95")] == ["1.00", "2.00"]


def test_names_stay_text_in_spreadsheets(tmp_path, save, tumour):
    for name in "=1+1", "@cmd", 'a,"b"', "Zoë":
        save(tmp_path / "masks" / f"{name}.nii.gz", tumour())
        save(tmp_path / "references" / f"{name}.nii.gz", tumour())
    evaluate(tmp_path / "masks", tmp_path / "references", tmp_path, protocol="2023-GLI", labels="2021")
    for table in "cases.csv", "lesions.csv":
        assert {row["case"] for row in rows_of(tmp_path / table)} == {"'=1+1", "'@cmd", 'a,"b"', "Zoë"}


@pytest.mark.parametrize("name", ["summary.json", "cases.csv", "report.html"])
def test_only_our_own_files_are_replaced(folders, tmp_path, name):
    (tmp_path / name).write_text('{"foreground_mean": {}}')
    with pytest.raises(CrswinError, match="will not replace"):
        evaluate(*folders, tmp_path)
    assert (tmp_path / name).read_text() == '{"foreground_mean": {}}'
    evaluate(*folders, tmp_path / "out")
    evaluate(*folders, tmp_path / "out", cases=["BraTS2021_00001"], overwrite=True)
    assert len(rows_of(tmp_path / "out/cases.csv")) == 3


def test_the_results_of_other_masks_are_replaced_only_when_asked(crswin, folders, tmp_path):
    predictions, references = folders
    scores = tmp_path / "scores" / "cases.csv"
    for _ in range(2):
        assert crswin("evaluate", predictions, references, "-o", scores.parent)[0] == 0
    before = scores.read_bytes()
    perfect = shutil.copytree(references, tmp_path / "perfect")
    for other in ([perfect, references], [predictions, references, "--protocol", "2023-GLI", "--labels", "2021"]):
        status, said = crswin("evaluate", *other, "-o", scores.parent)
        assert status == 1 and "--overwrite" in said and scores.read_bytes() == before
    assert crswin("evaluate", perfect, references, "-o", scores.parent, "--overwrite")[0] == 0
    assert scores.read_bytes() != before


def test_swapped_labels_are_pointed_out(folders, save, tumour):
    assert not any("swapped" in note for note in evaluate(*folders).notes)
    for mask in folders[0].iterdir():
        save(mask, tumour(values=(2, 1, 4)))
    assert any("swapped" in note for note in evaluate(*folders).notes)
