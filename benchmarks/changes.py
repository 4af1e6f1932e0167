"""What each part of CR-Swin2-VT's ``default`` preset is worth in a short run: ``accuracy.py`` without that part.

    python benchmarks/changes.py train --minutes 8

The two runs of a line, with and without VAT, go side by side on one CPU core each. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from crswin_nnunet.networks.cr_swin2_vt_settings import PRESETS

ADAMW = ["optimizer.orthogonalize=false", "optimizer.weight_decay=0.01"]
NO_VAT = ["--set", "cr_swin2_vt.vat.weight=0"]
NARROW_UNET = ["--network", "nnunet-fast", "--set", "nnunet_fast.architecture.features_per_stage=[16,32,64,128]"]
NARROW_UNET += ["batch_size=1", "patch_size=[64,80,64]"]


def architecture(size: str, **changes: object) -> str:
    """Spelled out, since the planner gives the slim size only to a run that sets nothing of the architecture."""
    return f"cr_swin2_vt.architecture={json.dumps(asdict(PRESETS[size]) | changes)}"


CHANGES = {
    "default": [],
    "no-convolutions": ["--set", architecture("slim", detail_widths=[])],
    "adamw": ["--set", *(f"cr_swin2_vt.{setting}" for setting in ADAMW)],
    "full-size": ["--set", architecture("default"), "batch_size=2"],
    "stock-loader": ["--stock-loader"],
    "float32": ["--set", "cr_swin2_vt.precision=float32"],
    "paper-windows": ["--set", architecture("slim", window=[7, 7, 7], merging=[1, 2, 2])],
    "narrow-unet": [*NARROW_UNET, *(f"nnunet_fast.{setting}" for setting in ADAMW)],
    "narrow-unet-muon": NARROW_UNET,
}


def trial(core: int, options: list[str]) -> str:
    command = ["taskset", "-c", str(core), sys.executable, str(Path(__file__).with_name("accuracy.py")), *options]
    return subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--minutes", type=float, default=8, help="enough for some hundreds of steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=CHANGES, default=CHANGES)
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        parser.error("this needs two cores")
    for name in arguments.only:
        options = [arguments.source, "--set", f"minutes={arguments.minutes}", f"seed={arguments.seed}", *CHANGES[name]]
        trials = {"with VAT": options, "without VAT": [*options, *NO_VAT]}
        if "nnunet-fast" in options:
            trials = {"without VAT": options}
        with ThreadPoolExecutor() as pool:
            results = zip(trials, pool.map(trial, cores, trials.values()), strict=True)
        print(f"{name}:", "; ".join(f"{label} {result}" for label, result in results), flush=True)


if __name__ == "__main__":
    main()
