"""The privacy options of ``crswin federate``. Their names are the fields of ``PrivacySettings`` and ``SitePolicy``."""

from pathlib import Path
from typing import Annotated

import typer

Dp = Annotated[
    str | None,
    typer.Option(help="patients (DP-SGD, the default with --epsilon) or updates (the paper's clipping and noising)."),
]
Epsilon = Annotated[float | None, typer.Option(help="Train with differential privacy, spending this much a patient.")]
Noise = Annotated[float | None, typer.Option(help="For --dp updates, instead of --epsilon: the noise in clip norms.")]
Delta = Annotated[float | None, typer.Option(help="The delta of --epsilon. The default is 1e-5.")]
Clip = Annotated[float | None, typer.Option(help="The norm that gradients or updates are cut to. The default is 1.")]
PatientsPerStep = Annotated[int | None, typer.Option(help="The mean batch of DP-SGD. The default is 8.")]
PublicSpacing = Annotated[
    float | None, typer.Option(metavar="MM", help="With DP, the voxel size to plan for. The default is 1.")
]
PublicShape = Annotated[
    tuple[int, int, int] | None,
    typer.Option(metavar="Z Y X", help="With DP, the cropped scan to plan for, in voxels. The default is a brain."),
]
SecureAggregation = Annotated[
    bool, typer.Option("--secure-aggregation", help="Encrypt the updates, so that the server sees only their sum.")
]

Budget = Annotated[
    float | None,
    typer.Option(
        metavar="EPSILON",
        help="What a patient may spend in all federations together. Federations without --epsilon are then refused.",
    ),
]
BudgetDelta = Annotated[float | None, typer.Option(help="The delta of --budget. The default is 1e-5.")]
Ledger = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="What each patient has spent. The default is ~/.local/state/crswin/ledger.sqlite."
    ),
]
MinSites = Annotated[
    int | None, typer.Option(metavar="N", help="Insist on secure aggregation, and decrypt no sum of fewer sites.")
]
