"""Scoring a folder of predictions against its references."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from crswin_nnunet.brats.sites import read_sites, site_of_cases
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation import notes as noted
from crswin_nnunet.evaluation.crosscheck import require_medpy
from crswin_nnunet.evaluation.examples import Example, draw_examples, find_scans
from crswin_nnunet.evaluation.jobs import score_job
from crswin_nnunet.evaluation.outputs import ResultFiles, case_rows, lesion_rows, write_csv, write_strict_json
from crswin_nnunet.evaluation.pairing import pair_masks
from crswin_nnunet.evaluation.planning import declarations, plan_jobs, run_jobs
from crswin_nnunet.evaluation.protocols import Protocol
from crswin_nnunet.evaluation.report import write_report
from crswin_nnunet.evaluation.results import Evaluation
from crswin_nnunet.evaluation.scoring import Labels
from crswin_nnunet.evaluation.summary import summary_of
from crswin_nnunet.progress import Count

Location: TypeAlias = str | os.PathLike[str]
RESULTS = ResultFiles("crswin evaluation", ("summary.json", "cases.csv", "lesions.csv", "report.html"))


def _placed(sites: Path, names: Sequence[str]) -> dict[str, str]:
    if placed := site_of_cases(read_sites(sites), names):
        return placed
    raise CrswinError(f"{sites} lists none of the cases, such as {names[0]}. Check that it is their sites file.")


def write_results(
    folder: Path,
    record: dict[str, str],
    evaluation: Evaluation,
    examples: Sequence[Example],
    title: str,
    banner: Sequence[str],
) -> None:
    write_strict_json(folder / "summary.json", record | summary_of(evaluation))  # first, as it marks the folder as ours
    write_csv(folder / "cases.csv", case_rows(evaluation))
    write_csv(folder / "lesions.csv", lesion_rows(evaluation))
    write_report(folder / "report.html", evaluation, examples, title, banner)


def evaluate(
    predictions: Location,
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
    scans: Location | None = None,
    overlays: bool = True,
    cross_check: bool = False,
    overwrite: bool = False,
    title: str = "Segmentation scores",
    notes: Sequence[str] = (),
    workers: int | None = None,
    progress: Count | None = None,
) -> Evaluation:
    """Score folders of masks, or two files, as ``crswin evaluate`` does, and write the results to ``output``.

    ``cases`` limits the references to these names. ``title`` and ``notes`` head the report. ``progress`` is called with
    the cases done and their total. A bad case raises nothing: it gets the worst scores and a line in ``problems``.
    """
    folder = None if output is None else Path(output)
    if cross_check:
        require_medpy()
    sides = declarations(prediction_labels or labels, reference_labels or labels)
    pairs, remarks = pair_masks(Path(predictions), Path(references), cases, only_predicted)
    chosen, jobs, inferred = plan_jobs(pairs, protocol, sides)
    site_of = _placed(Path(sites), [job.name for job in jobs]) if sites else {}
    scanned = find_scans(pairs, Path(references), Path(scans) if scans else None) if folder and overlays else {}
    inputs = Path(predictions), Path(references), chosen.name, sorted(cases or ())
    with RESULTS.claimed(folder, inputs, overwrite) as record:
        results = run_jobs(jobs, partial(score_job, protocol=chosen, cross_check=cross_check), workers, progress)
        evaluation = Evaluation(chosen, results, site_of=site_of, output=folder)
        remarks = [*inferred, *remarks, *noted.on_cases(evaluation), *noted.on_protocol(evaluation)]
        if cross_check and not evaluation.problems:
            remarks.append("MedPy agrees on the overlap metrics and the pooled HD95 of every case.")
        evaluation = replace(evaluation, notes=[*notes, *remarks])
        if folder:
            write_results(folder, record, evaluation, draw_examples(evaluation, jobs, scanned), title, notes)
    return evaluation
