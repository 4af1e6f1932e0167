"""The options that describe a federation, and the display of its outcome."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from crswin_nnunet.cli import options
from crswin_nnunet.cli import privacy_options as private
from crswin_nnunet.cli.display import console, messages
from crswin_nnunet.cli.scores import show_table

if TYPE_CHECKING:
    from crswin_nnunet.federated.loop import Outcome
    from crswin_nnunet.federated.records import Round
    from crswin_nnunet.federated.settings import Federation, Limits

Limit = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=[LOW,HIGH]",
        help="What the agent may choose at a site, as multiples of the plan's learning_rate, batch_size or epochs.",
    ),
]


def site_limits(assignments: list[str] | None) -> "Limits":
    from crswin_nnunet.federated.settings import Limits
    from crswin_nnunet.plans.configure import parse_assignments

    return Limits.parse(parse_assignments(assignments or []), "limit")


def _settings(
    network: options.Network = None,
    preset: Annotated[str | None, typer.Option(help="default, paper, or mixed-fedunet for that paper's model.")] = None,
    configuration: Annotated[str | None, typer.Option(help="3d_fullres (the default), or 2d for a U-Net.")] = None,
    strategy: Annotated[
        str | None,
        typer.Option(help="rl-fedavg (the default), fedavg, fedprox, fednova, fedbn, fedadam, random or replay."),
    ] = None,
    reward: Annotated[
        str | None, typer.Option(help="For rl-fedavg: contribution (the default on one machine), shared or own.")
    ] = None,
    replay: Annotated[Path | None, typer.Option(metavar="RUN", help="Repeat the choices of this run.")] = None,
    rounds: Annotated[int | None, typer.Option(help="Stop after this many rounds. The default is 1000.")] = None,
    minutes: Annotated[float | None, typer.Option(help="Stop each fold's federation after this time.")] = None,
    patches: Annotated[int | None, typer.Option(help="Stop after this many patches at all sites together.")] = None,
    folds: Annotated[list[str] | None, typer.Option(metavar="N ...", help="0 (the default) to 4, or all.")] = None,
    seed: Annotated[int | None, typer.Option(help="Without --minutes, a CPU run then repeats exactly.")] = None,
    sample: Annotated[int | None, typer.Option(metavar="N", help="Train at this many sites a round.")] = None,
    quorum: Annotated[
        int | None, typer.Option(metavar="N", help="The sites that must finish a round. By default, over half.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="MINUTES", help="A site's time for a round. The default is 60.")
    ] = None,
    plans: Annotated[
        Path | None, typer.Option(metavar="FILE", help="nnU-Net plans to use. No fingerprint then leaves a site.")
    ] = None,
    memory: Annotated[float, typer.Option(metavar="GB", help="The memory that patch and batch are planned for.")] = 8,
    assignments: options.Assignments = None,
    dp: private.Dp = None,
    epsilon: private.Epsilon = None,
    noise: private.Noise = None,
    delta: private.Delta = None,
    clip: private.Clip = None,
    patients_per_step: private.PatientsPerStep = None,
    public_spacing: private.PublicSpacing = None,
    public_shape: private.PublicShape = None,
    secure_aggregation: private.SecureAggregation = False,
) -> "Federation":
    from crswin_nnunet.federated.guards import describe
    from crswin_nnunet.federated.privacy.settings import PrivacySettings
    from crswin_nnunet.plans.configure import parse_assignments
    from crswin_nnunet.workflows.federate_settings import federation_settings

    privacy = {
        "dp": dp,
        "epsilon": epsilon,
        "noise": noise,
        "delta": delta,
        "clip": clip,
        "patients_per_step": patients_per_step,
        "public_spacing": public_spacing,
        "public_shape": public_shape,
        "secure_aggregation": secure_aggregation or None,
    }
    given = {
        "privacy": PrivacySettings.from_options(privacy).model_dump(exclude_unset=True),
        "strategy": strategy,
        "agent": {"reward": reward} if reward else None,
        "rounds": rounds,
        "minutes": minutes,
        "patches": patches,
        "folds": folds or None,
        "seed": seed,
        "sample": sample,
        "quorum": quorum,
        "timeout_minutes": timeout,
        "memory_gb": memory,
    }
    settings = federation_settings(
        network,
        preset,
        configuration,
        federation={name: value for name, value in given.items() if value is not None},
        settings=parse_assignments(assignments or []),
        plans=plans,
        replay=replay,
    )
    for line in describe(settings):
        messages.print(line)
    return settings


def with_federation_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give ``command`` the options above, and pass it their result as ``settings``. Register it with FoldsCommand."""
    shared = inspect.signature(_settings).parameters
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "settings"]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]

    @functools.wraps(command)
    def with_settings(**values: Any) -> None:
        chosen = {name: values.pop(name) for name in shared}
        command(settings=_settings(**chosen), **values)

    del with_settings.__wrapped__  # typer would look through it
    with_settings.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_settings.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_settings


def show_round(record: "Round") -> None:
    dice = "" if record.dice is None else f", Dice {record.dice:.3f}"
    messages.print(f"  Round {record.round}: {record.patches} patches in {record.seconds:.1f} s{dice}")
    for name, site in record.sites.items():
        if site.failure:
            messages.print(f"  Site {name} is left out: {site.failure}.", style="yellow")


def show_outcome(outcome: "Outcome") -> None:
    from crswin_nnunet.federated.records import convergence_score
    from crswin_nnunet.federated.report import by_fold, site_table

    for fold, rounds in by_fold(outcome.rounds).items():
        show_table(site_table(rounds))
        minutes, score = sum(record.seconds for record in rounds) / 60, convergence_score(rounds)
        convergence = "" if score is None else f", FeTS convergence score {score:.3f}"
        console.print(f"Fold {fold}: {len(rounds)} rounds in {minutes:.1f} minutes{convergence}")
    for note in outcome.notes:
        console.print(note)
    if outcome.model:
        console.print(f"Model: {outcome.model}")
    console.print(f"Report: {outcome.report}")
