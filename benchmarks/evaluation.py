"""Time ``crswin evaluate`` against MedPy, from a cold start, and on jobs of growing size.

    python benchmarks/evaluation.py speed PAIRS
    python benchmarks/evaluation.py growth PAIRS

PAIRS holds ``prediction`` and ``reference`` folders of full-size masks with the labels 1, 2 and 3. Every figure for
crswin is that of the whole command in a new process, with all outputs written. Needs Linux or macOS.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from medpy.metric import binary

REGIONS = {"ET": [3], "TC": [1, 3], "WT": [1, 2, 3]}
PROTOCOLS = ("2021", "2023-GLI", "2025-GLI")
SIDES = ("prediction", "reference")
# A process inherits the peak memory of its parent on Linux, so the command starts from a small one.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

Pair = tuple[Path, ...]


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the largest process


def read(path: Path) -> np.ndarray:
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path)))


def linked(folder: Path, pairs: Iterable[Pair], count: int) -> Path:
    """A job of ``count`` cases that repeats ``pairs``. Each case is read and scored afresh."""
    for side in SIDES:
        (folder / side).mkdir(parents=True)
    for number, pair in zip(range(count), itertools.cycle(pairs), strict=False):
        for side, source in zip(SIDES, pair, strict=True):
            (folder / side / f"case{number}.nii.gz").symlink_to(source.resolve())
    return folder


def written(folder: Path, prediction: np.ndarray, reference: np.ndarray) -> Path:
    for side, array in zip(SIDES, (prediction, reference), strict=True):
        (folder / side).mkdir(parents=True)
        sitk.WriteImage(sitk.GetImageFromArray(array), str(folder / side / "case.nii.gz"))
    return folder


def run(job: Path, protocol: str, *options: str) -> Cost:
    command = [str(Path(sys.executable).with_name("crswin")), "evaluate", *(str(job / side) for side in SIDES)]
    command += ["--protocol", protocol, "--labels", "2023", "-o", str(job / "scores"), *options]
    seconds, peak = map(float, subprocess.check_output([sys.executable, "-c", LAUNCHER, *command]).split())
    return Cost(seconds, peak / (1e6 if sys.platform == "darwin" else 1e3))


def medpy_seconds(pair: Pair) -> float | None:
    """The three calls alone, without imports or reading. None if a region is empty, which MedPy refuses."""
    masks = [[np.isin(volume, labels) for volume in map(read, pair)] for labels in REGIONS.values()]
    if not all(mask.any() for of_region in masks for mask in of_region):
        return None
    start = time.perf_counter()
    for prediction, reference in masks:
        binary.hd95(prediction, reference)
    return time.perf_counter() - start


def speed(pairs: list[Pair], scratch: Path) -> None:
    timed = list(itertools.islice(filter(None, map(medpy_seconds, pairs)), 4))
    baseline, count = statistics.mean(timed), 200
    print(f"MedPy hd95 on three regions: {baseline:.2f} s a case ({min(timed):.2f} to {max(timed):.2f})")
    many, one = linked(scratch / "many", pairs, count), linked(scratch / "one", pairs, 1)
    for protocol, options in itertools.product(PROTOCOLS, ((), ("--workers", "1"))):
        seconds = run(many, protocol, *options).seconds / count
        cores = "1 worker" if options else f"{os.cpu_count()} cores"
        print(f"{protocol:9} {count} pairs, {cores:8}: {1000 * seconds:6.1f} ms a case, {baseline / seconds:4.0f}x")
    for protocol in PROTOCOLS:
        print(f"{protocol:9} one pair: {statistics.median(run(one, protocol).seconds for _ in range(3)):.2f} s")


def with_specks(prediction: np.ndarray, count: int) -> np.ndarray:
    """Add single voxels of enhancing tumour that do not touch each other."""
    speckled = prediction.copy()
    lattice = speckled[::2, ::2, ::2]
    lattice.flat[np.random.default_rng(0).choice(np.flatnonzero(lattice == 0), count, replace=False)] = 3
    return speckled


def enlarged(volume: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The same anatomy on a finer grid, so that the tumour grows with the image."""
    return volume[np.ix_(*(np.arange(new) * old // new for old, new in zip(volume.shape, shape, strict=True)))]


def growth(pairs: list[Pair], scratch: Path) -> None:
    prediction, reference = map(read, pairs[0])
    jobs: list[tuple[str, Path, tuple[str, ...]]] = []
    for count in 200, 2000:
        jobs.append((f"{count} cases", linked(scratch / f"{count}", pairs, count), PROTOCOLS[:2]))
    for shape in reference.shape, (376, 512, 512):
        job = written(scratch / f"{shape}", enlarged(prediction, shape), enlarged(reference, shape))
        jobs.append(("x".join(map(str, shape[::-1])), job, PROTOCOLS))
    for count in 1000, 10_000:
        job = written(scratch / f"specks{count}", with_specks(prediction, count), reference)
        jobs.append((f"{count} specks", job, (*PROTOCOLS, "2026-GoAT")))
    for name, job, protocols in jobs:
        for protocol in protocols:
            cost = run(job, protocol)
            print(f"{name:13} {protocol:9} {cost.seconds:6.2f} s {cost.megabytes:5.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "growth"])
    parser.add_argument("pairs", type=Path)
    arguments = parser.parse_args()
    names = sorted(path.name for path in (arguments.pairs / "reference").glob("*.nii.gz"))
    if not names:
        parser.error(f"{arguments.pairs} has no reference/*.nii.gz")
    pairs = [tuple(arguments.pairs / side / name for side in SIDES) for name in names]
    with tempfile.TemporaryDirectory() as scratch:
        {"speed": speed, "growth": growth}[arguments.part](pairs, Path(scratch))


if __name__ == "__main__":
    main()
