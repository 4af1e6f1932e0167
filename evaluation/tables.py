"""The tables that the terminal and the report both show."""

import math
from collections.abc import Collection, Sequence

from crswin_nnunet.evaluation.columns import shown, title_of
from crswin_nnunet.evaluation.results import Evaluation
from crswin_nnunet.evaluation.summary import CLASS_COLUMNS, class_table, worst_site
from crswin_nnunet.reports.tables import Cell, Table


def cell(column: str, value: float, detail: str = "") -> Cell:
    return Cell(shown(column, value), value, detail)


def interval(column: str, low: float, high: float) -> str:
    return "" if math.isnan(low) else f"{shown(column, low)} to {shown(column, high)}"


def leading_columns(evaluation: Evaluation) -> list[str]:
    """The headline, then what explains it: the lesion counts, or else the first paper's other two metrics."""
    has_lesions = "lesion_fp" in evaluation.columns
    return [*evaluation.headline, *(("lesion_fp", "lesion_fn") if has_lesions else ("sensitivity", "specificity"))]


def means_table(evaluation: Evaluation, with_intervals: Collection[str]) -> Table:
    """The means of the leading columns, with their bootstrap intervals for these regions."""

    def mean_cell(column: str, region: str) -> Cell:
        one = evaluation.summary[region][column]
        return cell(column, one.mean, interval(column, one.ci_low, one.ci_high) if region in with_intervals else "")

    rows = [
        [Cell(title_of(column)), *(mean_cell(column, region) for region in evaluation.regions)]
        for column in leading_columns(evaluation)
    ]
    return Table(["Score", *evaluation.regions], rows)


def statistics_table(evaluation: Evaluation) -> Table:
    rows = []
    for column in evaluation.columns:
        for region in evaluation.protocol.region_names:
            one = evaluation.summary[region][column]
            figures = [cell(column, value) for value in (one.mean, one.sd, one.q1, one.median, one.q3)]
            rows.append([Cell(title_of(column)), Cell(region), Cell(str(one.count), one.count), *figures])
    return Table(["Score", "Region", "Cases", "Mean", "SD", "Q1", "Median", "Q3"], rows)


def cases_table(evaluation: Evaluation, columns: Sequence[str], regions: Sequence[str]) -> Table:
    places = [(column, evaluation.regions.index(region)) for column in columns for region in regions]
    rows = []
    for index, case in enumerate(evaluation.cases):
        name = Cell(case.name, detail="" if case.status == "scored" else case.status)
        site = [Cell(evaluation.site_of.get(case.name, ""))] if evaluation.site_of else []
        rows.append([name, *site, *(cell(column, evaluation.values(column)[index, at]) for column, at in places)])
    leading = ["Case", "Site"] if evaluation.site_of else ["Case"]
    groups = [("", len(leading)), *((title_of(column), len(regions)) for column in columns)]
    flagged = {index for index, case in enumerate(evaluation.cases) if case.status != "scored"}
    return Table([*leading, *list(regions) * len(columns)], rows, groups, flagged)


def _site_label(name: str) -> str:
    return f"site {name}" if name.isdecimal() else name


def sites_table(evaluation: Evaluation, regions: Sequence[str]) -> Table:
    places = [(region, column) for column in evaluation.headline for region in regions]
    rows = [
        [Cell(name), Cell(str(site.cases), site.cases), *(cell(c, site.means[region][c]) for region, c in places)]
        for name, site in evaluation.sites.items()
    ]
    worst = [(column, worst_site(evaluation, region, column)) for region, column in places]
    footer = [cell(column, site[1], _site_label(site[0])) if site else Cell("-") for column, site in worst]
    groups = [("", 2), *((title_of(column), len(regions)) for column in evaluation.headline)]
    headings = ["Site", "Cases", *(region for region, _ in places)]
    return Table(headings, rows, groups, footer=[Cell("Worst site"), Cell(""), *footer])


def classes_table(evaluation: Evaluation) -> Table:
    *rows, mean = (
        [Cell(name), *(cell(column, row[column]) for column in CLASS_COLUMNS)]
        for name, row in class_table(evaluation).items()
    )
    return Table(["Class", *map(title_of, CLASS_COLUMNS)], rows, footer=mean)


def empty_table(evaluation: Evaluation) -> Table:
    rows = [
        [Cell(region), *(Cell(str(count), count) for count in counts.values())]
        for region, counts in evaluation.empty_cases.items()
    ]
    return Table(["Region", "Both empty", "Reference empty", "Prediction empty"], rows)
