"""Times our networks beside nnU-Net's stock 3D U-Net on the CPU, in float32, in one run. Leave the machine idle.

python benchmarks/cpu.py
"""

import platform
from collections.abc import Callable, Sequence

import memory
import torch
from steps import training_step
from timing import CHANNELS, build, passes, seconds, stock_unet
from torch import nn

CPU = torch.device("cpu")
FULL_SIZE = (128, 128, 128)
CR_SWIN = [("CRSwin2VT", "paper"), ("CRSwin2VT", "default")]
NETWORKS = {
    FULL_SIZE: [*CR_SWIN, ("CRSwin2VT", "slim"), ("DoubleAttentionDenseUNet", "default")],
    (64, 160, 112): CR_SWIN,
    (80, 96, 80): CR_SWIN,
}


def jobs(network: nn.Module, patch: Sequence[int]) -> dict[str, Callable[[], object]]:
    found = passes(network, torch.randn(1, CHANNELS, *patch))
    return found | {"training step": training_step(network, 1, patch, CPU)} if patch == FULL_SIZE else found


def compare(patch: tuple[int, ...]) -> None:
    print(f"\n{CHANNELS} x {patch}")
    # The U-Net is timed by its faster call of two: a slow outlier must not flatter us.
    stock = {name: min(seconds(job, 1, 0) for _ in range(2)) for name, job in jobs(stock_unet(patch), patch).items()}
    print(f"  {'stock U-Net':<36}", *(f"{name} {time:.2f} s;" for name, time in stock.items()))
    for network, preset in NETWORKS[patch]:
        ours = {name: seconds(job, 3) for name, job in jobs(build(network, preset, patch), patch).items()}
        ratios = (f"{name} {time:.2f} s, {stock[name] / time:.1f}x;" for name, time in ours.items())
        print(f"  {network + ' ' + preset:<36}", *ratios, flush=True)


def vat_cost() -> None:
    network = build("CRSwin2VT", "paper", FULL_SIZE)
    plain, with_vat = (seconds(training_step(network, 1, FULL_SIZE, CPU, vat), 3) for vat in (False, True))
    print(f"\nA paper step with Eq. 9's VAT: {with_vat:.2f} s, {with_vat / plain:.2f} plain steps\n")


if __name__ == "__main__":
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    for size in NETWORKS:
        compare(size)
    vat_cost()
    memory.main()
