"""Post-processing in a model's folder, bound to the weights that it was tuned on."""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json, write_json
from crswin_nnunet.inference.bundles import CHECKPOINT, checksum, weights_name
from crswin_nnunet.inference.postprocessing import Postprocessing

POSTPROCESSING_JSON = "crswin_postprocessing.json"  # nnU-Net has a postprocessing.json of its own
_WEIGHTS = (f"fold_*/{CHECKPOINT}", weights_name("*"))


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid")

    settings: Postprocessing
    weights: dict[str, str]  # SHA-256 by file


class Stored(NamedTuple):
    settings: Postprocessing
    warning: str | None = None  # why the folder's settings are not used


def weight_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _WEIGHTS for path in folder.glob(pattern))


def weight_digests(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): checksum(path) for path in weight_files(folder)}


def write_postprocessing(folder: Path, settings: Postprocessing) -> None:
    """Store ``settings`` for the weights that ``folder``, a results folder or a bundle, holds now."""
    write_json(folder / POSTPROCESSING_JSON, _Record(settings=settings, weights=weight_digests(folder)).model_dump())


def read_postprocessing(folder: Path) -> Stored:
    """The settings of a model. They are the default if it has none, or if its weights have changed since."""
    path = folder / POSTPROCESSING_JSON
    if not path.exists():
        return Stored(Postprocessing())
    try:
        record = _Record.model_validate(read_json(path))
    except ValidationError as error:
        problem = error.errors()[0]
        raise CrswinError(
            f"{path} is damaged, or from a newer crswin: {'.'.join(map(str, problem['loc']))}: {problem['msg']}. "
            "Upgrade crswin, or run crswin tune again."
        ) from None
    if record.weights != weight_digests(folder):
        return Stored(Postprocessing(), f"{path} was tuned on other weights and is not used. Run crswin tune again.")
    return Stored(record.settings)
