"""``crswin federate provision``, ``server``, ``site``, ``start``, ``status`` and ``stop``."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from crswin_nnunet.cli import options
from crswin_nnunet.cli import privacy_options as privacy
from crswin_nnunet.cli.display import console, messages
from crswin_nnunet.cli.federation_options import Limit, show_round, site_limits, with_federation_options
from crswin_nnunet.cli.progress import stages
from crswin_nnunet.cli.run import FoldsCommand
from crswin_nnunet.errors import CrswinError

if TYPE_CHECKING:
    from crswin_nnunet.federated.flare.admin import Administrator
    from crswin_nnunet.federated.flare.status import Status
    from crswin_nnunet.federated.settings import Federation

KitFolder = Annotated[Path, typer.Argument(metavar="KIT", help="This party's folder from crswin federate provision.")]
AdminKit = Annotated[Path, typer.Argument(metavar="KIT", help="The admin folder from crswin federate provision.")]
Folder = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder, or the one used before.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow the run to its end. Ctrl-C leaves it running.")]


def register(app: typer.Typer) -> None:
    for command in (provision, server, site, start, status, stop):
        app.command(cls=FoldsCommand)(command)


def provision(
    host: Annotated[str, typer.Option(help="The server's name or IPv4 address, as the sites reach it.")],
    sites: Annotated[list[str], typer.Option("--site", metavar="NAME", help="Give it once for each site.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder.")],
    port: Annotated[int, typer.Option(help="The one port that the server opens to the network.")] = 8002,
) -> None:
    """Make one kit for the server, one for its administrator and one for each site."""
    from crswin_nnunet.federated.flare.provision import provision as make_kits

    kits = make_kits(output, host, sites, port)
    for kit in kits:
        owner = f"site {kit.sites[kit.identity]}" if kit.role == "site" else f"the {kit.role}"
        console.print(f"For {owner}: {kit.folder}")
    console.print(f"Hand each kit to its party alone, and keep no copy. They expire on {kits[0].expires:%Y-%m-%d}.")


def server(
    kit: KitFolder,
    output: Folder,
    silence: Annotated[
        float, typer.Option(min=5, metavar="SECONDS", help="A site that is not heard for this long is away.")
    ] = 60,
) -> None:
    """Run the server in the foreground. Started again, it continues from its last round."""
    from crswin_nnunet.federated.flare.kits import Kit

    opened = Kit.open(kit, "server")
    with _service():
        from crswin_nnunet.federated.flare.server import run_server

        run_server(opened, output, silence, messages.print, show_round)


def site(
    kit: KitFolder,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A BraTS download or an nnU-Net raw dataset.")],
    output: Folder,
    labels: Annotated[str | None, typer.Option(metavar="EDITION", help="As for crswin import.")] = None,
    limit: Limit = None,
    device: options.Device = None,
    budget: privacy.Budget = None,
    budget_delta: privacy.BudgetDelta = None,
    ledger: privacy.Ledger = None,
    min_sites: privacy.MinSites = None,
    send_gradients: Annotated[
        bool, typer.Option("--send-gradients", help="Allow --reward contribution, whose gradients can reveal scans.")
    ] = False,
) -> None:
    """Take part with the cases in DATA, in the foreground. Started again, the site rejoins by itself."""
    from crswin_nnunet.federated.flare.kits import Kit
    from crswin_nnunet.federated.privacy.settings import SitePolicy

    opened = Kit.open(kit, "site")
    opened.obstacle()  # a kit of another federation is refused before the cases are read
    terms = {"budget": budget, "budget_delta": budget_delta, "ledger": ledger, "min_sites": min_sites}
    policy = SitePolicy.from_options(terms | {"send_gradients": send_gradients, "key": opened.aggregation_key})
    with _service():
        from crswin_nnunet.federated.flare.member import run_site
        from crswin_nnunet.federated.site import SiteSpec

        name, limits = opened.sites[opened.identity], site_limits(limit)
        places = {"data": data.resolve(), "work": output.resolve()}
        spec = SiteSpec(name=name, labels=labels, device=device, limits=limits, policy=policy, **places)
        run_site(opened, spec, messages.print)


@with_federation_options
def start(
    kit: AdminKit,
    settings: "Federation",
    name: Annotated[str, typer.Option(help="The run's folder on the server. A used name continues it.")] = "main",
    deliver: Annotated[bool, typer.Option(help="Send the finished model to the sites.")] = True,
    wait: Wait = False,
) -> None:
    """Begin a federation on the server, or continue one that has stopped."""
    from crswin_nnunet.federated.flare.admin import Administrator

    order = settings.model_copy(update={"deliver": deliver}).model_dump(mode="json")
    if "reward" not in settings.agent.model_fields_set:  # between hospitals, no gradient is asked for by default
        order["agent"]["reward"] = "shared"
    with Administrator(kit) as administrator:
        administrator.start(order, name)
        _show(_follow(administrator) if wait else administrator.verdict())


def status(
    kit: AdminKit, wait: Wait = False, json: Annotated[bool, typer.Option("--json", help="For programs.")] = False
) -> None:
    """Show the state of the run and of each site. The exit code is 1 if the run has failed."""
    from crswin_nnunet.federated.flare.admin import Administrator

    with Administrator(kit) as administrator:
        now = administrator.status()
        _show(_follow(administrator) if wait and now.is_active else now, json)


def stop(kit: AdminKit) -> None:
    """Give up the round in progress. The server and the sites stay up, and start continues the run."""
    from crswin_nnunet.federated.flare.admin import Administrator

    with Administrator(kit) as administrator:
        administrator.stop()
        _show(_follow(administrator))


@contextmanager
def _service() -> Iterator[None]:
    from crswin_nnunet.federated.flare.foreground import become_service, leave

    become_service()
    try:
        yield
    except (CrswinError, OSError) as error:
        messages.print(f"Error: {error}", style="red")
    except Exception:
        traceback.print_exc()
    leave(1)


def _follow(administrator: "Administrator") -> "Status":
    with stages() as progress:
        for now in administrator.follow(lambda outage: progress(str(outage), None), show_round):
            if now.activity:
                progress(now.activity, now.done)
    return now


def _show(now: "Status", json: bool = False) -> None:
    if json:
        console.print(now.model_dump_json())
    else:
        console.print(f"Run {now.run}: {now.state}" if now.run else "No run has been started.")
        if now.stage:
            console.print(now.stage if now.done is None else f"{now.stage}: {now.done:.0%}")
        if record := now.last_round:
            dice = "" if record.dice is None else f", Dice {record.dice:.3f}"
            console.print(f"Last finished: round {record.round} of fold {record.fold}{dice}")
        for name, condition in now.sites.items():
            failure = record.sites[name].failure if record and name in record.sites else None
            console.print(f"Site {name}: {condition}" + (f" (left out of that round: {failure})" if failure else ""))
        for line in (*now.notes, *([f"Folder on the server: {now.folder}"] if now.folder else [])):
            console.print(line)
    raise typer.Exit(1 if now.state == "failed" else 0)
