import csv
import itertools
import json
import shutil

import numpy as np
import pytest
from scipy import stats

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation import CaseResult, Evaluation, Scores, compare, get_protocol, rank_methods
from crswin_nnunet.evaluation.ranking import permutation_p_values


def evaluation_of(cells, protocol="2021", sites=()):
    """From (cases, 3 regions, [dice, hd95]), where NSD follows Dice."""
    cases = []
    for number, case in enumerate(cells):
        rows = [{"dice": dice, "hd95": hd95, "nsd": dice} for dice, hd95 in case]
        cases.append(CaseResult(str(number), Scores(dict(zip(("ET", "TC", "WT"), rows, strict=True)), [], None)))
    return Evaluation(get_protocol(protocol), cases, site_of={str(number): site for number, site in enumerate(sites)})


@pytest.mark.parametrize("seed", range(4))
def test_all_three_rankings_equal_scipys_ranks(seed):
    cells = np.random.default_rng(seed).integers(0, 5, (4, 9, 3, 2)) / 4  # with many ties
    sites = np.array(list("aaaaaabbc"))
    comparison = rank_methods({name: evaluation_of(one, sites=sites) for name, one in zip("ABCD", cells, strict=True)})
    costs = cells * [-1, 1]
    ranks = stats.rankdata(costs, "min", axis=0)
    by_site = [stats.rankdata(ranks[:, sites == site].mean(axis=1), "min", axis=0) for site in "abc"]
    of_means = stats.rankdata(costs.mean(axis=1), "min", axis=0)
    expected = np.stack([ranks.mean((1, 2, 3)), of_means.mean((1, 2)), np.mean(by_site, (0, 2, 3))], axis=1)
    ours = {one.method: (one.mean_rank, one.rank_of_means, one.site_rank) for one in comparison.standings}
    assert np.array([ours[name] for name in "ABCD"]) == pytest.approx(expected)
    assert [one.mean_rank for one in comparison.standings] == pytest.approx(sorted(expected[:, 0]))


def test_p_values_equal_those_of_all_possible_swaps():
    advantages = np.random.default_rng(0).integers(-4, 7, (11, 3))
    signs = np.array(list(itertools.product((1, -1), repeat=11)))
    exact = (signs @ advantages >= advantages.sum(axis=0)).mean(axis=0)
    assert permutation_p_values(advantages) == pytest.approx(exact, abs=0.005)


def test_equal_methods_share_a_place_and_do_not_differ():
    result = evaluation_of(np.random.default_rng(0).random((8, 3, 2)))
    comparison = rank_methods({"a": result, "b": result})
    assert [one.place for one in comparison.standings] == [1, 1]
    assert comparison.tests[0].p_value == 1


def test_differences_are_paired():
    cells = np.random.default_rng(0).random((20, 3, 2)) / 2
    comparison = rank_methods({"plain": evaluation_of(cells), "better": evaluation_of(cells + np.array([0.01, 0]))})
    gap = next(one for one in comparison.differences if (one.region, one.column) == ("mean", "dice"))
    assert (gap.first, gap.cases) == ("better", 20)
    assert (gap.mean, gap.ci_low, gap.ci_high) == pytest.approx((0.01,) * 3)


def test_a_rightly_empty_region_beats_a_false_positive():
    empty, false = np.full((2, 3, 2), np.nan), np.full((2, 3, 2), [0, 373])
    comparison = rank_methods({"false": evaluation_of(false, "2026-GoAT"), "empty": evaluation_of(empty, "2026-GoAT")})
    assert [(one.method, one.mean_rank) for one in comparison.standings] == [("empty", 1), ("false", 2)]
    assert comparison.differences[0].mean == 1


def test_different_cases_are_not_compared():
    with pytest.raises(CrswinError, match="same cases"):
        rank_methods({"a": evaluation_of(np.ones((2, 3, 2))), "b": evaluation_of(np.ones((3, 3, 2)))})


def test_the_command_ranks_folders_of_one_name(crswin, folders, tmp_path):
    perfect = shutil.copytree(folders[1], tmp_path / "=best/predictions")
    status, text = crswin("compare", folders[0], perfect, folders[1], "-o", tmp_path / "out")
    with (tmp_path / "out/ranking.csv").open() as file:
        ranking = [(row["method"], float(row["mean_rank"])) for row in csv.DictReader(file)]
    assert status == 0
    assert ranking == [("'=best/predictions", 1), (f"{tmp_path.name}/predictions", pytest.approx(5 / 3))]
    (test,) = json.loads((tmp_path / "out/comparison.json").read_text())["tests"]
    assert test["p_value"] == pytest.approx(1 / 4, abs=0.005)
    assert "=best/predictions" in text
    assert "=best/predictions" in (tmp_path / "out/comparison.html").read_text()


def test_no_method_gains_by_leaving_out_its_worst_case(crswin, folders, tmp_path):
    shirker = shutil.copytree(folders[0], tmp_path / "shirker")
    (shirker / "BraTS2021_00002.nii.gz").unlink()
    assert compare([shirker, folders[0]], folders[1], only_predicted=True).standings[0].method == "predictions"
    status, text = crswin("compare", shirker, *folders)
    assert status == 1
    assert "shirker: BraTS2021_00002: There is no prediction" in text


def test_one_folder_is_no_comparison(crswin, folders):
    assert "at least two" in crswin("compare", *folders)[1]
    assert "given twice" in crswin("compare", folders[0], *folders)[1]
