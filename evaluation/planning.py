"""From pairs of masks to jobs, and running many jobs at once."""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import joblib

from crswin_nnunet.brats.editions import Convention, conventions_for_name
from crswin_nnunet.environment import on_ctrl_c, usable_workers
from crswin_nnunet.evaluation import notes as noted
from crswin_nnunet.evaluation.conventions import Declarations, choose_protocol, sole
from crswin_nnunet.evaluation.jobs import Job, MaskFile
from crswin_nnunet.evaluation.pairing import Mask, Pair
from crswin_nnunet.evaluation.protocols import Protocol, get_protocol
from crswin_nnunet.evaluation.scoring import Labels
from crswin_nnunet.progress import Count

Task = TypeVar("Task")
Result = TypeVar("Result")
FEW_CASES = 32  # These are scored sooner than new processes start.


def declarations(prediction_labels: Labels, reference_labels: Labels) -> tuple[Declarations, Declarations]:
    """Those of the references, then those of the predictions."""
    return (
        Declarations(reference_labels, "--labels or --reference-labels"),
        Declarations(prediction_labels, "--labels or --prediction-labels"),
    )


def _protocol_for(pairs: Sequence[Pair], references: Declarations) -> tuple[Protocol, str]:
    conventions = {references.evident(pair.reference.case) for pair in pairs if pair.reference.case}
    convention = conventions.pop() if len(conventions) == 1 else None
    protocol, reason = choose_protocol((pair.reference.name for pair in pairs), convention)
    return protocol, f"Protocol {protocol.name} was chosen because {reason}. --protocol chooses another."


def _job(pair: Pair, protocol: Protocol, sides: tuple[Declarations, Declarations], trust_names: bool) -> Job:
    named = conventions_for_name(pair.reference.name)
    implied = None if trust_names and sole(named) else protocol

    def file_of(mask: Mask, side: Declarations, rivals: Sequence[Convention]) -> MaskFile | str:
        if not (mask.case and mask.case.label):
            return mask.problem or ""
        return MaskFile(mask.case.label, side.reading(mask.case, named, implied, rivals))

    # A bare mask may well be labelled as the other side's dataset is. Only a reference's name speaks against that.
    vouched = implied is None or protocol.convention in named
    rivals = () if vouched or not pair.prediction else sides[1].recorded(pair.prediction.case)
    prediction = file_of(pair.prediction, sides[1], sides[0].recorded(pair.reference.case)) if pair.prediction else None
    return Job(pair.reference.name, file_of(pair.reference, sides[0], rivals), prediction)


def plan_jobs(
    pairs: Sequence[Pair], protocol: str | Protocol | None, sides: tuple[Declarations, Declarations]
) -> tuple[Protocol, list[Job], list[str]]:
    """The protocol, a job for each pair, and notes on what was inferred."""
    chosen, *why = (get_protocol(protocol),) if protocol else _protocol_for(pairs, sides[0])
    jobs = [_job(pair, chosen, sides, trust_names=not protocol) for pair in pairs]
    return chosen, jobs, [*why, *noted.on_labels(jobs)]


def _serve(parent: int) -> None:
    """A worker ends if its parent is killed. joblib's would wait for work for good."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def run_jobs(
    jobs: Sequence[Task], work: Callable[[Task], Result], workers: int | None, progress: Count | None
) -> list[Result]:
    # joblib starts fresh processes, which is safe beside torch and needs no main guard in the user's script.
    count = min(workers or usable_workers(), len(jobs))
    kind = "threads" if len(jobs) < FEW_CASES else "processes"
    pool = joblib.Parallel(count, prefer=kind, return_as="generator", initializer=_serve, initargs=(os.getpid(),))
    with on_ctrl_c(signal.SIG_IGN):  # workers that start now inherit that, and so print no traceback
        outcomes = pool(map(joblib.delayed(work), jobs))
    results = []
    for result in outcomes:
        results.append(result)
        if progress:
            progress(len(results), len(jobs))
    return results
