"""Measures ``crswin predict`` against ``nnUNetv2_predict``. Models are results folders for BraTS's four sequences.

    python benchmarks/prediction.py agreement CASES -m MODEL ...
    python benchmarks/prediction.py dice CASES -m MODEL ... [--held-out splits_final.json] [--passes 1 2 3 4]
    python benchmarks/prediction.py time CASES_AT_1MM -m STOCK_MODEL OUR_MODEL ...
    python benchmarks/prediction.py memory CASES -m MODEL ...

Post-processing is off throughout, as nnU-Net's command has none.
"""

import argparse
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from prediction_commands import Commands

from crswin_nnunet import inference
from crswin_nnunet.brats.cases import Case, find_cases
from crswin_nnunet.brats.editions import label_values, settle_convention
from crswin_nnunet.brats.volumes import read_labels, read_scans
from crswin_nnunet.files import read_json, write_json

PATCH = (128, 128, 128)
REGIONS = ("WT", "TC", "ET")


def agreement(cases: list[Case], options: argparse.Namespace, scratch: Path) -> None:
    commands = Commands(cases, options.count or len(cases), options.device, scratch)
    for model in options.models:
        stock = commands.stock(model)
        for quality in ("exact", "full"):
            print(f"{model}, {quality}: {commands.ours(model, quality).agreement(stock)}", flush=True)


def dice(cases: list[Case], options: argparse.Namespace, scratch: Path) -> None:
    """Mean Dice by quality. Each difference from the first comes with its standard error over the cases."""
    cases = cases[: options.count]
    for folder in options.models:
        model = inference.Model(folder, device=options.device)
        default = model.procedures
        settings = {quality: (quality, default) for quality in options.qualities}
        settings |= {f"fast, {n} pass(es)": ("fast", replace(default, fast_passes=n)) for n in options.passes}
        first = None
        for name, (quality, model.procedures) in settings.items():
            scores = 100 * np.array([_dice_of(model, quality, case) for case in cases])
            first = scores if first is None else first
            change = (scores - first).mean(axis=1)
            means = ", ".join(f"{region} {mean:.2f}" for region, mean in zip(REGIONS, scores.mean(0), strict=True))
            error = change.std(ddof=1) / len(cases) ** 0.5
            print(f"{folder}, {len(cases)} cases, {name}: {means}; {change.mean():+.2f} ± {error:.2f}", flush=True)


def _dice_of(model: "inference.Model", quality: str, case: Case) -> list[float]:
    mask = model.probabilities(read_scans(case, model.sequences), quality).labels()
    reference = read_labels(case.label).array
    labels = settle_convention(label_values(reference), case.conventions, case.label)
    pairs = [(np.isin(mask, model.convention.values_of(r)), np.isin(reference, labels.values_of(r))) for r in REGIONS]
    return [2 * (ours & true).sum() / total if (total := ours.sum() + true.sum()) else 1.0 for ours, true in pairs]


def time(cases: list[Case], options: argparse.Namespace, scratch: Path) -> None:
    """Every model runs at 1 mm with 128^3 patches. nnU-Net's command on the first one is the baseline."""
    commands = Commands(cases, options.count or 1, options.device, scratch)
    models = {str(model): _at_1mm(model, scratch / f"model{n}") for n, model in enumerate(options.models)}
    untrained = _untrained_default(options.models[0], scratch / "untrained")
    baseline = None
    for name, model in (models | {"CR-Swin2-VT's default preset, untrained": untrained}).items():
        stock = commands.stock(model)
        baseline = baseline or stock
        print(f"{name}\n  nnUNetv2_predict: {stock}", flush=True)
        for quality in options.qualities:
            if stock is baseline and quality == "fast" and "full" in options.qualities:
                continue  # for a stock U-Net they are the same
            run = commands.ours(model, quality)
            ratios = f"{stock.seconds / run.seconds:.1f}x; {baseline.seconds / run.seconds:.1f}x the baseline"
            print(f"  {quality}: {run}; {ratios}; {run.agreement(stock)}", flush=True)


def _at_1mm(source: Path, target: Path) -> Path:
    """A copy with another spacing and patch. Its masks are poor if it was trained on others, but its time is right."""
    plans = read_json(shutil.copytree(source, target) / "plans.json")
    plans["configurations"]["3d_fullres"] |= {"patch_size": PATCH, "spacing": (1.0, 1.0, 1.0)}
    write_json(target / "plans.json", plans)
    return target


def _untrained_default(like: Path, target: Path) -> Path:
    """The network of a run of full length. A short run gets a slimmer one."""
    import torch

    from crswin_nnunet.networks import CRSwin2VT

    network = CRSwin2VT.from_preset("default", input_channels=4, num_classes=3, patch_size=PATCH)
    plans = read_json(_at_1mm(like, target) / "plans.json")
    plans["configurations"]["3d_fullres"]["architecture"] = {
        "network_class_name": "crswin_nnunet.networks.CRSwin2VT",
        "arch_kwargs": {"settings": asdict(network.settings)},
        "_kw_requires_import": [],
    }
    write_json(target / "plans.json", plans)
    checkpoint = {"network_weights": network.state_dict(), "trainer_name": "nnUNetTrainerCRSwin2VT"}
    checkpoint |= {"init_args": {"configuration": "3d_fullres"}, "inference_allowed_mirroring_axes": (0, 1, 2)}
    for file in target.glob("fold_*/checkpoint_final.pth"):
        torch.save(checkpoint, file)
    return target


def memory(cases: list[Case], options: argparse.Namespace, scratch: Path) -> None:
    for model in options.models:
        for count in (4, options.count or 100):
            print(f"{model}, {count} cases: {Commands(cases, count, options.device, scratch).ours(model, 'fast')}")


def main() -> None:
    measurements = {function.__name__: function for function in (agreement, dice, time, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--models", "-m", type=Path, nargs="+", required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, help="of cases; all but dice repeat them if there are fewer")
    parser.add_argument("--qualities", nargs="+", help="dice: exact and fast; time: full and fast")
    parser.add_argument("--passes", type=int, nargs="+", default=[], help="dice: also fast with these numbers")
    parser.add_argument("--held-out", type=Path, metavar="SPLITS", help="only the validation cases of its fold 0")
    options = parser.parse_args()
    options.qualities = options.qualities or ["full" if options.measurement == "time" else "exact", "fast"]
    cases = find_cases(options.cases).cases
    if options.held_out:
        cases = [case for case in cases if case.name in read_json(options.held_out)[0]["val"]]
    with tempfile.TemporaryDirectory() as scratch:
        measurements[options.measurement](cases, options, Path(scratch))


if __name__ == "__main__":
    main()
