"""``crswin benchmark``."""

from typing import TYPE_CHECKING, Annotated

import typer

from crswin_nnunet.cli import options
from crswin_nnunet.cli.display import console
from crswin_nnunet.cli.progress import stages

if TYPE_CHECKING:
    from crswin_nnunet.workflows.benchmark import BenchmarkResult, TrainerResult


def benchmark(
    network: Annotated[
        list[str] | None, typer.Option(help="cr-swin2-vt (the default), dense-unet or nnunet-fast. May be repeated.")
    ] = None,
    patch_edge: Annotated[int | None, typer.Option(help="The default is 128 on a GPU, and 32 on a CPU.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long each training is timed.")] = 10,
    device: options.Device = None,
) -> None:
    """Time training and prediction next to stock nnU-Net's, on generated data. Takes some minutes."""
    from crswin_nnunet.workflows.benchmark import run_benchmark

    with stages() as progress:
        result = run_benchmark(
            network or ["cr-swin2-vt"], device=device, patch_edge=patch_edge, seconds=seconds, progress=progress
        )
    show_benchmark(result)
    raise typer.Exit(1 if any(trainer.errors for trainer in result.trainers) else 0)


def show_benchmark(result: "BenchmarkResult") -> None:
    console.print(f"{result.device_name}, batches of 2 x 4 x {result.patch_edge}^3. Ratios are to stock nnU-Net.")
    for trainer in result.trainers:
        console.print(f"\n{trainer.trainer}")
        for line in _describe_speeds(trainer, result.trainers[0]):
            console.print(f"  {line}")
        for error in trainer.errors:
            console.print(f"  {error}", style="red")


def _describe_speeds(result: "TrainerResult", stock: "TrainerResult") -> list[str]:
    lines = []
    if training := result.training:
        ratio = step_ratio = ""
        if stock.training:
            ratio = f" ({training.throughput / stock.training.throughput:.1f}x)"
            step_ratio = f" ({training.step_throughput / stock.training.step_throughput:.1f}x)"
        memory = f", {training.peak_gigabytes:.1f} GB" if training.peak_gigabytes else ""
        startup = f"first step after {training.startup_seconds:.0f} s"
        lines += [
            f"Training        {training.throughput:.1f} samples/s{ratio}, {startup}",
            f"Without loader  {training.step_throughput:.1f} samples/s{step_ratio}, {training.execution}{memory}",
        ]
    if prediction := result.prediction:
        seconds = prediction.seconds_per_case
        ratio = f" ({stock.prediction.seconds_per_case / seconds:.1f}x)" if stock.prediction and seconds else ""
        lines.append(
            f"Prediction      {seconds:.3f} s/case{ratio}, first mask after {prediction.startup_seconds:.1f} s"
        )
    return lines
