"""The whole pipeline on generated phantoms, offline."""

from pathlib import Path

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import atomic_folder
from crswin_nnunet.preprocessing.phantoms import write_phantoms
from crswin_nnunet.progress import Progress
from crswin_nnunet.workflows.run import Run, run

SYNTHETIC = "These scans are synthetic phantoms. The scores show that the pipeline works, and nothing about patients."
_CASES = 25  # Five are held out, the fewest that can be tuned on.
_SETTINGS = {"epochs": 3, "iterations_per_epoch": 100, "validation_iterations": 4, "minutes": 1.25, "seed": 0}


def demo(output: Path, device: str | None = None, progress: Progress = lambda stage, done: None) -> Run:
    """Write phantoms to ``output/phantoms``, and train and score a model on them as ``run`` does."""
    phantoms = output / "phantoms"
    if not phantoms.exists():
        if any(output.glob("[!.]*")):
            raise CrswinError(f"{output} is not empty. Choose a new folder with -o.")
        progress("Generating synthetic phantoms", None)
        with atomic_folder(phantoms) as folder:
            write_phantoms(folder, _CASES)
    return run(phantoms, output, settings=_SETTINGS, device=device, notes=[SYNTHETIC], progress=progress)
