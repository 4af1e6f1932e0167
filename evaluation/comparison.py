"""Comparing folders of predictions, and the tables and files that show the outcome."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, astuple, fields
from functools import partial
from pathlib import Path

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.columns import title_of
from crswin_nnunet.evaluation.folders import Location, evaluate
from crswin_nnunet.evaluation.outputs import ResultFiles, write_csv, write_strict_json
from crswin_nnunet.evaluation.pairing import pair_masks
from crswin_nnunet.evaluation.protocols import Protocol, get_protocol
from crswin_nnunet.evaluation.ranking import PERMUTATIONS, Comparison, Difference, Standing, rank_methods
from crswin_nnunet.evaluation.scoring import Labels
from crswin_nnunet.evaluation.tables import cell, interval
from crswin_nnunet.progress import Count
from crswin_nnunet.reports.pages import write_page
from crswin_nnunet.reports.tables import Cell, Table

_RESULTS = ResultFiles("crswin comparison", ("comparison.json", "ranking.csv", "differences.csv", "comparison.html"))


def _named(folders: Sequence[Location]) -> dict[str, Location]:
    """Name each folder by the fewest last parts of its path that tell all apart."""
    paths = [Path(folder).resolve() if ".." in Path(folder).parts else Path(folder).absolute() for folder in folders]
    for depth in range(1, max((len(path.parts) for path in paths), default=0) + 2):
        named = {Path(*path.parts[-depth:]).as_posix(): folder for path, folder in zip(paths, folders, strict=True)}
        if len(named) == len(folders):
            return named
    raise CrswinError("A folder of predictions is given twice. Name each once.")


def ranking_table(comparison: Comparison) -> Table:
    leader, by_site = comparison.leader, comparison.standings[0].site_rank is not None
    p_values = {test.worse: test.p_value for test in comparison.tests if test.better == comparison.standings[0].method}
    rows = []
    for one in comparison.standings:
        ranks = [one.mean_rank, one.rank_of_means, *([] if one.site_rank is None else [one.site_rank])]
        means = [cell(column, comparison.evaluations[one.method].mean(column)) for column in leader.protocol.ranked]
        p_value = _p_cell(p_values.get(one.method, float("nan")))
        rows.append([Cell(one.method), Cell(str(one.place), one.place), *map(_rank_cell, ranks), p_value, *means])
    headings = ["Method", "Place", "Mean rank", "Rank of means", *(["Site rank"] if by_site else []), "p against first"]
    return Table([*headings, *map(title_of, leader.protocol.ranked)], rows)


def _rank_cell(rank: float) -> Cell:
    return Cell(f"{rank:.3f}", rank)


def _p_cell(p_value: float) -> Cell:
    return Cell("<0.001", p_value) if p_value < 0.001 else cell("p", p_value)


def differences_table(comparison: Comparison, regions: Collection[str]) -> Table:
    rows: dict[tuple[str, str], list[Cell]] = {}
    for one in comparison.differences:
        if one.region in regions:
            pair = f"{one.first} minus {one.second}"
            row = rows.setdefault((pair, one.column), [Cell(pair), Cell(title_of(one.column))])
            row.append(cell(one.column, one.mean, interval(one.column, one.ci_low, one.ci_high)))
    return Table(["Methods", "Score", *regions], list(rows.values()))


def _write(folder: Path, record: dict[str, str], comparison: Comparison) -> None:
    leader = comparison.leader
    content = {**record, "version": 1, "protocol": leader.protocol.name, "cases": len(leader.cases)}
    content |= {"ranked_on": leader.protocol.ranked, "problems": comparison.problems, "notes": comparison.notes}
    content |= {"ranking": list(map(asdict, comparison.standings)), "tests": list(map(asdict, comparison.tests))}
    write_strict_json(folder / "comparison.json", content | {"differences": list(map(asdict, comparison.differences))})
    for name, kind, rows in (
        ("ranking", Standing, comparison.standings),
        ("differences", Difference, comparison.differences),
    ):
        write_csv(folder / f"{name}.csv", [[field.name for field in fields(kind)], *map(astuple, rows)])
    tests = [[Cell(test.better), Cell(test.worse), _p_cell(test.p_value)] for test in comparison.tests]
    write_page(
        folder / "comparison.html",
        "comparison.html",
        title="Comparison of methods",
        comparison=comparison,
        ranked=[title_of(column) for column in leader.protocol.ranked],
        permutations=PERMUTATIONS,
        ranking=ranking_table(comparison),
        tests=Table(["Better ranked", "Worse ranked", "p"], tests),
        differences=differences_table(comparison, leader.regions),
    )


def _part_of(progress: Count, index: int, count: int, done: int, total: int) -> None:
    progress(index * total + done, count * total)


def compare(
    predictions: Sequence[Location] | Mapping[str, Location],
    references: Location,
    output: Location | None = None,
    *,
    protocol: str | Protocol | None = None,
    labels: Labels = None,
    prediction_labels: Labels = None,
    reference_labels: Labels = None,
    cases: Collection[str] | None = None,
    only_predicted: bool = False,
    sites: Location | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Count | None = None,
) -> Comparison:
    """Score and rank folders of predictions, as ``crswin compare`` does. The options are those of ``evaluate``.

    ``only_predicted`` keeps the cases that any method has predicted, so that none gains by leaving one out.
    """
    folders = predictions if isinstance(predictions, Mapping) else _named(predictions)
    # All folders are looked at before any is scored, so that a wrong path costs no time.
    paired = [pair_masks(Path(folder), Path(references), cases, only_predicted)[0] for folder in folders.values()]
    names = {pair.reference.name for pairs in paired for pair in pairs}
    inputs = [
        *sorted(Path(folder).resolve() for folder in folders.values()),
        Path(references),
        protocol and get_protocol(protocol).name,
    ]
    with _RESULTS.claimed(None if output is None else Path(output), inputs, overwrite) as record:
        comparison = rank_methods(
            {
                method: evaluate(
                    folder,
                    references,
                    protocol=protocol,
                    prediction_labels=prediction_labels or labels,
                    reference_labels=reference_labels or labels,
                    cases=names,
                    sites=sites,
                    workers=workers,
                    progress=progress and partial(_part_of, progress, index, len(folders)),
                )
                for index, (method, folder) in enumerate(folders.items())
            }
        )
        if output is not None:
            _write(Path(output), record, comparison)
    return comparison
