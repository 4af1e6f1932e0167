"""The options and the display that the scoring commands share."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.cells import cell_len

from crswin_nnunet.cli.display import console, messages

if TYPE_CHECKING:
    from crswin_nnunet.evaluation import Evaluation
    from crswin_nnunet.reports.tables import Cell, Table

Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="DIR", help="Write the tables and a report here.")
]
ProtocolName = Annotated[
    str | None,
    typer.Option(
        "--protocol",
        metavar="P",
        help="Whose scorer to follow: 2021 (also 2020, 2022, fets), 2023-{GLI,MEN,MET,PED,SSA}, "
        "2024-{GLI,MET,PED,SSA,MEN-RT}, 2025-{GLI,MEN,MET,PED,SSA,MEN-RT} or 2026-{GLI,PED,GoAT,MET}. "
        "By default, that of the edition that the case names show.",
    ),
]
Labels = Annotated[
    str | None,
    typer.Option(
        metavar="EDITION",
        help="What the label values of both sides mean: 2021, 2023, nnunet, 2024-GLI, 2024-PED, MEN-RT or by-name. "
        "By default, what the folder's dataset.json or crswin predict states, and else the protocol's.",
    ),
]
OneSidesLabels = Annotated[str | None, typer.Option(metavar="EDITION", help="As --labels, for this side only.")]
OnlyPredicted = Annotated[
    bool, typer.Option("--only-predicted", help="Leave out references without a prediction, which otherwise fail.")
]
Sites = Annotated[Path | None, typer.Option(metavar="CSV", help="A FeTS partitioning file, for scores by site.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the results of other masks or another protocol.")]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="Cases at once. By default one a core, up to 8.")]


def _padded(texts: Sequence[str], right: bool) -> list[str]:
    width = max(map(cell_len, texts))
    return [" " * (width - cell_len(text)) + text if right else text + " " * (width - cell_len(text)) for text in texts]


def _column(heading: str, cells: Sequence["Cell"], numeric: bool) -> list[str]:
    texts = _padded([heading, *(cell.text for cell in cells)], numeric)
    details = _padded(["", *(cell.detail and f" ({cell.detail})" for cell in cells)], right=False)
    return [text + detail for text, detail in zip(texts, details, strict=True)]


def show_table(table: "Table") -> None:
    """Print at full width however narrow the terminal is, because rich would cut digits off."""
    body = [*table.rows, table.footer] if table.footer else table.rows
    columns = map(_column, table.headings, zip(*body, strict=True), table.numeric)
    blocks = []
    for title, span in table.groups or [("", len(table.headings))]:
        lines = ["  ".join(line) for line in zip(*itertools.islice(columns, span), strict=True)]
        blocks.append(_padded([title, *lines], right=False))
    console.print()
    for index, line in enumerate(zip(*blocks, strict=True)):
        if text := "    ".join(line).rstrip():
            console.print(text, style="bold" if index < 2 else None)


def show_remarks(notes: Sequence[str], problems: Sequence[str]) -> None:
    console.print()
    for note in notes:
        console.print(note)
    if problems:
        messages.print(f"{len(problems)} problem(s). A case that cannot be scored has the worst scores:", style="red")
        for problem in problems:
            messages.print(f"  {problem}", style="red")


def show_evaluation(evaluation: "Evaluation", *, per_case: bool = False) -> None:
    """Print the mean scores, notes and problems, and with ``per_case`` each case's Dice and HD95 before them."""
    from crswin_nnunet.evaluation import tables

    console.print(f"{len(evaluation.cases)} case(s) under protocol {evaluation.protocol.name}")
    if per_case:
        hd95 = "hd95_mm" if "hd95_mm" in evaluation.headline else "hd95"
        show_table(tables.cases_table(evaluation, ("dice", hd95), evaluation.protocol.region_names))
    show_table(tables.means_table(evaluation, with_intervals=evaluation.regions[-1:]))
    if len(evaluation.cases) > 1:
        console.print("Means over cases. In brackets is the 95% bootstrap interval.")
    if evaluation.sites:
        show_table(tables.sites_table(evaluation, evaluation.regions[-1:]))
    show_remarks(evaluation.notes, evaluation.problems)
    if evaluation.output:
        console.print(f"Report: {evaluation.output / 'report.html'}")
