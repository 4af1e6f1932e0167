"""Times one trainer with its loader, in a process of its own, as ``nnUNetv2_train`` runs it."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
import torch
from nnunetv2.run.run_training import get_trainer_from_args

from crswin_nnunet.devices import wait_for_device
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.thread_pool import ThreadPool
from crswin_nnunet.trainers.base import RunTrainer
from crswin_nnunet.trainers.recipe import RecipeTrainer

# On a GPU these steps compile, autotune, and use up the batches that the loader made meanwhile.
_WARMUP_STEP_COUNTS = {"cuda": 30}


@dataclass(frozen=True)
class TrainingSpeed:
    """Throughputs are in samples per second. ``step_throughput`` is that of one batch which is used again and again."""

    throughput: float
    step_throughput: float
    startup_seconds: float
    peak_gigabytes: float | None  # reserved on the GPU, cached cases included
    execution: str


class TrainingProcess:
    """A process that prepares a trainer at once, and times it on request. nnU-Net's variables must be set.

    Args:
        names: The dataset, trainer and plans, as ``nnUNetv2_train`` takes them.
        device: The device to train on.
        seconds: How long to time the training. The step without its loader is timed for half as long.
        log_path: The file that takes the process's output.
    """

    def __init__(self, names: Sequence[str], device: torch.device, seconds: float, log_path: Path) -> None:
        self._log_path = log_path
        command = [sys.executable, "-P", "-m", __name__, *names, device.type, str(seconds)]
        with log_path.open("w") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0
            )

    def wait_until_ready(self, timeout: float | None) -> None:
        self._read_line(timeout)

    def measure_speed(self, timeout: float | None) -> TrainingSpeed:
        """Time the trainer, which then stores its model as the fold ``all``."""
        assert self._process.stdin is not None
        self._process.stdin.write(b"\n")
        return TrainingSpeed(**json.loads(self._read_line(timeout)))

    def close(self) -> None:
        if self._process.poll() is None:
            kill_process_tree(self._process.pid)
        with self._process:  # closes the pipes and waits
            pass

    def _read_line(self, timeout: float | None) -> bytes:
        assert self._process.stdout is not None
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with ThreadPool(1) as pool:
            task = pool.start(self._process.stdout.readline)
            try:
                while not task.done() and self._process.poll() is None and time.monotonic() < deadline:
                    time.sleep(0.1)
            finally:
                if not task.done() and self._process.poll() is None:
                    kill_process_tree(self._process.pid)  # which ends the read
        if not (line := task.result()):
            cause = "timed out" if time.monotonic() >= deadline else read_last_line(self._log_path)
            raise CrswinError(f"Training failed: {cause}")
        return line


def kill_process_tree(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (*parent.children(recursive=True), parent):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def read_last_line(path: Path) -> str:
    return path.read_text(errors="replace").strip().rpartition("\n")[2]


def _measure_throughput(function: Callable[[], object], device: torch.device, seconds: float) -> float:
    """Return the calls per second."""
    wait_for_device(device)
    start_time = time.perf_counter()
    call_count = 0
    while not call_count or time.perf_counter() - start_time < seconds:
        function()
        call_count += 1
    wait_for_device(device)
    return call_count / (time.perf_counter() - start_time)


def _time_trainer(
    names: Sequence[str], device: torch.device, seconds: float, wait_for_request: Callable[[], object]
) -> TrainingSpeed:
    dataset, trainer_name, plans_name = names
    if device.type == "cuda":  # as nnUNetv2_train does
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
    start_time = time.perf_counter()
    trainer = get_trainer_from_args(dataset, "3d_fullres", "all", trainer_name, plans_name, device=device)
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    if isinstance(trainer, RunTrainer):
        trainer.prepare_steps()
        trainer.budget.start_clock()

    def run_step() -> None:
        trainer.run_step() if isinstance(trainer, RunTrainer) else trainer.train_step(next(trainer.dataloader_train))

    def repeat_step() -> None:
        trainer.train_step(batch)
        if isinstance(trainer, RunTrainer):
            trainer.budget.count_step()  # VAT goes by the step's number

    run_step()
    startup_seconds = time.perf_counter() - start_time
    wait_for_request()
    for _ in range(_WARMUP_STEP_COUNTS.get(device.type, 0)):
        run_step()
    throughput = trainer.batch_size * _measure_throughput(run_step, device, seconds)
    batch = next(trainer.dataloader_train)
    step_throughput = trainer.batch_size * _measure_throughput(repeat_step, device, seconds / 2)
    trainer.save_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
    execution = "compiled" if trainer._do_i_compile() else "eager"
    if isinstance(trainer, RecipeTrainer):
        execution = str(trainer.gradient_computer.path)
    peak_gigabytes = torch.cuda.max_memory_reserved() / 1e9 if device.type == "cuda" else None
    return TrainingSpeed(throughput, step_throughput, startup_seconds, peak_gigabytes, execution)


def _serve_parent(arguments: Sequence[str]) -> None:
    """Write one line when the trainer is ready, and the result after a line from the parent."""
    *names, device, seconds = arguments
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # nnU-Net prints to the log
    if hasattr(os, "register_at_fork"):  # A worker that kept the pipe open would hide this process's death.
        os.register_at_fork(after_in_child=replies.close)

    def wait_for_request() -> None:
        replies.write("ready\n")
        sys.stdin.readline()

    speed = _time_trainer(names, torch.device(device), float(seconds), wait_for_request)
    replies.write(json.dumps(asdict(speed)) + "\n")
    sys.stdin.read()  # The parent ends this process together with its workers.


if __name__ == "__main__":
    _serve_parent(sys.argv[1:])
