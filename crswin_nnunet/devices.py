"""Which device to use, and in what precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

import torch

from crswin_nnunet.errors import CrswinError

Precision = Literal["auto", "float32", "bfloat16", "float16"]


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or CUDA where there is one and else the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name not in available:
        raise CrswinError(f"Unknown device {name!r}. Choose cpu, cuda or mps; CUDA_VISIBLE_DEVICES selects a GPU.")
    if not available[name]:
        raise CrswinError(f"PyTorch finds no {name} device here. Use --device cpu, or run 'crswin doctor'.")
    return torch.device(name)


def compute_dtype(device: torch.device, precision: Precision = "auto") -> torch.dtype:
    """``auto`` is bfloat16 where the hardware has it, float16 on older GPUs, and else float32."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Return a context that computes in ``dtype``. The ``meta`` device has no autocast."""
    if device.type == "meta":
        return nullcontext()
    reduced = dtype != torch.float32
    return torch.autocast(device.type, dtype=dtype if reduced else None, enabled=reduced)


@contextmanager
def autotune_convolutions(enabled: bool) -> Iterator[None]:
    """Set ``cudnn.benchmark`` inside the block. It times every algorithm for each new shape, so it suits training."""
    previous = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


def move_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return ``tensor`` on ``device``. A copy to a GPU goes through pinned memory, so the host does not wait for it."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    if not tensor.is_pinned():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def wait_for_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU and ``device``. ``torch.manual_seed`` also records a stack trace for each absent backend."""
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).manual_seed(seed)
