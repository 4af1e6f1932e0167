"""Runs ``crswin predict`` and ``nnUNetv2_predict`` as whole commands on the same files, for prediction.py."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crswin_nnunet.brats.cases import Case
from crswin_nnunet.brats.volumes import read_labels
from crswin_nnunet.workflows.benchmark_prediction import (
    PREDICT_COMMAND,
    STOCK_PREDICT_COMMAND,
    get_seconds_per_mask,
    link_cases,
)


@dataclass(frozen=True)
class Run:
    seconds: float
    gigabytes: float  # the peak of the largest process
    masks: list[Path]

    def __str__(self) -> str:
        text = f"{self.seconds:.1f} s, {self.seconds / len(self.masks):.2f} s a case, {self.gigabytes:.2f} GB"
        return text + (f", {self.steady_seconds:.3f} s from mask to mask" if len(self.masks) >= 8 else "")

    @property
    def steady_seconds(self) -> float:
        return get_seconds_per_mask(self.masks)

    def agreement(self, other: "Run") -> str:
        """The share of the voxels that either calls tumour to which both give the same label."""
        differing = tumour = 0
        for paths in zip(self.masks, other.masks, strict=True):
            ours, theirs = (read_labels(path).array for path in paths)
            differing, tumour = differing + np.count_nonzero(ours != theirs), tumour + np.count_nonzero(ours | theirs)
        return f"{1 - differing / tumour:.3%} of {tumour:,} tumour voxels agree" if tumour else "no tumour voxels"


class Commands:
    """``count`` cases, taken from ``cases`` in turn, under names that show no edition: both give the model's labels."""

    def __init__(self, cases: Sequence[Case], count: int, device: str, scratch: Path) -> None:
        self.device, self.scratch, self.images = device, scratch, Path(tempfile.mkdtemp(dir=scratch))
        link_cases(cases, count, self.images)

    def ours(self, model: Path, quality: str) -> Run:
        options = ["--quality", quality, "--no-postprocess", "--device", self.device]
        return self._run([*PREDICT_COMMAND, self.images, "-m", model, *options], {})

    def stock(self, model: Path) -> Run:
        from crswin_nnunet.inference import Model

        loaded, results = Model(model, device="cpu"), Path(tempfile.mkdtemp(dir=self.scratch))
        folder = results / "Dataset001_Benchmark" / f"{loaded.trainer}__plans__{loaded.configuration_name}"
        folder.parent.mkdir()
        folder.symlink_to(model.resolve())
        names = ["-d", folder.parent.name, "-tr", loaded.trainer, "-p", "plans", "-c", loaded.configuration_name]
        command = [*STOCK_PREDICT_COMMAND, "-i", self.images, *names, "-f", *loaded.folds, "-device", self.device]
        return self._run(command, {"nnUNet_results": str(results)})

    def _run(self, arguments: list[str | Path], variables: dict[str, str]) -> Run:
        output = Path(tempfile.mkdtemp(dir=self.scratch))
        with output.with_suffix(".log").open("w+") as log:
            start = time.perf_counter()
            command = [*arguments, "-o", output]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(output.with_suffix(".log").read_text())
        return Run(seconds, usage.ru_maxrss * 1024 / 1e9, sorted(output.glob("*.nii.gz")))
