"""``crswin run``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from crswin_nnunet.cli import allocator, options, scores
from crswin_nnunet.cli.display import console
from crswin_nnunet.cli.progress import stages

if TYPE_CHECKING:
    from crswin_nnunet.workflows.run import Run


class FoldsCommand(TyperCommand):
    """Reads ``--folds 0 1 2`` as nnU-Net's commands do, where typer wants the option before each value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        for argument in args:
            if spread[-2:-1] == ["--folds"] and (argument.isdecimal() or argument == "all"):
                spread.append("--folds")
            spread.append(argument)
        return super().parse_args(ctx, spread)


def run(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A BraTS download or an nnU-Net raw dataset.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder, or a run to continue.")],
    network: options.Network = None,
    preset: Annotated[str | None, typer.Option(help="default or paper.")] = None,
    configuration: Annotated[str | None, typer.Option(help="3d_fullres (the default), or 2d for the U-Nets.")] = None,
    minutes: Annotated[float | None, typer.Option(help="Stop each fold's training after this time.")] = None,
    epochs: Annotated[int | None, typer.Option(help="Stop after this many epochs. The default is 1000.")] = None,
    folds: Annotated[list[str] | None, typer.Option(metavar="N ...", help="0 (the default) to 4, or all.")] = None,
    seed: Annotated[int | None, typer.Option(help="With a limit in epochs, a CPU run then repeats exactly.")] = None,
    assignments: options.Assignments = None,
    labels: Annotated[str | None, typer.Option(metavar="EDITION", help="As for crswin import.")] = None,
    protocol: scores.ProtocolName = None,
    init: Annotated[Path | None, typer.Option(metavar="MODEL", help="A trained model to fine-tune.")] = None,
    memory: Annotated[float, typer.Option(metavar="GB", help="The memory that patch and batch are planned for.")] = 8,
    device: options.Device = None,
) -> None:
    """Import, plan, train, validate and tune in one folder. Repeat the command to continue an interrupted run."""
    from crswin_nnunet.plans.configure import parse_assignments
    from crswin_nnunet.workflows.run import run as run_workflow

    allocator.reuse_small_blocks()
    with stages() as progress:
        result = run_workflow(
            source,
            output,
            network=network,
            preset=preset,
            configuration=configuration,
            folds=folds or [0],
            minutes=minutes,
            epochs=epochs,
            seed=seed,
            settings=parse_assignments(assignments or []),
            labels=labels,
            protocol=protocol,
            init=init,
            memory_gb=memory,
            device=device,
            progress=progress,
        )
    show_run(result)


def show_run(result: "Run") -> None:
    for fold in result.folds:
        console.print(f"Fold {fold.name}: {fold.steps} steps in {fold.minutes:.1f} minutes")
    if result.evaluation:
        scores.show_evaluation(result.evaluation, per_case=True)
    for note in result.notes:
        console.print(note)
    console.print(f"Model: {result.model}")
    raise typer.Exit(1 if result.evaluation and result.evaluation.problems else 0)
