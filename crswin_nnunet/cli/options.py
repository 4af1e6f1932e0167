"""Options that several commands share."""

from typing import Annotated

import typer

Device = Annotated[str | None, typer.Option(help="cpu, cuda or mps. The default is cuda where there is one.")]
Network = Annotated[str | None, typer.Option(help="cr-swin2-vt (the default), dense-unet, nnunet-fast or nnunet.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting, such as cr_swin2_vt.vat.weight=0. May be repeated."),
]
Folds = Annotated[
    list[str] | None, typer.Option(metavar="N ...", help="The default is every numbered fold, or else the fold all.")
]
