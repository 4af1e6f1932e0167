"""The page of an evaluation."""

from collections.abc import Sequence
from pathlib import Path

from crswin_nnunet.evaluation import tables
from crswin_nnunet.evaluation.columns import COUNTS, is_distance, shown, title_of
from crswin_nnunet.evaluation.examples import Example
from crswin_nnunet.evaluation.results import Evaluation
from crswin_nnunet.reports.boxplots import BoxPlot, box_plot
from crswin_nnunet.reports.overlays import legend
from crswin_nnunet.reports.pages import write_page


def _plot(evaluation: Evaluation, column: str) -> BoxPlot:
    groups = dict(zip(evaluation.protocol.region_names, evaluation.values(column).T, strict=False))
    names = [case.name for case in evaluation.cases]
    return box_plot(title_of(column), groups, names, logarithmic=is_distance(column))


def write_report(
    path: Path, evaluation: Evaluation, examples: Sequence[Example], title: str, banner: Sequence[str]
) -> None:
    leading, first = tables.leading_columns(evaluation), evaluation.headline[0]
    plotted = dict.fromkeys([*evaluation.headline, "sensitivity", "specificity"])
    listed = [*evaluation.headline, *(column for column in leading if column in COUNTS)]
    write_page(
        path,
        "evaluation.html",
        title=title,
        banner=banner,
        evaluation=evaluation,
        notes=evaluation.notes[len(banner) :],
        means=tables.means_table(evaluation, evaluation.regions),
        plots=[_plot(evaluation, column) for column in plotted],
        examples=[(example, f"{title_of(first)} {shown(first, example.score)}") for example in examples],
        legend=legend(evaluation.protocol.convention),
        sites=tables.sites_table(evaluation, evaluation.regions) if evaluation.sites else None,
        cases=tables.cases_table(evaluation, listed, evaluation.regions),
        classes=tables.classes_table(evaluation),
        empty=tables.empty_table(evaluation),
        statistics=tables.statistics_table(evaluation),
    )
