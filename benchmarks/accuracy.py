"""Trains fold 0 as ``crswin run`` does, and gives the mean Dice of its validation cases, clean and degraded.

    python benchmarks/accuracy.py train --set minutes=2 seed=0 cr_swin2_vt.vat.weight=0

This is for choosing settings, so it takes no test cases. Prediction is the default one, without post-processing.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import zoom

from crswin_nnunet.brats.cases import Case, find_cases
from crswin_nnunet.brats.editions import get_convention
from crswin_nnunet.brats.volumes import read_labels, read_scans
from crswin_nnunet.devices import choose_device
from crswin_nnunet.inference import Segmenter
from crswin_nnunet.plans.configure import parse_assignments
from crswin_nnunet.trainers.base import RunTrainer
from crswin_nnunet.trainers.recipe import RecipeTrainer
from crswin_nnunet.workflows.methods import choose_method
from crswin_nnunet.workflows.preparation import import_source, prepare
from crswin_nnunet.workflows.training import TrainedFold, train_fold
from crswin_nnunet.workflows.workspace import Workspace

NOISE = 0.3  # standard deviations of the scan inside the brain
BIAS = 0.15  # the deviation of the field's logarithm at 3 x 3 x 3 points


def degraded(scan: sitk.Image, random: np.random.Generator) -> sitk.Image:
    voxels = sitk.GetArrayFromImage(scan).astype(np.float32)
    field = np.exp(zoom(random.normal(0, BIAS, (3, 3, 3)), np.divide(voxels.shape, 3), order=1))
    noise = random.normal(0, NOISE * voxels[voxels != 0].std(), voxels.shape)
    image = sitk.GetImageFromArray((voxels != 0) * (voxels * field + noise))
    image.CopyInformation(scan)
    return image


def mean_dice(segmenter: Segmenter, cases: Sequence[Case], labels: str, degrade: bool) -> float:
    convention, random, scores = get_convention(labels), np.random.default_rng(0), []
    for case in cases:
        scans = read_scans(case, segmenter.sequences)
        mask = segmenter.segment([degraded(scan, random) for scan in scans] if degrade else scans, labels).mask
        reference = read_labels(case.label).array
        for region in convention.region_names:
            predicted, truth = (np.isin(array, convention.values_of(region)) for array in (mask, reference))
            total = predicted.sum() + truth.sum()
            scores.append(2 * (predicted & truth).sum() / total if total else 1.0)
    return float(np.mean(scores))


def train(workspace: Workspace, arguments: argparse.Namespace) -> TrainedFold:
    method, device = choose_method(arguments.network, None, arguments.configuration, None), choose_device()
    import_source(arguments.source, workspace, arguments.labels, lambda *_: None)
    prepare(workspace, method, parse_assignments(arguments.set), 8, None, device)
    return train_fold(workspace, method, "0", device, None, lambda *_: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--network")
    parser.add_argument("--configuration")
    parser.add_argument("--labels", default="2021")
    parser.add_argument("--stock-loader", action="store_true", help="load with nnU-Net's loader")
    parser.add_argument("--set", nargs="*", action="extend", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if arguments.stock_loader:
        RecipeTrainer.get_dataloaders = RunTrainer.get_dataloaders
    with tempfile.TemporaryDirectory() as folder, (workspace := Workspace(Path(folder))).opened(arguments.source, {}):
        fold = train(workspace, arguments)
        cases = [case for case in find_cases(arguments.source).cases if case.name in fold.validation_cases]
        segmenter = Segmenter(workspace.model, postprocess=False)
        clean, worse = (mean_dice(segmenter, cases, arguments.labels, degrade) for degrade in (False, True))
    print(f"{fold.steps} steps, {clean:.3f} clean, {worse:.3f} degraded")


if __name__ == "__main__":
    main()
