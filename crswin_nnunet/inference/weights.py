"""Reads weights without running their author's code, from nnU-Net's checkpoints and from safetensors files."""

import json
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import atomic_file

Weights = dict[str, Tensor]
_ALIASES = "aliases"


@dataclass(frozen=True)
class Checkpoint:
    """What prediction needs of one fold."""

    weights: Weights
    trainer: str
    configuration: str
    mirror_axes: tuple[int, ...]


class _Unread:
    """Takes the place of NumPy's objects. A checkpoint's log holds them, and prediction has no use for it."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


# NumPy's own constructors would take raw memory from the file. Its version 2 renamed the package.
_NUMPY_NAMES = ["numpy.dtype", "numpy.ndarray"] + [
    f"numpy.{package}.multiarray.{name}" for package in ("core", "_core") for name in ("scalar", "_reconstruct")
]


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with torch.serialization.safe_globals([(_Unread, name) for name in _NUMPY_NAMES]):
            content = torch.load(path, "cpu", weights_only=True, mmap=True)  # the optimiser's state stays on disk
        axes = tuple(map(int, content.get("inference_allowed_mirroring_axes") or ()))
        names = str(content["trainer_name"]), str(content["init_args"]["configuration"])
        distinct, aliases = _without_aliases(content["network_weights"])
        return Checkpoint(_with_aliases({key: value.clone() for key, value in distinct.items()}, aliases), *names, axes)
    except Exception as error:  # unpickling can raise anything
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise CrswinError(
                f"{path} holds {named[1]!r}, and loading that could run its author's code. "
                "If you trust the model, use nnUNetv2_predict."
            ) from None
        raise CrswinError(
            f"{path} is damaged, or no checkpoint of nnU-Net v2 ({type(error).__name__}). Copy it again."
        ) from None


def write_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    """Write a state dict atomically as safetensors. A tensor with several keys, as in a U-Net, is kept once."""
    distinct, aliases = _without_aliases(weights)
    packed = {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in distinct.items()}
    with atomic_file(path) as partial:
        partial.write_bytes(safetensors.torch.save(packed, {_ALIASES: json.dumps(aliases)}))


def read_weights(path: Path) -> Weights:
    try:
        with safetensors.safe_open(path, "pt") as file:
            distinct = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            return _with_aliases(distinct, json.loads((file.metadata() or {}).get(_ALIASES, "{}")))
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise CrswinError(f"{path} is damaged ({error}). Copy it again.") from None


def check_and_hash(weights: Mapping[str, Tensor], digest: Any, source: Path) -> None:
    """Refuse weights that are not finite, and add them to ``digest`` in a way that both kinds of file share."""
    for key, value in sorted(_without_aliases(dict(sorted(weights.items())))[0].items()):
        array = np.ascontiguousarray(value.detach().float())
        if not np.isfinite(array).all():
            raise CrswinError(
                f"{source} has NaN or infinite weights, in {key}. Its training diverged: train the model again."
            )
        digest.update(array.data)


def _without_aliases(weights: Mapping[str, Tensor]) -> tuple[Weights, dict[str, str]]:
    first_key: dict[object, str] = {}
    owners = {
        key: first_key.setdefault((value.data_ptr(), value.shape, value.stride(), value.dtype), key)
        for key, value in weights.items()
    }
    return {key: weights[key] for key in first_key.values()}, {key: of for key, of in owners.items() if key != of}


def _with_aliases(distinct: Weights, aliases: Mapping[str, str]) -> Weights:
    return distinct | {alias: distinct[key] for alias, key in aliases.items()}
