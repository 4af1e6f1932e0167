"""A network's weights as unique named tensors, and ways to move and store them."""

from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from crswin_nnunet.federated.messages import Tensors
from crswin_nnunet.files import atomic_file
from crswin_nnunet.networks.convolutions import InstanceNorm

CPU = torch.device("cpu")
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, InstanceNorm)


class NetworkTensors:
    """The live tensors of a network, each once: nnU-Net's U-Net lists most of its own under several names."""

    def __init__(self, network: nn.Module, local_norms: bool) -> None:
        first_names: dict[int, str] = {}
        state = network.state_dict(keep_vars=True)
        for name, tensor in state.items():
            if tensor.is_floating_point():
                first_names.setdefault(id(tensor), name)
        norms = (module for module in network.modules() if local_norms and isinstance(module, _NORMS))
        kept = {id(tensor) for norm in norms for tensor in (*norm.parameters(), *norm.buffers())}
        self.shared: Tensors = {name: state[name] for key, name in first_names.items() if key not in kept}
        self.local: Tensors = {name: state[name] for key, name in first_names.items() if key in kept}
        # The others are running statistics, which are averaged under every strategy.
        self.trained: Tensors = {name: t for name, t in self.shared.items() if isinstance(t, nn.Parameter)}


def copied(tensors: Tensors, device: torch.device) -> Tensors:
    """Contiguous copies on ``device``. They travel in one piece a type, since each transfer waits for the GPU."""
    copies: Tensors = {}
    for kind in {(tensor.dtype, tensor.device) for tensor in tensors.values()}:
        group = {name: tensor for name, tensor in tensors.items() if (tensor.dtype, tensor.device) == kind}
        pieces = flattened(group.values()).to(device).split([tensor.numel() for tensor in group.values()])
        copies |= {name: piece.view(group[name].shape) for name, piece in zip(group, pieces, strict=True)}
    return {name: copies[name] for name in tensors}


@torch.no_grad()
def flattened(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


@torch.no_grad()
def assign(targets: Tensors, sources: Tensors) -> None:
    if targets:
        device = next(iter(targets.values())).device
        sources = sources if device == CPU else copied(sources, device)
        torch._foreach_copy_(list(targets.values()), [sources[name] for name in targets])


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Tensors) -> Tensors:
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}


def write_tensors(file: Path, tensors: Tensors) -> None:
    with atomic_file(file) as partial:
        partial.write_bytes(safetensors.torch.save(tensors))  # save_file would hide a full disk in an error of its own


def read_tensors(file: Path) -> Tensors:
    return safetensors.torch.load(file.read_bytes())
