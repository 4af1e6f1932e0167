"""Tunes a model's post-processing on the predictions in a run, a results folder or any folder of masks."""

import os
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from crswin_nnunet.brats.datasets import DATASET_JSON, convention_of_dataset, read_dataset_json
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.folders import RESULTS, write_results
from crswin_nnunet.evaluation.outputs import write_strict_json
from crswin_nnunet.evaluation.pairing import Pair, pair_masks, validated_references
from crswin_nnunet.evaluation.planning import declarations, plan_jobs
from crswin_nnunet.files import locked, read_json
from crswin_nnunet.inference.postprocessing import Postprocessing
from crswin_nnunet.inference.postprocessing_files import weight_files, write_postprocessing
from crswin_nnunet.inference.tuning import Tuning, tune_samples
from crswin_nnunet.inference.tuning_cases import Sample, refuse_filtered
from crswin_nnunet.progress import Progress
from crswin_nnunet.workflows.workspace import Workspace

TUNING_JSON = "tuning.json"
_SEEN = "The fold 'all' is validated on its own training cases, which say nothing about new ones."


@dataclass(frozen=True)
class Tuned:
    tuning: Tuning
    model: Path | None  # in which the settings were stored
    output: Path | None
    notes: list[str]


@dataclass(frozen=True)
class Places:
    predictions: list[Path]
    references: Path
    model: Path | None
    output: Path | None = None
    only_predicted: bool = True
    overwrite: bool = False  # other results in ``output``

    @classmethod
    def of_run(cls, workspace: Workspace) -> "Places":
        return cls(
            [workspace.validation], workspace.raw / "labelsTr", workspace.model, workspace.tuning, overwrite=True
        )


def tune(
    source: Path,
    references: Path | None = None,
    *,
    model: Path | None = None,
    protocol: str | None = None,
    output: Path | None = None,
    labels: str | None = None,
    prediction_labels: str | None = None,
    reference_labels: str | None = None,
    only_predicted: bool = False,
    masks_only: bool = False,
    store: bool = True,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress = lambda stage, done: None,
) -> Tuned:
    """Choose post-processing for ``protocol``, and store it in the model unless ``store`` is false.

    ``source`` is the folder of a run, an nnU-Net results folder with ``fold_N/validation``, or a folder of masks. The
    last needs ``references``, and ``model`` if the settings are to be stored. ``output`` gets the held-out scores.
    """
    run = Workspace.around(source)
    places = _of_run(run) if run else _of_folder(source, references, only_predicted)
    places = replace(
        places,
        references=references or places.references,
        model=(model or places.model) if store else None,
        output=output or (places.output if store else None),
        overwrite=overwrite or not output,  # a run's own report follows its model
    )
    sides = (prediction_labels or labels, reference_labels or labels)
    with locked(run.folder) if run and store else nullcontext():
        return tune_in(places, protocol, progress, sides, masks_only, workers)


def _of_run(run: Workspace) -> Places:
    if not run.validation_masks:
        raise CrswinError(f"{run.folder} has no validation masks. Finish crswin run with at least one numbered fold.")
    return Places.of_run(run)


def _of_folder(source: Path, references: Path | None, only_predicted: bool) -> Places:
    if source.resolve().parent.name == "fold_all":
        raise CrswinError(f"{source} cannot be tuned on. {_SEEN} Use the numbered folds.")
    if weight_files(source):
        folders = [path for path in sorted(source.glob("fold_[0-9]*/validation")) if any(path.glob("*.nii*"))]
        if not folders:
            raise CrswinError(
                f"{source} is a model without masks in fold_N/validation. Predict cases that it was not trained on, "
                f"and run: crswin tune PREDICTIONS REFERENCES -m {source}"
            )
        return Places(folders, references or _references_of(folders[0]), source)
    if references is None:
        raise CrswinError(
            f"{source} is neither a run nor a trained model. If it holds masks, also name their references."
        )
    return Places([source], references, None, only_predicted=only_predicted)


def _references_of(validation: Path) -> Path:
    listed = validated_references(validation)
    if not (listed and listed[0].is_file()):
        raise CrswinError(
            f"The references of {validation} are not where its summary.json says. "
            "Name them as the second argument: the dataset's labelsTr or gt_segmentations."
        )
    return listed[0].parent


def tune_in(
    places: Places,
    protocol: str | None,
    progress: Progress,
    labels: tuple[str | None, str | None] = (None, None),
    masks_only: bool = False,
    workers: int | None = None,
) -> Tuned:
    """``labels`` are those of the predictions, then those of the references."""
    if places.model:
        _check_model(places.model)
    pairs, notes = _pairs(places)
    chosen, jobs, inferred = plan_jobs(pairs, protocol, declarations(*labels))
    samples = [Sample.of(job) for job in jobs]
    lacking = sum(sample.probabilities is None for sample in samples)
    if lacking or masks_only:
        samples = [Sample(job) for job in jobs]
        refuse_filtered(samples)
    if lacking and not masks_only:
        notes.append(f"Thresholds were not tuned: {lacking} of {len(jobs)} cases have no probabilities of regions.")
    output, inputs = places.output, ["tuning", *places.predictions, places.references, chosen.name]
    with RESULTS.claimed(output, inputs, places.overwrite) as record:
        tuned = Tuned(tune_samples(samples, chosen, workers, progress), places.model, output, [*inferred, *notes])
        if output:
            _write_report(output, record, tuned)
    if places.model:
        write_postprocessing(places.model, tuned.tuning.settings)
    return tuned


def _check_model(folder: Path) -> None:
    if not weight_files(folder):
        raise CrswinError(f"{folder} is not a trained model. Name a bundle or a results folder with -m.")
    if convention_of_dataset(read_dataset_json(folder / DATASET_JSON)) is None:
        raise CrswinError(f"The labels of {folder} are not BraTS's, so it cannot apply these settings. Use --dry-run.")
    if not os.access(folder, os.W_OK):
        raise CrswinError(f"{folder} is read-only. Name a copy or an exported bundle with -m, or use --dry-run.")


def _pairs(places: Places) -> tuple[list[Pair], list[str]]:
    pairs, notes = [], []
    for folder in places.predictions:
        paired, remarks = pair_masks(folder, places.references, None, places.only_predicted)
        pairs += paired
        notes += remarks if len(places.predictions) == 1 else []
    return pairs, notes


def recorded_verdict(folder: Path, settings: Postprocessing) -> str | None:
    """What the tuning that wrote ``folder`` found, if it led to these settings."""
    record = read_json(folder / TUNING_JSON) if (folder / TUNING_JSON).exists() else {}
    return record["verdict"] if record.get("settings") == settings.model_dump() else None


def _write_report(folder: Path, record: dict[str, str], tuned: Tuned) -> None:
    tuning = tuned.tuning
    banner = [tuning.verdict, "Below, each case has the settings that were chosen without its patient."]
    evaluation = replace(tuning.held_out, notes=[*banner, *tuned.notes])
    write_results(folder, record, evaluation, [], "Post-processing on held-out cases", banner)
    figures = {
        column: {"plain": tuning.plain.mean(column), "held_out": tuning.held_out.mean(column)}
        for column in tuning.plain.protocol.ranked
    }
    found = {"version": 1, "verdict": tuning.verdict, "settings": tuning.settings.model_dump()}
    write_strict_json(folder / TUNING_JSON, found | {"p_value": tuning.p_value, "means": figures})
