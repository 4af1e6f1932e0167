"""Finding the prediction that belongs to each reference."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from crswin_nnunet.brats.cases import Case, Found, find_masks, find_predictions, is_run_directory
from crswin_nnunet.brats.editions import editions_for_name
from crswin_nnunet.brats.filenames import stem_of
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json

_UPLOAD_ID = re.compile(r"(?<!\d)\d{4,5}(-\d{1,3})?$")  # all that the organisers read of an uploaded file's name


@dataclass(frozen=True)
class Mask:
    """A case's mask file, or why it has no usable one."""

    name: str
    case: Case | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Pair:
    reference: Mask
    prediction: Mask | None


def some_of(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def by_key(found: Found) -> dict[str, Mask]:
    masks = [Mask(case.name, case) for case in found.cases]
    masks += [Mask(problem.case, problem=problem.message) for problem in found.problems]
    return {mask.name.casefold(): mask for mask in sorted(masks, key=lambda mask: mask.name)}


def _names_within(name: str) -> set[str]:
    """Every run of whole words in ``name``, so that ``team_CASE_pred`` finds ``CASE``."""
    words = re.finditer(r"[^-_. ]+", name)
    return {name[first.start() : last.end()] for first, last in itertools.combinations_with_replacement(words, 2)}


def _loose_matches(strays: Iterable[str], references: Collection[str]) -> dict[str, str]:
    """Reference: prediction, for the predictions whose names point to one reference that no other points to."""
    by_id = defaultdict(set)
    for reference in references:
        if editions_for_name(reference) and (match := _UPLOAD_ID.search(reference)):
            by_id[match[0]].add(reference)
    claims = defaultdict(list)
    for stray in strays:
        if editions_for_name(stray):
            continue
        candidates = {name for name in _names_within(stray) if name in references}
        if not candidates and (match := _UPLOAD_ID.search(stray)):
            candidates = by_id[match[0]]
        if len(candidates) == 1:
            claims[next(iter(candidates))].append(stray)
    return {reference: names[0] for reference, names in claims.items() if len(names) == 1}


def partners(predicted: Collection[str], known: Collection[str]) -> dict[str, str]:
    """For each known case that has one, the key of its prediction: the same, or else one that points to it."""
    strays = [key for key in predicted if key not in known]
    return _loose_matches(strays, known) | {key: key for key in predicted if key in known}


def validated_references(predictions: Path) -> list[Path] | None:
    """The references of a finished ``fold_N/validation``, as nnU-Net lists them. Other folds' lie beside."""
    folder = predictions.resolve()
    listing = folder / "summary.json"
    if folder.name != "validation" or not folder.parent.name.startswith("fold_") or not listing.is_file():
        return None
    try:
        return [Path(entry["reference_file"]) for entry in read_json(listing)["metric_per_case"]]
    except (KeyError, TypeError):
        return None


def _limited(references: Mapping[str, Mask], names: Collection[str], folder: Path) -> dict[str, Mask]:
    wanted = {name.casefold() for name in names}
    if unknown := sorted(name for name in names if name.casefold() not in references):
        raise CrswinError(f"{folder} has no reference for {some_of(unknown)}. Check the folder and the case names.")
    if not wanted:
        raise CrswinError("The list of cases to score is empty. Name at least one.")
    return {key: mask for key, mask in references.items() if key in wanted}


def _check_distinct_files(predictions: Iterable[Mask], references: Iterable[Mask]) -> None:
    predicted_paths, reference_paths = (
        {mask.case.label.resolve() for mask in masks if mask.case and mask.case.label}
        for masks in (predictions, references)
    )
    if shared_paths := predicted_paths & reference_paths:
        raise CrswinError(
            f"{min(shared_paths)} would be both a prediction and a reference. Name a directory that holds only the "
            "predictions, and then one that holds only the references."
        )


def pair_masks(
    predictions: Path, references: Path, cases: Collection[str] | None, only_predicted: bool
) -> tuple[list[Pair], list[str]]:
    """One pair for each reference that is to be scored, and notes on all that is not plain."""
    if is_run_directory(references):
        raise CrswinError(f"{references} is a run, but the references are expected here. Name the labelled cases.")
    predicted = by_key(find_predictions(predictions))
    known = by_key(find_masks(references))
    _check_distinct_files(predicted.values(), known.values())
    if predictions.is_file() and references.is_file():
        return [Pair(*known.values(), *predicted.values())], []

    partner = partners(predicted, known)
    loose = {key: stray for key, stray in partner.items() if key != stray}
    if not partner:
        raise CrswinError(
            f"No mask in {predictions} ({some_of([mask.name for mask in predicted.values()], 2)}) is named like one "
            f"in {references} ({some_of([mask.name for mask in known.values()], 2)}). Name them CASE.nii.gz."
        )
    notes = []
    if loose:
        matches = [f"{predicted[stray].name} as {known[key].name}" for key, stray in loose.items()]
        notes.append(f"Predictions matched by a part of their name: {some_of(matches, 2)}.")
    if unscored := [predicted[key].name for key in sorted(predicted.keys() - set(partner.values()))]:
        notes.append(f"Predictions without a reference are not scored: {some_of(unscored)}.")

    chosen, why = known, ""
    if cases is not None:
        chosen, why = _limited(known, cases, references), "the chosen cases"
    elif only_predicted or predictions.is_file() or is_run_directory(predictions):
        chosen, why = {key: mask for key, mask in known.items() if key in partner}, "the cases with a prediction"
    elif validated := validated_references(predictions):
        chosen, why = _limited(known, list(map(stem_of, validated)), references), "this fold's validation cases"
    if len(chosen) < len(known):
        notes.append(f"Only {why} are scored: {len(chosen)} of {len(known)} references.")
    return [Pair(mask, predicted[partner[key]] if key in partner else None) for key, mask in chosen.items()], notes
