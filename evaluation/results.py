"""What an evaluation returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from crswin_nnunet.evaluation.protocols import Protocol
from crswin_nnunet.evaluation.scoring import Scores
from crswin_nnunet.evaluation.statistics import Statistics, describe, row_means
from crswin_nnunet.evaluation.voxels import Floats

MEAN = "mean"  # stands in for a region: each case's mean over the regions
NO_SITE = "(no site)"


@dataclass(frozen=True)
class CaseResult:
    """A case that is ``missing`` or ``failed`` has the protocol's worst scores, and ``note`` says why."""

    name: str
    scores: Scores
    status: Literal["scored", "missing", "failed"] = "scored"
    note: str = ""
    disagreements: tuple[str, ...] = ()  # with MedPy


@dataclass(frozen=True)
class Site:
    cases: int
    means: dict[str, dict[str, float]]  # by region, then column


def _numbers_first(site: str) -> tuple[bool, float, str]:
    return site == NO_SITE, int(site) if site.isdecimal() else np.inf, site


@dataclass(frozen=True)
class Evaluation:
    protocol: Protocol
    cases: Sequence[CaseResult]
    notes: Sequence[str] = ()
    site_of: Mapping[str, str] = field(default_factory=dict)  # by case name; empty without a sites file
    output: Path | None = None

    @property
    def columns(self) -> list[str]:
        return list(self.cases[0].scores[self.protocol.region_names[0]])

    @property
    def regions(self) -> list[str]:
        """The protocol's regions, then their mean if there are several."""
        names = self.protocol.region_names
        return [*names, MEAN] if len(names) > 1 else names

    @property
    def problems(self) -> list[str]:
        """One line for each case that could not be scored, and for each disagreement with MedPy."""
        causes = ((case, (case.note,) if case.status != "scored" else case.disagreements) for case in self.cases)
        return [f"{case.name}: {cause}" for case, of_case in causes for cause in of_case]

    @property
    def headline(self) -> list[str]:
        """The columns to show first. HD95 in mm is among them where it is not the official HD95."""
        in_mm = [column for column in self.protocol.headline if self._differs_in_mm(column)]
        return [*self.protocol.headline, *(f"{column}_mm" for column in in_mm)]

    def values(self, column: str) -> Floats:
        """One column as (cases, ``regions``). An infinite distance counts as the protocol's penalty."""
        return self._tables[column]

    def mean(self, column: str, region: str | None = None) -> float:
        """The mean over cases for one region, or for all."""
        return self.summary[region or self.regions[-1]][column].mean

    @cached_property
    def summary(self) -> dict[str, dict[str, Statistics]]:
        """By region, then column."""
        described = iter(describe(np.stack(list(self._tables.values()), axis=2).reshape(len(self.cases), -1)))
        return {region: {column: next(described) for column in self.columns} for region in self.regions}

    @cached_property
    def empty_cases(self) -> dict[str, dict[str, int]]:
        """For each region, how many of the scored cases lack it in the reference, the prediction, or both."""
        scored = np.array([[case.status == "scored"] for case in self.cases])
        reference, prediction = ((self.values(column) == 0) & scored for column in ("reference_ml", "predicted_ml"))
        kinds = {"both": reference & prediction, "reference_only": reference & ~prediction}
        kinds["prediction_only"] = prediction & ~reference
        return {
            region: {kind: int(flags[:, index].sum()) for kind, flags in kinds.items()}
            for index, region in enumerate(self.protocol.region_names)
        }

    @cached_property
    def site_members(self) -> dict[str, list[int]]:
        """The positions in ``cases`` of each site's cases."""
        members: dict[str, list[int]] = {site: [] for site in self.site_of.values()}
        for index, case in enumerate(self.cases if self.site_of else ()):
            members.setdefault(self.site_of.get(case.name, NO_SITE), []).append(index)
        return {site: members[site] for site in sorted(members, key=_numbers_first)}

    @cached_property
    def sites(self) -> dict[str, Site]:
        return {site: Site(len(members), self._means(members)) for site, members in self.site_members.items()}

    def _means(self, members: list[int]) -> dict[str, dict[str, float]]:
        means = {column: row_means(table[members].T).tolist() for column, table in self._tables.items()}
        return {region: {column: means[column][index] for column in means} for index, region in enumerate(self.regions)}

    def _differs_in_mm(self, column: str) -> bool:
        return f"{column}_mm" in self.columns and any(
            not np.isclose(row[column], row[f"{column}_mm"], equal_nan=True)
            for case in self.cases
            for row in case.scores.regions.values()
        )

    @cached_property
    def _tables(self) -> dict[str, Floats]:
        rows = [[list(row.values()) for row in case.scores.regions.values()] for case in self.cases]
        cells = np.array(rows, float)  # (cases, regions, columns)
        cells[np.isinf(cells)] = self.protocol.rejection_penalty(None)
        if len(self.regions) > 1:
            cells = np.concatenate([cells, row_means(cells.swapaxes(1, 2))[:, None]], axis=1)
        return {column: cells[:, :, index] for index, column in enumerate(self.columns)}
