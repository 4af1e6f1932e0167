"""The ``crswin`` command."""

import sys

import typer

from crswin_nnunet.cli import federate
from crswin_nnunet.cli.benchmark import benchmark
from crswin_nnunet.cli.compare import compare
from crswin_nnunet.cli.configure import configure
from crswin_nnunet.cli.demo import demo
from crswin_nnunet.cli.display import messages
from crswin_nnunet.cli.doctor import doctor
from crswin_nnunet.cli.evaluate import evaluate
from crswin_nnunet.cli.export import export
from crswin_nnunet.cli.import_ import import_
from crswin_nnunet.cli.predict import predict
from crswin_nnunet.cli.run import FoldsCommand, run
from crswin_nnunet.cli.submit import submit
from crswin_nnunet.cli.tune import tune
from crswin_nnunet.errors import CrswinError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _describe() -> None:
    """Brain-tumour segmentation with nnU-Net: import, train, predict and score BraTS data."""


app.command()(demo)
app.command(cls=FoldsCommand)(run)
app.command(cls=FoldsCommand)(predict)
app.command()(evaluate)
app.command()(compare)
app.command()(tune)
app.command(cls=FoldsCommand)(export)
app.add_typer(submit, name="submit")
app.add_typer(federate.app, name="federate")
app.command("import")(import_)
app.command()(configure)
app.command()(doctor)
app.command()(benchmark)


def main() -> None:
    try:
        app()
    except (CrswinError, OSError) as error:
        messages.print(f"Error: {error}", style="red")
        sys.exit(1)
