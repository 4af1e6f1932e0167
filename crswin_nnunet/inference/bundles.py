"""The two forms of a model on disk, our bundle and nnU-Net's results folder, and a bundle's manifest. No torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from crswin_nnunet.brats.datasets import DATASET_JSON
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import checksum, read_json

CHECKPOINT = "checkpoint_final.pth"
PLANS_JSON = "plans.json"
MANIFEST = "bundle.json"
_VERSION = 1


class Manifest(BaseModel):
    """What nnU-Net keeps in its checkpoints, and the SHA-256 of each file that prediction rests on."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal["crswin-bundle"] = "crswin-bundle"
    version: int = _VERSION
    crswin: str  # the release that wrote it
    trainer: str
    configuration: str
    mirror_axes: tuple[int, ...]
    checksums: dict[str, str]

    def verify(self, folder: Path, name: str) -> Path:
        """The path of a file of the bundle, once it is known to be the one that was exported."""
        if checksum(folder / name) != self.checksums.get(name):
            raise CrswinError(
                f"{folder / name} does not have the checksum in {MANIFEST}: it is damaged or was changed. "
                "Copy or export the bundle again."
            )
        return folder / name


def read_manifest(folder: Path) -> Manifest | None:
    """None for a results folder."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    content = read_json(path)
    if isinstance(content, dict) and content.get("version", _VERSION) != _VERSION:
        raise CrswinError(f"{path} has format {content['version']!r}, and this crswin reads {_VERSION}. Upgrade it.")
    try:
        return Manifest.model_validate(content)
    except ValidationError:
        raise CrswinError(f"{path} is damaged. Copy or export the bundle again.") from None


def weights_name(fold: str) -> str:
    """A fold's file in a bundle."""
    return f"fold_{fold}.safetensors"


def trained_folds(folder: Path) -> list[str]:
    """The finished folds of a results folder, or those that a bundle was exported with."""
    if manifest := read_manifest(folder):  # a lost file must not shrink the ensemble unnoticed
        names = [name.removesuffix(".safetensors") for name in manifest.checksums if name.endswith(".safetensors")]
    else:
        names = [path.parent.name for path in folder.glob(f"fold_*/{CHECKPOINT}")]
    folds = (name.removeprefix("fold_") for name in names)
    return sorted(fold for fold in folds if fold.isdecimal() or fold == "all")


def choose_folds(folder: Path, wanted: Sequence[int | str] | None) -> list[str]:
    """The ``wanted`` folds, or every numbered one, or else the fold ``all``."""
    trained = trained_folds(folder)
    if not (trained and (folder / PLANS_JSON).is_file() and (folder / DATASET_JSON).is_file()):
        inner = folder / "model"
        raise CrswinError(
            f"{folder} is not a trained model: it needs {PLANS_JSON}, {DATASET_JSON}, and {MANIFEST} or "
            f"fold_N/{CHECKPOINT}. Name "
            + (f"{inner}." if inner.is_dir() else "a bundle, a run's model folder, or a TRAINER__PLANS__CONFIGURATION.")
        )
    folds = sorted(set(map(str, wanted))) if wanted else [fold for fold in trained if fold != "all"] or trained
    if missing := [fold for fold in folds if fold not in trained]:
        raise CrswinError(f"{folder} has no finished fold {missing[0]}. Choose from: {', '.join(trained)}.")
    return folds
