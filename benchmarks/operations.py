"""Counts what a GPU has to launch, on the ``meta`` device, and the tile shapes that prediction needs. Needs no GPU.

    python benchmarks/operations.py [CASES ...] [--zoom 2]

Views and allocations are not counted. The ``meta`` device decomposes attention, so a GPU launches fewer operations.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from timing import CHANNELS, build, stock_unet
from torch.utils._python_dispatch import TorchDispatchMode

from crswin_nnunet.brats.cases import find_cases
from crswin_nnunet.brats.editions import SEQUENCES
from crswin_nnunet.brats.volumes import read_scans
from crswin_nnunet.inference.procedures import FAST_PASSES, Procedures
from crswin_nnunet.inference.scans import Scans
from crswin_nnunet.trainers.muon import MuonAdamW, hidden_matrices

PATCH_SIZES = ((128, 128, 128), (112, 160, 128))
NETWORKS = [("CRSwin2VT", preset) for preset in ("default", "slim", "paper")] + [
    ("DoubleAttentionDenseUNet", "default")
]


class OperationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        self.count += not (operation.is_view or name == "_unsafe_view" or "empty" in name)
        return operation(*arguments, **(keywords or {}))


def count_operations(function: Callable[[], object]) -> int:
    function()  # builds the optimiser's state and tables
    with OperationCounter() as counter:
        function()
    return counter.count


def report_operations(label: str, network: torch.nn.Module, patch_size: tuple[int, ...]) -> None:
    network.to("meta")
    image = torch.empty(2, CHANNELS, *patch_size, device="meta")

    def run_pass() -> None:
        network.zero_grad()
        network(image).sum().backward()

    optimizer = MuonAdamW([{"params": hidden_matrices(network), "orthogonalize": True}], 1e-3, torch.bfloat16)
    optimizer.found_inf = torch.zeros((), device="meta")
    print(
        f"  {label:<34} forward and backward {count_operations(run_pass):>5}, Muon {count_operations(optimizer.step)}"
    )


def report_shapes(sources: list[Path], zoom: int) -> None:
    cases = [case for source in sources for case in find_cases(source).cases]
    shapes = [Scans.of_images(read_scans(case, SEQUENCES), SEQUENCES).inside.shape for case in cases]
    for patch_size in PATCH_SIZES:
        procedures = Procedures(patch_size, (0, 1, 2), FAST_PASSES["crswin_nnunet.networks.CRSwin2VT"])
        for device in map(torch.device, ("cpu", "cuda")):
            with mock.patch("torch.cuda.is_bf16_supported"):
                tiles = Counter(
                    procedures.choose("fast", [zoom * edge for edge in shape], device).tile for shape in shapes
                )
            print(f"{len(cases)} cases, patch {patch_size}, {device}: {len(tiles)} shapes, {tiles.most_common(4)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="*", metavar="CASES")
    parser.add_argument("--zoom", type=int, default=1, help="2 turns the crops of 2 mm scans into those at 1 mm")
    arguments = parser.parse_args()
    for patch_size in PATCH_SIZES:
        print(f"2 x {CHANNELS} x {patch_size}")
        report_operations("stock U-Net", stock_unet(patch_size), patch_size)
        for network, preset in NETWORKS:
            report_operations(f"{network} {preset}", build(network, preset, patch_size), patch_size)
    if arguments.sources:
        report_shapes(arguments.sources, arguments.zoom)


if __name__ == "__main__":
    main()
