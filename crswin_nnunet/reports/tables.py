"""A table of text that a page and a terminal can both show."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Cell(NamedTuple):
    text: str
    value: float | None = None  # what a number sorts by; None marks text
    detail: str = ""  # small print


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    groups: Sequence[tuple[str, int]] = ()  # titles above the headings, each with the number of columns it spans
    flagged: Collection[int] = ()  # rows that need attention
    footer: Sequence[Cell] = ()

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds numbers."""
        return [cell.value is not None for cell in self.rows[0]] if self.rows else [False] * len(self.headings)

    @property
    def group_titles(self) -> list[str]:
        """For each column, the title of the group that starts there, or an empty string."""
        titles = [title if step == 0 else "" for title, span in self.groups for step in range(span)]
        return titles or [""] * len(self.headings)
