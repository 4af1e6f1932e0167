"""Times ``crswin predict`` and ``nnUNetv2_predict`` as whole commands."""

import itertools
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crswin_nnunet.brats.cases import Case
from crswin_nnunet.brats.editions import SEQUENCES
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.workflows.benchmark_training import kill_process_tree, read_last_line

PREDICT_COMMAND = (sys.executable, "-P", "-m", "crswin_nnunet.cli", "predict")
_STOCK_SCRIPT = "from nnunetv2.inference.predict_from_raw_data import predict_entry_point; predict_entry_point()"
STOCK_PREDICT_COMMAND = (sys.executable, "-P", "-c", _STOCK_SCRIPT)


@dataclass(frozen=True)
class PredictionSpeed:
    """The time from one mask to the next, and from the start of the command to the first mask."""

    seconds_per_case: float
    startup_seconds: float


def link_cases(cases: Sequence[Case], case_count: int, directory: Path) -> None:
    """Link ``cases`` in turn into ``directory``, under names that both commands read and that show no edition."""
    for number, case in zip(range(case_count), itertools.cycle(cases)):
        for channel, path in enumerate(case.paths_of(SEQUENCES)):
            (directory / f"case{number:04d}_{channel:04d}.nii.gz").symlink_to(path.resolve())


def get_seconds_per_mask(masks: Sequence[Path]) -> float:
    """Return the mean interval between the modification times of at least two ``masks``."""
    times = sorted(mask.stat().st_mtime for mask in masks)
    return (times[-1] - times[0]) / (len(times) - 1)


def time_prediction(command: Sequence[str | Path], output_directory: Path, timeout: float | None) -> PredictionSpeed:
    """Run ``command`` with ``-o output_directory``.

    Raises:
        CrswinError: If it fails, or takes more than ``timeout`` seconds.
    """
    log_path = output_directory.with_suffix(".log")
    start_time = time.time()
    with log_path.open("w") as log:
        process = subprocess.Popen([*command, "-o", output_directory], stdout=log, stderr=log)
    try:
        if process.wait(timeout):
            raise CrswinError(f"Prediction failed: {read_last_line(log_path)}")
    except subprocess.TimeoutExpired:
        raise CrswinError("Prediction failed: timed out") from None
    finally:
        if process.poll() is None:
            kill_process_tree(process.pid)
            process.wait()
    masks = list(output_directory.glob("*.nii.gz"))
    return PredictionSpeed(get_seconds_per_mask(masks), min(mask.stat().st_mtime for mask in masks) - start_time)
