"""What post-processing gains under the 2023 protocol, and what tuning costs as the cases grow.

    python benchmarks/postprocessing.py PREDICTIONS REFERENCES [--cases N]

Both folders hold CASE.nii.gz in the labels of 2023. With --cases they are repeated under new names, and only timed.
"""

import argparse
import itertools
import resource
import statistics
import tempfile
import time
from pathlib import Path

from joblib.externals.loky import get_reusable_executor

from crswin_nnunet.brats.volumes import read_labels
from crswin_nnunet.evaluation import get_protocol, score_arrays
from crswin_nnunet.inference.postprocessing import Postprocessing
from crswin_nnunet.workflows.tune import tune

PROTOCOL = get_protocol("2023-GLI")
FIXED = Postprocessing(smallest_mm3={"WT": 1000, "TC": 500, "ET": 100})


def compare(predictions: Path, references: Path) -> None:
    tuning = tune(predictions, references, protocol=PROTOCOL.name).tuning
    fixed, seconds = [], []
    for path in sorted(predictions.glob("*.nii.gz")):
        mask, reference = read_labels(path), read_labels(references / path.name)
        start = time.perf_counter()
        filtered = FIXED.filtered(mask.array, PROTOCOL.convention, mask.grid.spacing)
        seconds.append(time.perf_counter() - start)
        fixed.append(score_arrays(filtered, reference.array, mask.grid.spacing[::-1], PROTOCOL))
    for region in PROTOCOL.region_names:
        plain, held_out = (side.mean("lesionwise_dice", region) for side in (tuning.plain, tuning.held_out))
        of_fixed = statistics.mean(scores[region]["lesionwise_dice"] for scores in fixed)
        print(f"{region}: plain {plain:.3f}, tuned on other patients {held_out:.3f}, fixed filters {of_fixed:.3f}")
    print(tuning.verdict)
    print(f"Filtering one mask takes {statistics.median(seconds) * 1000:.0f} ms")


def scale(predictions: Path, references: Path, cases: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        copies = {Path(scratch, "predictions"): predictions, Path(scratch, "references"): references}
        names = itertools.cycle(sorted(path.name for path in predictions.glob("*.nii.gz")))
        for number, name in zip(range(cases), names, strict=False):
            for copy, folder in copies.items():
                copy.mkdir(exist_ok=True)
                (copy / f"BraTS-GLI-{number:05d}-000.nii.gz").symlink_to((folder / name).resolve())
        start = time.perf_counter()
        tune(*copies)
        seconds = time.perf_counter() - start
    get_reusable_executor().shutdown()  # A worker's memory is counted once it has ended.
    main, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    processor = sum(usage.ru_utime + usage.ru_stime for usage in (main, workers))
    print(f"{cases} cases: {seconds:.1f} s, and {processor:.0f} s of processor time")
    print(
        f"{main.ru_maxrss / 1024:.0f} MB in the main process, {workers.ru_maxrss / 1024:.0f} MB in the largest worker"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictions", type=Path)
    parser.add_argument("references", type=Path)
    parser.add_argument("--cases", type=int)
    options = parser.parse_args()
    if options.cases:
        scale(options.predictions, options.references, options.cases)
    else:
        compare(options.predictions, options.references)
