"""What the process runs in: its cores, Ctrl-C, and the variables that steer nnU-Net."""

import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

SHARED_MEMORY = Path("/dev/shm")
_MAX_WORKERS = 8


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_workers() -> int:
    """How many cases to work on at once. Each needs its own memory, so a large machine does not get one a core."""
    return min(_MAX_WORKERS, available_cores())


def nnunet_variables(root: Path) -> dict[str, str]:
    folders = {name: str(root.resolve() / name) for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
    return folders | {"nnUNet_wandb_enabled": "0"}


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the length of the block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def on_ctrl_c(handler: Any) -> Iterator[None]:
    """Handle it differently for the length of the block. Only the main thread ever gets it."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler))
        yield


@contextmanager
def ctrl_c_put_off() -> Iterator[None]:
    """For calls to a pool of threads or processes, which can hang for good if Ctrl-C comes while they hold a lock."""
    pressed = []
    try:
        with on_ctrl_c(lambda *_: pressed.append(True)):
            yield
    finally:
        if pressed:
            signal.raise_signal(signal.SIGINT)
