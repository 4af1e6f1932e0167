"""Figures over all cases beyond the plain statistics, and the content of ``summary.json``."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from crswin_nnunet import __version__
from crswin_nnunet.evaluation.columns import is_distance
from crswin_nnunet.evaluation.measures import ratio
from crswin_nnunet.evaluation.results import NO_SITE, Evaluation
from crswin_nnunet.evaluation.statistics import row_means

CLASS_COLUMNS = ("precision", "recall", "f1", "iou")


def class_table(evaluation: Evaluation) -> dict[str, dict[str, float]]:
    """Scores of each label over the voxels of all cases together, then their mean: Mixed-FedUNet's Tables 4 and 5."""
    confusion = np.sum([case.scores.confusion for case in evaluation.cases], axis=0)
    table = {}
    for name, label in {"background": 0, **evaluation.protocol.convention.tissues}.items():
        hits, actual, predicted = map(int, (confusion[label, label], confusion[label].sum(), confusion[:, label].sum()))
        shares = (hits, predicted), (hits, actual), (2 * hits, actual + predicted), (hits, actual + predicted - hits)
        table[name] = {column: ratio(*share) for column, share in zip(CLASS_COLUMNS, shares, strict=True)}
    means = row_means(np.array([list(row.values()) for row in table.values()]).T)
    return table | {"mean": dict(zip(CLASS_COLUMNS, means.tolist(), strict=True))}


def worst_site(evaluation: Evaluation, region: str, column: str) -> tuple[str, float] | None:
    """The site with the worst mean, and that mean."""
    means = [(name, site.means[region][column]) for name, site in evaluation.sites.items() if name != NO_SITE]
    pick = max if is_distance(column) else min
    return pick((item for item in means if not math.isnan(item[1])), key=lambda item: item[1], default=None)


def _worst_sites(evaluation: Evaluation, region: str) -> dict[str, Any]:
    worst = {column: worst_site(evaluation, region, column) for column in evaluation.headline}
    return {column: {"site": site[0], "mean": site[1]} for column, site in worst.items() if site}


def summary_of(evaluation: Evaluation) -> dict[str, Any]:
    content = {
        "version": 1,
        "crswin": __version__,
        "protocol": evaluation.protocol.name,
        "cases": len(evaluation.cases),
        "missing": [case.name for case in evaluation.cases if case.status == "missing"],
        "failed": {case.name: case.note for case in evaluation.cases if case.status == "failed"},
        "disagreements": {case.name: case.disagreements for case in evaluation.cases if case.disagreements},
        "notes": list(evaluation.notes),
        "regions": {
            region: {column: asdict(statistics) for column, statistics in columns.items()}
            for region, columns in evaluation.summary.items()
        },
        "empty_cases": evaluation.empty_cases,
        "classes": class_table(evaluation),
    }
    if evaluation.sites:
        content["sites"] = {name: asdict(site) for name, site in evaluation.sites.items()}
        content["worst_site"] = {region: _worst_sites(evaluation, region) for region in evaluation.regions}
    return content
