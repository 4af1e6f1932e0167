"""Chooses post-processing on cross-validation predictions, and measures it on patients that it was not chosen on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from crswin_nnunet.brats.cases import Problem, describe_problems
from crswin_nnunet.brats.editions import patient_of
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.columns import title_of
from crswin_nnunet.evaluation.planning import run_jobs
from crswin_nnunet.evaluation.protocols import Protocol
from crswin_nnunet.evaluation.ranking import permutation_p_values
from crswin_nnunet.evaluation.results import CaseResult, Evaluation
from crswin_nnunet.evaluation.voxels import Flags, Floats, Integers
from crswin_nnunet.inference.postprocessing import Postprocessing
from crswin_nnunet.inference.tuning_cases import LoadedCase, Sample
from crswin_nnunet.inference.tuning_search import Table, choose, objective, score_table
from crswin_nnunet.progress import Progress

SIGNIFICANCE = 0.05
FEWEST_PATIENTS = 5  # Fewer cannot reach the significance, even if all of them gain.
MOST_GROUPS = 50
_GAIN_STEPS = 1e5  # The permutation test takes whole numbers.


@dataclass(frozen=True)
class Tuning:
    """``held_out`` scores each patient under settings that were chosen without them. ``candidate`` saw all."""

    candidate: Postprocessing
    plain: Evaluation
    held_out: Evaluation
    p_value: float  # of so large a held-out gain, were there none
    patients: int

    @property
    def adopted(self) -> bool:
        return self.p_value < SIGNIFICANCE

    @property
    def settings(self) -> Postprocessing:
        return self.candidate if self.adopted else Postprocessing(protocol=self.candidate.protocol)

    @property
    def verdict(self) -> str:
        column = self.plain.protocol.ranked[0]
        score = title_of(column).replace("Lesion", "lesion")
        change = (
            f"On {self.patients} patients, each held out from the choice, the mean {score} goes from "
            f"{self.plain.mean(column):.3f} to {self.held_out.mean(column):.3f} (p = {self.p_value:.2g})."
        )
        if self.adopted:
            return f"Post-processing for {self.candidate.protocol}: {self.candidate.describe()}. {change}"
        return f"No post-processing for {self.candidate.protocol}, since tuning shows no sure gain. {change}"


def tune_samples(
    samples: Sequence[Sample],
    protocol: Protocol,
    workers: int | None = None,
    progress: Progress = lambda stage, done: None,
) -> Tuning:
    patient = np.unique([patient_of(sample.job.name) for sample in samples], return_inverse=True)[1]
    if (patients := int(patient.max()) + 1) < FEWEST_PATIENTS:
        raise CrswinError(
            f"Tuning needs at least {FEWEST_PATIENTS} patients to show a gain, and these cases are of {patients}. "
            "Train and validate more folds."
        )
    search = partial(_search, protocol=protocol)
    tables = run_jobs(samples, search, workers, lambda done, total: progress("Trying post-processing", done / total))
    table = _by_patient(tables, patient)
    group = np.arange(patients) % MOST_GROUPS
    without = [choose(_rows(table, group != one), protocol) for one in range(group.max() + 1)]
    tasks = [(sample, without[one]) for sample, one in zip(samples, group[patient], strict=True)]
    score = partial(_score, protocol=protocol)
    pairs = run_jobs(tasks, score, workers, lambda done, total: progress("Scoring it on held-out cases", done / total))
    gains = np.array(
        [objective(after.scores, protocol) - objective(before.scores, protocol) for before, after in pairs]
    )
    advantages = np.rint(_means_by(patient, gains) * _GAIN_STEPS).astype(np.int64)
    plain, held_out = (Evaluation(protocol, results) for results in zip(*pairs, strict=True))
    return Tuning(
        choose(table, protocol), plain, held_out, float(permutation_p_values(advantages[:, None])[0]), patients
    )


def _search(sample: Sample, protocol: Protocol) -> Table | Problem:
    try:
        return score_table(LoadedCase(sample, protocol), protocol)
    except CrswinError as error:
        return Problem(sample.job.name, str(error))


def _by_patient(results: Sequence[Table | Problem], patient: Integers) -> Table:
    if problems := [result for result in results if isinstance(result, Problem)]:
        raise CrswinError(f"Nothing was tuned, because of {len(problems)} problem(s):\n{describe_problems(problems)}")
    tables = [result for result in results if not isinstance(result, Problem)]
    return {region: _means_by(patient, np.stack([table[region] for table in tables])) for region in tables[0]}


def _means_by(patient: Integers, values: Floats) -> Floats:
    return np.stack([values[patient == one].mean(axis=0) for one in range(patient.max() + 1)])


def _rows(table: Table, chosen: Flags) -> Table:
    return {region: scores[chosen] for region, scores in table.items()}


def _score(task: tuple[Sample, Postprocessing], protocol: Protocol) -> tuple[CaseResult, CaseResult]:
    sample, settings = task
    case = LoadedCase(sample, protocol)
    scorer, plain, tuned = case.scorer(protocol, surfaces=True), case.mask(Postprocessing()), case.mask(settings)
    before = scorer.score(plain, labels=case.convention)
    same = np.array_equal(plain.positions, tuned.positions) and np.array_equal(plain.labels, tuned.labels)
    after = before if same else scorer.score(tuned, labels=case.convention)
    # A plain mask may have thousands of specks, and their list is not needed.
    return CaseResult(sample.job.name, replace(before, lesions=[])), CaseResult(sample.job.name, after)
