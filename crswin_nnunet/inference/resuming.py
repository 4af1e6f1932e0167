"""Decides what of an output folder a run keeps, replaces or refuses to touch."""

import enum
from collections.abc import Mapping

from crswin_nnunet.brats.cases import Case, Found
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.inference.jobs import Job
from crswin_nnunet.inference.receipts import Receipt, digest_of_places, digest_of_scans


class _State(enum.Enum):
    """Of a case's mask. A text says why replacing it needs ``overwrite``."""

    CURRENT = enum.auto()
    MISSING = enum.auto()  # or ours, but of files that have since been changed in place
    UNCHECKED = enum.auto()  # ours, but the case's files cannot be read now
    FOREIGN = "was not written by crswin predict, or was edited since"
    OTHER_MODEL = "was made by another model"
    OTHER_SETTINGS = "was made with another quality, post-processing or labels"
    OTHER_SCANS = "was made from other scans of the same name"


def claim(job: Job, found: Found, overwrite: bool, mixed: bool) -> tuple[dict[str, Receipt], list[Case]]:
    """The cases that are done and those to do, whose way is cleared. If it refuses, no result has been touched."""
    folder = job.folder
    folder.open(overwrite or job.masks_only)
    receipts = dict(folder.receipts())
    cases = {problem.case: None for problem in found.problems} | {case.name: case for case in found.cases}
    if not mixed:
        _refuse_mixing(job, {name: receipt for name, receipt in receipts.items() if name not in cases})
    states = {name: _state(job, name, case, receipts.get(name)) for name, case in cases.items()}
    for name, state in states.items():
        if isinstance(state.value, str) and not overwrite:
            path = next(path for path in folder.files_of(name) if path.exists())
            raise CrswinError(f"{path} {state.value}. Choose another folder, or replace it with --overwrite.")
    kept = {name for name, state in states.items() if state in (_State.CURRENT, _State.UNCHECKED)}
    for name in cases.keys() - kept:  # now, so that a case that fails, or is never reached, keeps no wrong mask
        folder.remove(name)
    if not job.masks_only:  # before the masks, so that none is ever there without its labels
        folder.record_labels({name: job.labels_of(name) for name in cases})
    done = {name: receipts[name] for name in cases if states[name] is _State.CURRENT and _has_extras(job, name)}
    return done, [case for case in found.cases if case.name not in done]


def _refuse_mixing(job: Job, others: Mapping[str, Receipt]) -> None:
    for name, receipt in others.items():
        if (state := _state(job, name, None, receipt)) is not _State.UNCHECKED:
            raise CrswinError(
                f"{job.folder.mask(name)} {state.value}, and its case is not in this input, so the folder would mix "
                "two kinds of mask. Choose another folder, or delete the earlier masks."
            )


def _state(job: Job, name: str, case: Case | None, receipt: Receipt | None) -> _State:
    folder = job.folder
    if receipt is None:
        interrupted = folder.has_written(name) and not folder.mask(name).exists()
        return _State.MISSING if interrupted or not any(p.exists() for p in folder.files_of(name)) else _State.FOREIGN
    if receipt.models != job.models_digest:
        return _State.OTHER_MODEL
    if receipt.settings != job.settings_digest(name):
        return _State.OTHER_SETTINGS
    return _state_by_scans(job, case, receipt) if case else _State.UNCHECKED


def _state_by_scans(job: Job, case: Case, receipt: Receipt) -> _State:
    try:
        paths = case.paths_of(job.segmenter.sequences)
        if receipt.scans == digest_of_scans(paths):
            return _State.CURRENT
    except CrswinError:  # reading the case will fail in the same way, and name the cause
        return _State.UNCHECKED
    return _State.MISSING if receipt.places == digest_of_places(paths) else _State.OTHER_SCANS


def _has_extras(job: Job, name: str) -> bool:
    extras = {job.folder.probabilities(name): job.probabilities, job.folder.overlay(name): job.overlays}
    return all(path.exists() for path, wanted in extras.items() if wanted)
