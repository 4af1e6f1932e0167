"""Samples a second of a trainer with its loader, as ``nnUNetv2_train`` runs it.

    python benchmarks/training.py 137 nnUNetTrainer nnUNetPlans
    python benchmarks/training.py 137 nnUNetTrainerCRSwin2VT nnUNetPlans

The dataset must be preprocessed. nnU-Net's variables, such as nnUNet_compile and nnUNet_n_proc_DA, apply.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

from crswin_nnunet.devices import choose_device
from crswin_nnunet.workflows.benchmark_training import TrainingProcess


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("dataset", "trainer", "plans"):
        parser.add_argument(name)
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    names = (arguments.dataset, arguments.trainer, arguments.plans)
    with tempfile.TemporaryDirectory() as results:
        os.environ["nnUNet_results"] = results  # noqa: SIM112
        process = TrainingProcess(names, choose_device(), arguments.seconds, Path(results, "training.log"))
        with contextlib.closing(process):
            process.wait_until_ready(timeout=None)
            print(process.measure_speed(timeout=None))


if __name__ == "__main__":
    main()
