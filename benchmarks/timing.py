"""What the network benchmarks share."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from crswin_nnunet import networks

CHANNELS, CLASSES = 4, 3


def build(network: str, preset: str, patch: Sequence[int]) -> nn.Module:
    torch.manual_seed(0)
    return getattr(networks, network).from_preset(
        preset, input_channels=CHANNELS, num_classes=CLASSES, patch_size=patch
    )


def stock_unet(patch: Sequence[int]) -> nn.Module:
    """The U-Net that nnU-Net plans for this patch of 1 mm voxels, without its deep-supervision outputs."""
    from dynamic_network_architectures.architectures.unet import PlainConvUNet
    from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

    _, strides, kernels, _, _ = get_pool_and_conv_props((1, 1, 1), patch, 4, 999)
    widths = [min(320, 32 * 2**stage) for stage in range(len(strides))]
    layers = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "nonlin": nn.LeakyReLU}
    layers |= {"nonlin_kwargs": {"inplace": True}, "conv_bias": True}
    return PlainConvUNet(CHANNELS, len(widths), widths, nn.Conv3d, kernels, strides, 2, CLASSES, 2, **layers)


def forward(network: nn.Module, image: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    with torch.autocast(image.device.type, dtype, enabled=dtype != torch.float32):
        return network(image)


def passes(network: nn.Module, image: Tensor, dtype: torch.dtype = torch.float32) -> dict[str, Callable[[], object]]:
    @torch.no_grad()
    def predict() -> None:
        forward(network.eval(), image, dtype)

    def forward_and_backward() -> None:
        network.zero_grad()
        forward(network.train(), image, dtype).float().square().mean().backward()

    return {"forward": predict, "forward and backward": forward_and_backward}


def seconds(job: Callable[[], object], repeats: int, warm_up: int = 1) -> float:
    """The median time of ``repeats`` calls."""
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])
