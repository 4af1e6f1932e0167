"""What a reader must know to take the scores rightly."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from crswin_nnunet.evaluation.jobs import Job, MaskFile
from crswin_nnunet.evaluation.pairing import some_of
from crswin_nnunet.evaluation.protocols import Lesions
from crswin_nnunet.evaluation.results import Evaluation


def _read_as(side: str, files: Iterable[MaskFile | str | None]) -> str:
    readings = dict.fromkeys(file.reading for file in files if isinstance(file, MaskFile))
    sources = dict.fromkeys(f"{reading.convention.name} (from {reading.source})" for reading in readings)
    return f"Labels of the {side}: {some_of(list(sources), 3) or 'none read'}."


def on_labels(jobs: Sequence[Job]) -> list[str]:
    return [
        _read_as("references", (job.reference for job in jobs)),
        _read_as("predictions", (job.prediction for job in jobs)),
    ]


def on_cases(evaluation: Evaluation) -> Iterator[str]:
    scored = [case for case in evaluation.cases if case.status == "scored"]
    for note in dict.fromkeys(case.note for case in scored if case.note):
        yield f"{some_of([case.name for case in scored if case.note == note])}: {note}"
    if any(case.status == "missing" for case in evaluation.cases):
        yield "If the missing cases were never meant to be predicted, leave them out with --only-predicted."
    tissues = evaluation.protocol.convention.tissues
    if scored and {"NETC", "ED"} <= tissues.keys():
        pair = [tissues["NETC"], tissues["ED"]]
        counts = np.sum([case.scores.confusion for case in scored], axis=0)[np.ix_(pair, pair)]
        if counts[0, 1] > counts[0, 0] and counts[1, 0] > counts[1, 1]:
            yield (
                "Necrosis and oedema look swapped on one side, which spoils the tumour core's scores. If masks have "
                "the labels of nnU-Net's converter, say so with --prediction-labels or --reference-labels nnunet."
            )
    if evaluation.site_of and (unplaced := [c.name for c in evaluation.cases if c.name not in evaluation.site_of]):
        yield f"The sites file does not list {some_of(unplaced)}."


def on_protocol(evaluation: Evaluation) -> Iterator[str]:
    """Where an official column hides something."""
    protocol = evaluation.protocol
    rows = [row for case in evaluation.cases if case.status == "scored" for row in case.scores.regions.values()]

    def total(column: str) -> int:
        return int(sum(row.get(column, 0) for row in rows))

    if not protocol.checked:
        yield f"Protocol {protocol.name} follows the official source, but has not been compared with its output."
    if "hd95_mm" in evaluation.headline:
        penalised = ", and penalises masks that do not overlap" if protocol.lesions is Lesions.ONE_TO_ONE else ""
        yield f"The official HD95 counts voxels whatever their size{penalised}. HD95 in mm is the true distance."
    if filtered := total("lesion_filtered"):
        yield f"This protocol deletes small predicted lesions before it scores: {filtered} here."
    if not protocol.charges_false_positives and total("lesion_fp"):
        yield f"False positives cost nothing in the lesion-wise scores: {total('lesion_fp')} here."
    if protocol.lesions is Lesions.ONE_TO_ONE and protocol.detection_dice is None:
        yield (
            f"The lesion-wise scores cover matched lesions only. {total('lesion_fn')} missed lesions and "
            f"{total('lesion_fp')} false positives cost nothing in them."
        )
    if infinite := sum(math.isinf(row.get("lesionwise_hd95", 0)) for row in rows):
        yield f"Lesion-wise HD95 is infinite for {infinite} regions. Statistics count {protocol.penalty:g} for each."
