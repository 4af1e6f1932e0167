"""Compares our training and prediction speed with stock nnU-Net's on this machine, on generated data."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from crswin_nnunet.brats.cases import find_cases
from crswin_nnunet.devices import choose_device, get_device_name
from crswin_nnunet.environment import usable_workers
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.preprocessing.phantoms import write_phantoms
from crswin_nnunet.progress import Progress
from crswin_nnunet.thread_pool import ThreadPool
from crswin_nnunet.workflows.benchmark_prediction import (
    PREDICT_COMMAND,
    STOCK_PREDICT_COMMAND,
    PredictionSpeed,
    link_cases,
    time_prediction,
)
from crswin_nnunet.workflows.benchmark_training import TrainingProcess, TrainingSpeed
from crswin_nnunet.workflows.methods import choose_method
from crswin_nnunet.workflows.preparation import import_source, prepare
from crswin_nnunet.workflows.workspace import DATASET, Workspace

STOCK_TRAINER = "nnUNetTrainer"
BATCH_SIZE = 2
_PHANTOM_COUNT = 5
_PHANTOM_EDGES = (1.27, 1.57, 1.27)  # in patch edges; at 128 the brain has the median size of BraTS
_EDGE_MULTIPLE = 32  # the U-Net halves the patch five times
_MAX_PATCH_EDGE = 256
# Enough cases that those in a pipeline at the first mask hardly count. Stock nnU-Net has 3 in it, and crswin 8.
_GPU_CASE_COUNT = 96
_GPU_STOCK_CASE_COUNT = 16
_CPU_CASE_COUNT = 3
_RESERVED_FRACTION = 0.35  # of a timeout, so that one slow compilation leaves time to measure the other trainers


@dataclass
class TrainerResult:
    """The speeds of one trainer and its model. A speed is None if ``errors`` says why it was not measured."""

    trainer: str
    training: TrainingSpeed | None = None
    prediction: PredictionSpeed | None = None
    errors: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def record_errors(self) -> Iterator[None]:
        try:
            yield
        except (CrswinError, OSError) as error:
            self.errors.append(str(error))


@dataclass(frozen=True)
class BenchmarkResult:
    """``trainers`` starts with stock nnU-Net."""

    device_name: str
    patch_edge: int
    trainers: list[TrainerResult]


def run_benchmark(
    networks: Sequence[str] = ("cr-swin2-vt",),
    *,
    device: str | None = None,
    patch_edge: int | None = None,
    seconds: float = 10,
    timeout: float | None = None,
    compile_concurrently: bool = False,
    progress: Progress = lambda stage, done: None,
) -> BenchmarkResult:
    """Time stock nnU-Net and ``networks`` on the same plans and cases. One failure does not stop the others.

    Args:
        networks: Values of ``--network``.
        device: The default is CUDA where there is one.
        patch_edge: A multiple of 32. The default is 128 on a GPU, and 32 elsewhere.
        seconds: How long each training is timed.
        timeout: Measurements that have not ended this many seconds from now fail.
        compile_concurrently: Start all trainers together, which needs the GPU memory of all. They are still timed one
            at a time.
        progress: Receives each stage.

    Raises:
        CrswinError: If an argument is not valid.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    selected_device = choose_device(device)
    if patch_edge is None:
        patch_edge = 128 if selected_device.type == "cuda" else _EDGE_MULTIPLE
    if patch_edge not in range(_EDGE_MULTIPLE, _MAX_PATCH_EDGE + 1, _EDGE_MULTIPLE):
        raise CrswinError(
            f"--patch-edge must be a multiple of {_EDGE_MULTIPLE} up to {_MAX_PATCH_EDGE}, not {patch_edge}."
        )
    names = [choose_method(network, None, None, None).trainer for network in dict.fromkeys(networks)]
    results = [TrainerResult(name) for name in (STOCK_TRAINER, *names)]

    def get_timeout() -> float | None:
        return None if deadline is None else max(0, deadline - time.monotonic())

    with tempfile.TemporaryDirectory(prefix="crswin-benchmark-") as directory:
        progress("Generating and preprocessing phantoms", None)
        with _prepare_dataset(Path(directory), patch_edge, selected_device) as workspace:
            for group in [results] if compile_concurrently else [[result] for result in results]:
                progress(f"Timing training: {', '.join(result.trainer for result in group)}", None)
                _time_trainers(group, workspace, selected_device, seconds, get_timeout)
            for result in (result for result in results if result.training):
                progress(f"Timing prediction: {result.trainer}", None)
                with result.record_errors():
                    result.prediction = _time_model(result.trainer, workspace, selected_device, get_timeout())
    return BenchmarkResult(get_device_name(selected_device), patch_edge, results)


@contextlib.contextmanager
def _prepare_dataset(directory: Path, patch_edge: int, device: torch.device) -> Iterator[Workspace]:
    source = directory / "phantoms"
    shape = [round(factor * patch_edge) for factor in _PHANTOM_EDGES]

    def write_phantom(number: int) -> None:
        write_phantoms(source, 1, shape, first=number)

    with ThreadPool(usable_workers()) as pool:
        for task in [pool.start(write_phantom, number) for number in range(_PHANTOM_COUNT)]:
            task.result()
    workspace = Workspace(directory / "run")
    with workspace.opened(source, {}):
        import_source(source, workspace, None, lambda stage, done: None)
        sizes = {"patch_size": [patch_edge] * 3, "batch_size": BATCH_SIZE}
        prepare(workspace, choose_method("nnunet", None, None, None), sizes, 8, None, device)
        yield workspace


def _time_trainers(
    results: Sequence[TrainerResult],
    workspace: Workspace,
    device: torch.device,
    seconds: float,
    get_timeout: Callable[[], float | None],
) -> None:
    with contextlib.ExitStack() as stack:
        processes = []
        for result in results:
            log_path = workspace.folder / f"{result.trainer}.log"
            processes.append(TrainingProcess((DATASET, result.trainer, "nnUNetPlans"), device, seconds, log_path))
            stack.callback(processes[-1].close)
        reserved_seconds = _RESERVED_FRACTION * (get_timeout() or 0)
        for result, process in zip(results, processes, strict=True):
            timeout = get_timeout()
            with result.record_errors():
                process.wait_until_ready(timeout and timeout - reserved_seconds)
        for result, process in zip(results, processes, strict=True):
            if not result.errors:
                with result.record_errors():
                    result.training = process.measure_speed(get_timeout())
            process.close()


def _time_model(trainer: str, workspace: Workspace, device: torch.device, timeout: float | None) -> PredictionSpeed:
    is_stock = trainer == STOCK_TRAINER
    case_count = _CPU_CASE_COUNT
    if device.type == "cuda":
        case_count = _GPU_STOCK_CASE_COUNT if is_stock else _GPU_CASE_COUNT
    input_directory = workspace.folder / f"{trainer}-input"
    input_directory.mkdir()
    link_cases(find_cases(workspace.raw / "imagesTr").cases, case_count, input_directory)
    if is_stock:
        options = ["-d", DATASET, "-c", "3d_fullres", "-f", "all", "-device", device.type]
        command = [*STOCK_PREDICT_COMMAND, "-i", str(input_directory), *options]
    else:
        model = workspace.results / f"{trainer}__nnUNetPlans__3d_fullres"
        command = [*PREDICT_COMMAND, str(input_directory), "-m", str(model), "--device", device.type]
    return time_prediction(command, workspace.folder / f"{trainer}-masks", timeout)
