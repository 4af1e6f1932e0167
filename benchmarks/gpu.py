"""``crswin benchmark`` for all three fast trainers, within eight minutes. Exits with 1 if a measurement fails.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu --seconds 2    # a rehearsal, on small patches

The trainers compile side by side, which takes about 30 GB of GPU memory, and are then timed one at a time.
"""

import argparse
import sys

import torch

from crswin_nnunet.cli.benchmark import show_benchmark
from crswin_nnunet.workflows.benchmark import run_benchmark

NETWORKS = ("cr-swin2-vt", "nnunet-fast", "dense-unet")
TIMEOUT_SECONDS = 460


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--seconds", type=float, default=8)
    arguments = parser.parse_args()
    print(f"PyTorch {torch.__version__}", flush=True)
    result = run_benchmark(
        arguments.networks,
        device=arguments.device,
        seconds=arguments.seconds,
        timeout=TIMEOUT_SECONDS,
        compile_concurrently=True,
        progress=lambda stage, _: print(stage, file=sys.stderr, flush=True),
    )
    show_benchmark(result)
    sys.exit(1 if any(trainer.errors for trainer in result.trainers) else 0)


if __name__ == "__main__":
    main()
