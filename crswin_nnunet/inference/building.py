"""Builds a network for prediction from checked plans, without importing a trainer."""

from collections.abc import Mapping
from typing import Any

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch import nn

from crswin_nnunet.inference.allowed import BATCH_NORM_TRAINER
from crswin_nnunet.inference.weights import Weights
from crswin_nnunet.networks.channels_last import convert_to_channels_last


def build_network(
    architecture: Mapping[str, Any], trainer: str, channels: tuple[int, int], weights: Weights
) -> nn.Module:
    """``architecture`` is the object of that name in the plans. ``channels`` are the numbers of inputs and outputs."""
    arguments = dict(architecture["arch_kwargs"])
    if trainer == BATCH_NORM_TRAINER:  # its builder swaps the plans' normalisation
        norm = f"torch.nn.BatchNorm{arguments['conv_op'][-2:]}"
        arguments |= {"norm_op": norm, "norm_op_kwargs": {"eps": 1e-5, "affine": True}}
    with torch.random.fork_rng(devices=[]):  # loading a model leaves the caller's random numbers alone
        network = get_network_from_plans(
            architecture["network_class_name"],
            arguments,
            architecture["_kw_requires_import"],
            *channels,
            allow_init=False,
            deep_supervision=False,
        )
    network.load_state_dict(weights, assign=True)  # no second copy of the weights
    return network.float().requires_grad_(False).eval()


def move_network(network: nn.Module, architecture: Mapping[str, Any], device: torch.device) -> nn.Module:
    """Return the network on ``device``, in the layout that is fastest there."""
    if device.type != "mps" and (convolution := architecture["arch_kwargs"].get("conv_op")):  # a stock U-Net
        memory_format = torch.channels_last if convolution.endswith("2d") else torch.channels_last_3d
        convert_to_channels_last(network).to(memory_format=memory_format)
    return network.to(device)
