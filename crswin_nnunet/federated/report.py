"""The report of a federation."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from crswin_nnunet.federated import guards
from crswin_nnunet.federated.records import Round, SiteRound, convergence_score
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.reports.lineplots import LinePlot, line_plot
from crswin_nnunet.reports.pages import write_page
from crswin_nnunet.reports.tables import Cell, Table

_CHOICES = ("Learning rate", "Batch size", "Local epochs")


def by_fold(rounds: Sequence[Round]) -> dict[str, list[Round]]:
    folds: dict[str, list[Round]] = {}
    for record in rounds:
        folds.setdefault(record.fold, []).append(record)
    return folds


def notes_on(settings: Federation, rounds: Sequence[Round]) -> Iterator[str]:
    yield from guards.describe(settings)
    for fold, records in by_fold(rounds).items():
        if settings.reward and all(record.dice is None and record.loss is None for record in records):
            yield f"No site validates fold {fold}, so the agent had no reward and kept the plan's settings."
        failures = Counter((name, s.failure) for record in records for name, s in record.sites.items() if s.failure)
        for (site, reason), count in failures.items():
            yield f"Site {site} failed in {count} of {len(records)} rounds of fold {fold}: {reason}."


def _number(value: float | None, form: str) -> Cell:
    return Cell("-", 0) if value is None else Cell(format(value, form), value)


def site_table(rounds: Sequence[Round]) -> Table:
    """One fold's totals and last values."""
    private = any(site.epsilon is not None for record in rounds for site in record.sites.values())
    rows, flagged = [], []
    for index, name in enumerate(rounds[-1].sites):
        history = [record.sites[name] for record in rounds]
        dice, epsilon = (
            [v for s in history if (v := getattr(s, key)) is not None] or [None] for key in ("dice", "epsilon")
        )
        failed = sum(site.failure is not None for site in history)
        counts = sum(site.steps > 0 for site in history), failed, sum(site.patches for site in history)
        traffic = sum(site.bytes_up for site in history), sum(site.bytes_down for site in history)
        rows.append(
            [
                Cell(name),
                _number(dice[-1], ".3f"),
                *(_number(count, ",") for count in counts),
                *(_number(size / 1e6, ",.1f") for size in traffic),
                *([_number(epsilon[-1], ".3g")] if private else []),
            ]
        )
        flagged += [index] if failed else []
    headings = ["Site", "Last Dice", "Rounds", "Failures", "Patches", "MB sent", "MB received"]
    return Table(headings + ["Epsilon"] * private, rows, flagged=flagged)


def _plot(
    title: str, rounds: Sequence[Round], value: Callable[[SiteRound], float | None], logarithmic: bool = False
) -> LinePlot | None:
    series = {name: [value(record.sites[name]) for record in rounds] for name in rounds[-1].sites}
    return line_plot(title, series, logarithmic=logarithmic)


def _fold(settings: Federation, rounds: Sequence[Round]) -> dict[str, Any]:
    scores = [
        line_plot("Mean Dice", {"all sites": [record.dice for record in rounds]}, neutral=True),
        _plot("Dice at each site", rounds, lambda site: site.dice),
        _plot("Training loss", rounds, lambda site: site.training_loss),
        _plot("MB sent", rounds, lambda site: site.bytes_up / 1e6),
    ]
    choices = [
        _plot(title, rounds, lambda site, knob=knob: site.action[knob] if site.action else None, logarithmic=True)  # type: ignore[misc]
        for knob, title in enumerate(_CHOICES)
        if settings.strategy != settings.aggregation
    ]
    return {
        "rounds": len(rounds),
        "minutes": sum(record.seconds for record in rounds) / 60,
        "simulated_minutes": sum(record.simulated_seconds for record in rounds) / 60,
        "patches": sum(record.patches for record in rounds),
        "convergence": convergence_score(list(rounds)),
        "sites": list(rounds[-1].sites),
        "table": site_table(rounds),
        "scores": [plot for plot in scores if plot],
        "choices": [plot for plot in (*choices, _plot("Reward", rounds, lambda site: site.reward)) if plot],
    }


def write_report(path: Path, settings: Federation, rounds: Sequence[Round], notes: Sequence[str]) -> None:
    folds = {name: _fold(settings, records) for name, records in by_fold(rounds).items()}
    write_page(path, "federation.html", title="Federated training", settings=settings, folds=folds, banner=notes)
