"""Dice against epsilon, for a very small CR-Swin2-VT on 2 mm scans. See docs/privacy.md.

    python benchmarks/privacy.py TRAIN --sites CSV --test TEST -o DIR

Without --test, a fifth of the training patients is held out and scored: that is how settings are to be chosen.
"""

import argparse
import functools
import shutil
from pathlib import Path

import numpy as np
from privacy_runs import kept, planned_for, train_and_score

from crswin_nnunet.brats.sites import read_sites
from crswin_nnunet.plans.configure import parse_assignments
from crswin_nnunet.plans.settings import merged
from crswin_nnunet.preprocessing.splits import split_by_patient
from crswin_nnunet.workflows.federate import Sources, make_sites
from crswin_nnunet.workflows.federate_settings import federation_settings

ONE_STAGE = {"depths": [1], "swin_heads": [2], "cswin_heads": [2], "stripe_widths": [1]}
MODEL = {
    "patch_size": [32, 32, 32],
    "batch_size": 8,
    "iterations_per_epoch": 12,
    "cr_swin2_vt": {
        "architecture": ONE_STAGE | {"width": 8, "token_size": [4, 4, 4], "detail_widths": [6, 6]},
        "optimizer": {"learning_rate": 0.03},
        "vat": {"weight": 0},
        "precision": "float32",
    },
    "federation": {"strategy": "fedavg", "rounds": 10, "folds": ["all"]},
}
SETTINGS = {
    "none": {},
    **{f"patients-{epsilon}": {"epsilon": epsilon} for epsilon in (1000, 100, 8, 1)},
    "updates-8": {"dp": "updates", "epsilon": 8},
}


def hold_out(train: Path, sites: Path, folder: Path) -> tuple[Path, Path, Path]:
    """Copies of the training and the held-out cases, and the sites of the former."""
    site_of = {case: site for site, cases in read_sites(sites).items() for case in cases}
    split = split_by_patient(site_of)[0]
    for part, cases in split.items():
        for case in cases:
            if not (folder / part / case).exists():
                shutil.copytree(train / case, folder / part / case)
    rows = [f"{site_of[case]},{case}" for case in split["train"]]
    (folder / "sites.csv").write_text("\n".join(["Partition_ID,Subject_ID", *rows]))
    return folder / "train", folder / "sites.csv", folder / "val"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("--sites", type=Path, required=True)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--output", "-o", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="as for crswin federate run")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    folder = arguments.output / ("test" if arguments.test else "tuning")
    train, sites, unseen = arguments.train, arguments.sites, arguments.test
    if not unseen:
        train, sites, unseen = hold_out(train, sites, folder)
    specs = [s.model_copy(update={"device": arguments.device}) for s in make_sites(Sources([train], sites), folder)]
    fingerprint = planned_for(specs[0], {"public_spacing": 2})
    print("| Setting | Epsilon | Mean Dice | Range | WT | TC | ET |\n|---|---|---|---|---|---|---|")
    for name in arguments.only:
        runs = []
        for seed in range(arguments.repeats):
            chosen = {"privacy": SETTINGS[name], "seed": seed, "fingerprint": fingerprint}
            changes = merged(merged(MODEL, {"federation": chosen}), parse_assignments(arguments.set))
            run = functools.partial(train_and_score, federation_settings(settings=changes), specs, unseen)
            runs.append(kept(folder, changes, run))
        dice = [run["dice"] for run in runs]
        regions = " | ".join(f"{np.mean([run['regions'][part] for run in runs]):.2f}" for part in ("WT", "TC", "ET"))
        epsilon = max(run["epsilon"] for run in runs)
        print(
            f"| {name} | {epsilon:.3g} | {np.mean(dice):.2f} | {min(dice):.2f}-{max(dice):.2f} | {regions} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
