"""Compares the planner's memory estimate with the peak of real float32 training steps, each in a fresh process.

    python benchmarks/memory.py

On a CPU the peak is the process's resident memory, PyTorch's own included. On a GPU it is what PyTorch reserves.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from steps import training_step
from timing import CHANNELS, build

from crswin_nnunet.devices import choose_device
from crswin_nnunet.plans.memory import MemoryModel

CASES = [
    ("CRSwin2VT", "paper", 1, (128, 128, 128)),
    ("CRSwin2VT", "paper", 2, (40, 160, 160)),
    ("CRSwin2VT", "default", 2, (64, 80, 64)),
    ("CRSwin2VT", "default", 2, (128, 128, 128)),
    ("DoubleAttentionDenseUNet", "default", 2, (96, 96, 96)),
    ("DoubleAttentionDenseUNet", "paper", 8, (176, 144)),
]


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def measure_here(network: str, preset: str, batch: int, patch: Sequence[int]) -> None:
    device = choose_device()
    torch.optim.AdamW([torch.zeros(1)])  # its imports belong to PyTorch, not to the step
    before = peak_bytes(device)
    step = training_step(build(network, preset, patch), batch, patch, device, vat=network == "CRSwin2VT")
    for _ in range(2):  # Adam's moments exist from the second step on
        step()
    print(json.dumps({"before": before, "peak": peak_bytes(device)}))


def main() -> None:
    print(f"{'network':<40}{'batch and patch':<24}{'estimate GB':>12}{'peak GB':>9}")
    for network, preset, batch, patch in CASES:
        command = [sys.executable, __file__, "--one", network, preset, *map(str, (batch, *patch))]
        peak = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["peak"]
        model = MemoryModel.of(build(network, preset, patch), CHANNELS, [min(edge, 64) for edge in patch])
        name, size = f"{network} {preset}", f"{batch} x {patch}"
        print(f"{name:<40}{size:<24}{model.peak(patch, batch) / 1e9:>12.2f}{peak / 1e9:>9.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure_here(sys.argv[2], sys.argv[3], int(sys.argv[4]), [int(edge) for edge in sys.argv[5:]])
    else:
        main()
