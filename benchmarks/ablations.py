"""Counts the parameters and multiply-adds of the 2D Dense-U-Net's ablations on a 4 x 224 x 224 input.

python benchmarks/ablations.py
"""

from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from crswin_nnunet.networks import DoubleAttentionDenseUNet
from crswin_nnunet.networks.dense_unet_settings import PRESETS

PATCH = (224, 224)
CHANGES = [
    {},
    *({"mixer_kernels": (kernel,) * 4} for kernel in (1, 3, 5, 7)),
    {"attention": ()},
    {"last_block_layers": 16},
    {"attention": ("mssa", "mssa")},
    {"attention": ("msca", "msca")},
]

if __name__ == "__main__":
    for change in CHANGES:
        network = DoubleAttentionDenseUNet(4, 3, replace(PRESETS["paper"].fitted(PATCH), **change)).eval()
        with FlopCounterMode(display=False) as counter:
            network(torch.zeros(1, 4, *PATCH))
        parameters = sum(weight.numel() for weight in network.parameters())
        print(f"{parameters / 1e6:6.2f} M {counter.get_total_flops() / 2e9:6.2f} G  {change or 'paper'}")
