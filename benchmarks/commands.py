"""Times each command and its Python function on full-size cases, beside nnU-Net's nearest equivalent.

    python benchmarks/commands.py CASES_AT_1MM -m MODEL --counts 5 40

The cases are repeated up to each count. Training and prediction have benchmarks of their own.
"""

import argparse
import contextlib
import io
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nnunetv2.experiment_planning import plan_and_preprocess_api as api
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from crswin_nnunet.brats.cases import find_cases
from crswin_nnunet.brats.editions import SEQUENCES
from crswin_nnunet.brats.volumes import read_labels, write_mask
from crswin_nnunet.environment import environment, usable_workers
from crswin_nnunet.evaluation import compare, evaluate
from crswin_nnunet.inference import Model, export
from crswin_nnunet.preprocessing.dataset_import import import_dataset
from crswin_nnunet.submission.checking import check
from crswin_nnunet.submission.container import container
from crswin_nnunet.submission.packing import pack
from crswin_nnunet.workflows.tune import tune

WORKERS = usable_workers()  # nnU-Net's defaults of 4 and 8 would only slow it on a small machine
RAW, PREPROCESSED = Path("raw/Dataset001_BraTS"), Path("preprocessed/Dataset001_BraTS")
LABELS, DOWNLOAD = RAW / "labelsTr", Path("download")
_PLAN = f"nnUNetv2_plan_and_preprocess -d 1 -c 3d_fullres -np {WORKERS} -npfp {WORKERS} --clean"
_VERIFY = "from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity as verify"


class Row(NamedTuple):
    name: str
    command: str
    function: Callable[[], object] | None = None
    stock: str | None = None


def seconds(job: str | Callable[[], object]) -> float:
    start = time.perf_counter()
    if callable(job):
        with contextlib.redirect_stdout(io.StringIO()):
            job()
    elif (process := subprocess.run(job, shell=True, capture_output=True, text=True)).returncode:
        sys.exit(f"{job}\n{process.stdout}{process.stderr}")
    return time.perf_counter() - start


def lay_out(source: Path, count: int) -> None:
    cases = [case for case in find_cases(source).cases if case.label and case.conventions[0].name == "2021"]
    for number, case in zip(range(count), itertools.cycle(cases)):
        (folder := DOWNLOAD / f"BraTS2021_{number:05d}").mkdir(parents=True)
        for role, path in zip((*SEQUENCES, "seg"), (*case.paths_of(SEQUENCES), case.label), strict=True):
            (folder / f"{folder.name}_{role}.nii.gz").symlink_to(path)


def write_predictions(folder: Path, shift: int) -> None:
    """The references, moved a little and with specks of oedema."""
    random = np.random.default_rng(shift)
    for label in sorted(LABELS.iterdir()):
        mask = np.roll(read_labels(label).array, shift, axis=1)
        mask[*(random.integers(edge * 2 // 5, edge * 3 // 5, 20) for edge in mask.shape)] = 2
        write_mask(mask, label, folder / label.name)
    shutil.copy(RAW / "dataset.json", folder)


def plan() -> None:
    api.extract_fingerprints([1], "CRSwinFingerprintExtractor", WORKERS)
    api.preprocess_dataset(1, api.plan_experiments([1], "CRSwin2VTPlanner"), ["3d_fullres"], [WORKERS])


def compare_arrays() -> None:
    folders = next(PREPROCESSED.glob("crswin_3d_*")), PREPROCESSED / "nnUNetPlans_3d_fullres"
    ours, stock = (nnUNetDatasetBlosc2(str(folder)) for folder in folders)
    pairs = (zip(ours[name][:2], stock[name][:2], strict=True) for name in stock.identifiers)
    equal = all(np.array_equal(one[:], other[:]) for pair in pairs for one, other in pair)
    sizes = [sum(file.stat().st_size for file in folder.iterdir()) / len(stock.identifiers) for folder in folders]
    print(
        f"Arrays are {'equal' if equal else 'NOT EQUAL'}; {sizes[0] / 1e6:.1f} against {sizes[1] / 1e6:.1f} MB a case"
    )


def rows_with_cases() -> Iterator[Row]:
    verify = f"python -c '{_VERIFY}; verify(\"{RAW}\", {WORKERS})'"
    yield Row("import", "crswin import download --dataset 1", lambda: import_dataset(DOWNLOAD, Path("again")), verify)
    yield Row("plan and preprocess", f"{_PLAN} -pl CRSwin2VTPlanner -fpe CRSwinFingerprintExtractor", plan, _PLAN)
    yield Row("the same without -fpe", f"{_PLAN} -pl CRSwin2VTPlanner")
    compare_arrays()
    masks, others = Path("masks"), Path("others")
    write_predictions(masks, 1)
    write_predictions(others, 2)
    described, plans = RAW / "dataset.json", PREPROCESSED / "nnUNetPlans.json"
    yield Row(
        "evaluate",
        f"crswin evaluate masks {LABELS} -o scores",
        lambda: evaluate(masks, LABELS, "scores"),
        f"nnUNetv2_evaluate_folder {LABELS} masks -djfile {described} -pfile {plans} -o stock.json -np {WORKERS}",
    )
    yield Row("compare", f"crswin compare masks others {LABELS}", lambda: compare([masks, others], LABELS))
    challenge = "--inputs download --challenge 2021"
    yield Row(
        "submit pack",
        f"crswin submit pack masks {challenge} -o a.zip",
        lambda: pack(masks, DOWNLOAD, "2021", Path("b.zip")),
    )
    yield Row("submit check", f"crswin submit check a.zip {challenge}", lambda: check(Path("a.zip"), DOWNLOAD, "2021"))
    yield Row(
        "tune",
        f"crswin tune masks {LABELS}",
        lambda: tune(masks, LABELS),
        f"nnUNetv2_determine_postprocessing -i masks -ref {LABELS} -np {WORKERS} "
        f"-plans_json {plans} -dataset_json {described}",
    )


def rows_without_cases(model: Path) -> Iterator[Row]:
    yield Row("--help", "crswin --help", None, "nnUNetv2_train --help")
    yield Row("doctor", "crswin doctor")
    yield Row("configure", "crswin configure 1 --set epochs=5")
    loaded = Model(model, device="cpu")
    results = shutil.copytree(model, Path("results", RAW.name, f"{loaded.trainer}__plans__{loaded.configuration_name}"))
    for needed in ("dataset_fingerprint.json", *(f"fold_{fold}/validation/summary.json" for fold in loaded.folds)):
        (results / needed).parent.mkdir(exist_ok=True)
        (results / needed).touch()
    names = f"-tr {loaded.trainer} -p plans -c {loaded.configuration_name} -f {' '.join(loaded.folds)}"
    stock = f"nnUNetv2_export_model_to_zip -d 1 {names} -o model.zip"
    yield Row("export", f"crswin export {results} -o bundle", lambda: export(model, "second bundle"), stock)
    command = "crswin submit container -m bundle --challenge 2021 -o context"
    yield Row("submit container", command, lambda: container([Model(model)], "2021", Path("second context")))


def report(rows: Iterator[Row], count: int | str) -> None:
    for row in rows:
        ours, function, stock = (job and seconds(job) for job in row[1:])
        cells = [f"{value:.2f}" if value else "" for value in (ours, function, stock)]
        print(f"| {row.name} | {count} | {' | '.join(cells)} | {f'{stock / ours:.1f}x' if stock else ''} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=lambda text: Path(text).resolve())
    parser.add_argument("--model", "-m", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--counts", type=int, nargs="+", default=[5, 40])
    arguments = parser.parse_args()
    print("| Command | Cases | Seconds | As a function | nnU-Net | Ratio |\n|---|---|---|---|---|---|")
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            trees = {f"nnUNet_{name}": f"{folder}/{name}" for name in ("raw", "preprocessed", "results")}
            for tree in trees.values():
                Path(tree).mkdir()
            with environment(trees | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}):
                lay_out(arguments.cases, count)
                report(rows_with_cases(), count)
                if count == arguments.counts[0]:
                    report(rows_without_cases(arguments.model), "")


if __name__ == "__main__":
    main()
