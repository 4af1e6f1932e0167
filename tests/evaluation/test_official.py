"""The files that we write against those of the official scorers."""

import csv

import pytest

from crswin_nnunet.evaluation import PROTOCOLS, evaluate


def cells(path):
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return {(row["case"], row["region"], column): row[column] for row in rows for column in list(row)[2:]}


@pytest.mark.parametrize("protocol", [name for name, protocol in PROTOCOLS.items() if protocol.checked])
def test_every_official_cell_matches(real_data, tmp_path, protocol):
    tables = sorted(real_data.glob(f"scoring/*/official/{protocol}.csv"))
    assert tables
    for table in tables:
        pairs = table.parents[1]
        result = evaluate(pairs / "prediction", pairs / "reference", tmp_path, protocol=protocol, overwrite=True)
        official, ours = cells(table), cells(tmp_path / "cases.csv")
        assert not result.problems
        assert {key[:2] for key in ours} == {key[:2] for key in official}
        expected = {key: float(value) for key, value in official.items()}
        assert {key: float(ours[key]) for key in official} == pytest.approx(expected, abs=1e-6, rel=0, nan_ok=True)


def test_no_official_table_is_left_out(real_data):
    names = {table.stem for table in real_data.glob("scoring/*/official/*.csv")}
    assert names == {name for name, protocol in PROTOCOLS.items() if protocol.checked}


def test_one_patient_in_two_editions_scores_perfectly(real_data, tmp_path):
    old = next(real_data.glob("brats_1mm/2021/*/*_seg.nii.gz"))
    (tmp_path / "BraTS-GLI-00000-000.nii.gz").symlink_to(old)
    result = evaluate(tmp_path, real_data / "brats_1mm/2023", tmp_path / "scores", prediction_labels="2021")
    assert (result.protocol.name, result.mean("lesionwise_dice"), result.mean("hd95")) == ("2023-GLI", 1, 0)
    assert "data:image/png" in (tmp_path / "scores/report.html").read_text()
