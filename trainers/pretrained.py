"""Starts CR-Swin2-VT's encoder from Swin-T."""

import pickle
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.networks import CRSwin2VT
from crswin_nnunet.networks.swin_t import convert_swin_t

_FILE_ENDINGS = (".safetensors", ".pth", ".pt", ".bin")
_REMEDY = "Set cr_swin2_vt.pretrained to a file of Swin-T weights, or to null to start from random weights."


def load_swin_t(network: CRSwin2VT, source: str) -> str:
    """Load what fits from a file or a repository on huggingface.co, and return a sentence that says what that was."""
    state = network.state_dict()
    converted = convert_swin_t(_read(locate(source)), state, network.settings)
    if not converted:
        raise CrswinError(f"No weight in {source} fits a network of widths {network.settings.widths}. {_REMEDY}")
    network.load_state_dict(converted, strict=False)
    parts = Counter(re.split(r"(?<=swin)\.|(?<=merging)\.|(?<=embedding)\.", name)[0] for name in converted)
    loaded, total = (sum(weight.numel() for weight in weights.values()) for weights in (converted, state))
    listing = ", ".join(f"{part} ({count} tensors)" for part, count in sorted(parts.items()))
    return f"Loaded {loaded:,} of {total:,} parameters from {source}: {listing}."


def locate(source: str) -> Path:
    path = Path(source).expanduser()
    # A mistyped file name must not be sent to the hub as the name of a repository.
    if path.is_file() or path.suffix in _FILE_ENDINGS or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        return path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, "model.safetensors"))
    except (OSError, ValueError) as error:
        raise CrswinError(f"{source} could not be downloaded from huggingface.co ({error}) {_REMEDY}") from None


def _read(file: Path) -> dict[str, Tensor]:
    try:
        weights: Any = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError, SafetensorError) as error:
        raise CrswinError(f"{file} cannot be read as weights ({type(error).__name__}). {_REMEDY}") from None
    return weights.get("model", weights)  # Microsoft's files wrap the weights
