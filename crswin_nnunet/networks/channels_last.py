"""Makes one of nnU-Net's U-Nets compute with the channels last. Its function and its state dict stay the same."""

from torch import Tensor, nn

from crswin_nnunet.networks.convolutions import NORM_EPSILON, Conv2d, Conv3d, InstanceNorm, move_channels_last

_CONVOLUTIONS: dict[type, type] = {nn.Conv2d: Conv2d, nn.Conv3d: Conv3d}


def convert_to_channels_last(network: nn.Module) -> nn.Module:
    """Convert ``network`` in place, and return it.

    The fast convolutions of oneDNN and cuDNN have this layout, and PyTorch's InstanceNorm would undo it at every layer.
    """
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.InstanceNorm2d | nn.InstanceNorm3d) and _has_default_settings(child):
                replacement = InstanceNorm(child.num_features)
                replacement.weight = child.weight
                replacement.bias = child.bias
                setattr(parent, name, replacement)
            elif type(child) in _CONVOLUTIONS and child.padding_mode == "zeros":
                child.__class__ = _CONVOLUTIONS[type(child)]  # which avoids a CPU kernel with wrong gradients
    network.register_forward_pre_hook(_convert_input)
    return network


def _convert_input(_network: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (move_channels_last(inputs[0]),)


def _has_default_settings(norm: nn.InstanceNorm2d | nn.InstanceNorm3d) -> bool:
    return norm.affine and norm.eps == NORM_EPSILON and not norm.track_running_stats
