"""Writing results as tables and JSON."""

import csv
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.results import Evaluation
from crswin_nnunet.files import atomic_file, digest, locked, write_json

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass(frozen=True)
class ResultFiles:
    """What a command writes. The first is a JSON file that records the ``format``, and the inputs as a digest."""

    format: str
    names: tuple[str, ...]

    @contextmanager
    def claimed(self, folder: Path | None, inputs: Iterable[object], overwrite: bool) -> Iterator[dict[str, str]]:
        """Lock ``folder`` and yield that record. Unasked, only our own results for the same inputs are replaced."""
        if folder is None:
            yield {}
            return
        if folder.exists() and not folder.is_dir():
            raise CrswinError(f"{folder} is a file. Name a folder for the results.")
        resolved = [part.resolve() if isinstance(part, Path) else part for part in inputs]
        record = {"format": self.format, "inputs": digest(*map(str, resolved))}
        with locked(folder):
            if present := ", ".join(name for name in self.names if (folder / name).exists()):
                earlier = _json_object(folder / self.names[0])
                if earlier.get("format") != self.format:
                    raise CrswinError(
                        f"{folder} holds {present}, which this command did not write and will not replace. "
                        "Choose another folder with -o."
                    )
                if earlier.get("inputs") != record["inputs"] and not overwrite:
                    raise CrswinError(
                        f"{folder} holds the results of other masks or of another protocol. Choose another folder "
                        "with -o, or replace them with --overwrite."
                    )
            yield record


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError):
        return {}


def _as_text(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with (
        atomic_file(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(_as_text, row) for row in rows)


def _null_for_nan(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _null_for_nan(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_null_for_nan(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content


def write_strict_json(path: Path, content: dict[str, Any]) -> None:
    write_json(path, _null_for_nan(content))


def case_rows(evaluation: Evaluation) -> Iterator[list[object]]:
    site = ["site"] if evaluation.site_of else []
    yield ["case", "region", *evaluation.columns, *site, "status", "note"]
    for case in evaluation.cases:
        site = [evaluation.site_of.get(case.name, "")] if evaluation.site_of else []
        for region, row in case.scores.regions.items():
            yield [case.name, region, *row.values(), *site, case.status, case.note]


def lesion_rows(evaluation: Evaluation) -> Iterator[list[object]]:
    scores = [column.removeprefix("lesionwise_") for column in evaluation.columns if column.startswith("lesionwise_")]
    yield ["case", "region", "outcome", "small", "reference_ml", "predicted_ml", "x", "y", "z", *scores]
    for case in evaluation.cases:
        for region, outcome, small, reference_ml, predicted_ml, centre, values in case.scores.lesions:
            yield [case.name, region, outcome, int(small), reference_ml, predicted_ml, *centre[::-1], *values.values()]
