"""``crswin federate``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from crswin_nnunet.cli import deploy, options
from crswin_nnunet.cli import privacy_options as privacy
from crswin_nnunet.cli.federation_options import Limit, show_outcome, show_round, site_limits, with_federation_options
from crswin_nnunet.cli.progress import stages
from crswin_nnunet.cli.run import FoldsCommand

if TYPE_CHECKING:
    from crswin_nnunet.federated.settings import Federation

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)


@app.callback()
def _describe() -> None:
    """Train one model at several sites, which keep their data."""


@app.command(cls=FoldsCommand)
@with_federation_options
def run(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="SRC ...", help="A BraTS download or nnU-Net raw dataset to divide, or one a site."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder, or a run to continue.")],
    settings: "Federation",
    sites: Annotated[Path | None, typer.Option(metavar="CSV", help="A FeTS partitioning file.")] = None,
    split: Annotated[int | None, typer.Option(metavar="N", help="Deal the patients out to this many sites.")] = None,
    engine: Annotated[str, typer.Option(help="embedded, or flare to rehearse a deployment.")] = "embedded",
    labels: Annotated[str | None, typer.Option(metavar="EDITION", help="As for crswin import.")] = None,
    limit: Limit = None,
    device: options.Device = None,
    budget: privacy.Budget = None,
    budget_delta: privacy.BudgetDelta = None,
    ledger: privacy.Ledger = None,
) -> None:
    """Run a whole federation on this machine. Repeat the command to continue an interrupted one."""
    from crswin_nnunet.federated.privacy.settings import SitePolicy
    from crswin_nnunet.workflows.federate import Sources, run_federation

    with stages() as progress:
        outcome = run_federation(
            Sources(sources, sites, split, labels),
            output,
            settings,
            engine=engine,
            device=device,
            limits=site_limits(limit),
            policy=SitePolicy.from_options({"budget": budget, "budget_delta": budget_delta, "ledger": ledger}),
            progress=progress,
            observe=lambda record, _: show_round(record),
        )
    show_outcome(outcome)


deploy.register(app)
