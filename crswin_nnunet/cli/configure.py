"""``crswin configure``."""

import json
from typing import Annotated

import typer

from crswin_nnunet.cli import options
from crswin_nnunet.cli.display import console


def configure(
    dataset: Annotated[
        str, typer.Argument(metavar="DATASET", help="An nnU-Net dataset's ID or name, or a plans file.")
    ],
    assignments: options.Assignments = None,
    plans: Annotated[str, typer.Option("--plans", "-p", help="The plans, as for nnUNetv2_train.")] = "nnUNetPlans",
    configuration: Annotated[str, typer.Option("--configuration", "-c", help="The one to change.")] = "3d_fullres",
    reset: Annotated[bool, typer.Option("--reset", help="First remove all earlier crswin settings.")] = False,
) -> None:
    """Write settings into a plans file for nnUNetv2_train, and show those that it has."""
    from crswin_nnunet.plans import configure as settings

    file = settings.find_plans_file(dataset, plans)
    result = settings.configure(file, configuration, settings.parse_assignments(assignments or []), reset)
    console.print(f"{file}, {configuration}:\n{json.dumps(result, indent=2)}")
