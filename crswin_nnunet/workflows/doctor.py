"""Checks an installation, and says how to mend it."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from crswin_nnunet.discovery import CLASSES
from crswin_nnunet.environment import SHARED_MEMORY

_FOLDER_VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
_ENOUGH_SHARED_GB = 4  # 18 workers hold two batches each, of 80 MB at 2 x 4 x 128^3
_CHECK_SHAPE = (2, 4, 24, 32, 32)
# One stage has every kind of layer, and compiles soonest.
_CHECK_ARCHITECTURE = {
    "width": 32,
    "depths": [2],
    "swin_heads": [2],
    "cswin_heads": [2],
    "stripe_widths": [2],
    "window": [4, 4, 4],
    "detail_widths": [16, 32],
}

# As the stock commands do it: nothing of ours is imported by hand.
_LOOK_UP = """
import importlib, sys
import torch
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
for name, package in zip(sys.argv[1::2], sys.argv[2::2]):
    if recursive_find_python_class(importlib.import_module(package).__path__[0], name, package) is None:
        sys.exit(f"nnU-Net does not find {name}")
"""


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "note", "problem"]
    detail: str


def doctor() -> list[Finding]:
    findings = [_discovery(), *map(_folder, _FOLDER_VARIABLES), _device()]
    if findings[-1].status == "ok":  # a GPU
        findings.append(check_training_step("cuda"))
    return [*findings, _shared_memory()] if SHARED_MEMORY.is_dir() else findings


def _discovery() -> Finding:
    pairs = [text for name, (package, _) in CLASSES.items() for text in (name, package)]
    process = subprocess.run([sys.executable, "-P", "-c", _LOOK_UP, *pairs], capture_output=True, text=True)
    if process.returncode == 0:
        return Finding("discovery", "ok", f"the stock commands find {', '.join(CLASSES)}")
    cause = process.stderr.strip().rpartition("\n")[2]
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return Finding("discovery", "problem", f"{cause}. Unset TORCH_DEVICE_BACKEND_AUTOLOAD, which turns it off.")
    remedy = "Run 'pip install .' in the crswin-nnunet folder, in the environment that has nnU-Net, then 'pip check'."
    return Finding("discovery", "problem", f"{cause}. {remedy}")


def _folder(variable: str) -> Finding:
    if not (value := os.environ.get(variable)):
        remedy = f"'crswin run' needs none; for the stock commands, export {variable}=/path/to/{variable}"
        return Finding(variable, "note", f"not set. {remedy}")
    if not Path(value).is_dir():
        return Finding(variable, "problem", f"{value} is not a folder. Create it, or correct the variable.")
    try:
        tempfile.TemporaryFile(dir=value).close()
    except OSError as error:
        return Finding(variable, "problem", f"cannot write to {value}: {error.strerror}. Change its permissions.")
    return Finding(variable, "ok", f"{value}, {shutil.disk_usage(value).free / 1e9:.0f} GB free")


def _device() -> Finding:
    try:
        import torch

        from crswin_nnunet.devices import choose_device, compute_dtype

        device = choose_device()
        (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).cpu()
    except (ImportError, OSError, RuntimeError) as error:
        return Finding("device", "problem", f"PyTorch does not work: {error}. Install a build for this machine.")
    precision = f"training in {str(compute_dtype(device)).removeprefix('torch.')}"
    if device.type == "cuda":
        return Finding("device", "ok", f"{torch.cuda.get_device_name()}, {precision}")
    if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") is None:
        detail = f"there is an NVIDIA driver, but PyTorch {torch.__version__} finds no GPU"
        return Finding("device", "note", f"{detail}. Install the build for the CUDA version that nvidia-smi shows.")
    return Finding("device", "note", f"CPU only, {precision}. Give the stock commands '-device cpu'.")


def check_training_step(device_name: str) -> Finding:
    """Run the trainers' self-check on a small CR-Swin2-VT, and report the execution path that it selects."""
    import torch
    from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    from crswin_nnunet.devices import compute_dtype
    from crswin_nnunet.networks import CRSwin2VT
    from crswin_nnunet.trainers.gradients import Objective
    from crswin_nnunet.trainers.self_check import SelfCheck, generate_batch, list_paths

    device = torch.device(device_name)
    dtype = compute_dtype(device)
    loss = DC_and_BCE_loss({}, {"batch_dice": False, "do_bg": True, "smooth": 1e-5, "ddp": False})
    batch = generate_batch(_CHECK_SHAPE, LabelManager({"background": 0, "region": [1, 2], "core": 2}, [1, 2]))
    paths = list_paths(dtype, can_compile=os.name != "nt", can_capture=device.type == "cuda")
    try:
        network = CRSwin2VT(_CHECK_SHAPE[1], 2, _CHECK_ARCHITECTURE).to(device)
        _, result = SelfCheck(Objective(network, loss), *batch, [None]).select_path(dtype, paths)
    except RuntimeError as error:
        return Finding("training step", "problem", f"{error}. Free the GPU, or install a PyTorch build for it.")
    if result.failures:
        remedy = "Training works, but more slowly. Compiling needs Triton and a C compiler."
        return Finding("training step", "note", f"{result}. {' '.join(result.failures)} {remedy}")
    return Finding("training step", "ok", str(result))


def _shared_memory() -> Finding:
    free = shutil.disk_usage(SHARED_MEMORY).free / 1e9
    if free >= _ENOUGH_SHARED_GB:
        return Finding("shared memory", "ok", f"{free:.0f} GB free")
    remedy = "Start Docker with --shm-size=8g, or set nnUNet_n_proc_DA=0 to load without workers."
    return Finding(
        "shared memory",
        "problem",
        f"{free:.2f} GB free, which stock nnU-Net's workers can exhaust. Our trainers start fewer. {remedy}",
    )
