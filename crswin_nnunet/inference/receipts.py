"""An output folder, and the receipts by which a later run knows its own masks there. No torch."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from crswin_nnunet.brats.editions import CONVENTIONS
from crswin_nnunet.brats.records import read_label_record, write_label_record
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.outputs import write_csv
from crswin_nnunet.files import checksum, digest, remove_partials, write_text

VOLUMES_CSV = "volumes.csv"


class Receipt(BaseModel):
    """Digests of what a mask was made of and of the mask itself, and what was found."""

    version: Literal[1] = 1
    models: str
    settings: str
    places: str  # of the scans' paths
    scans: str
    mask: str
    labels: str | None
    postprocessed: bool
    volumes_ml: dict[str, float]
    warnings: list[str]


def digest_of_places(paths: list[Path]) -> str:
    return digest(*map(os.path.abspath, paths))


def digest_of_scans(paths: list[Path]) -> str:
    return digest(*map(checksum, dict.fromkeys(paths)))


def mask_path(folder: Path, case_name: str) -> Path:
    return folder / f"{case_name}.nii.gz"


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    @property
    def _receipts(self) -> Path:
        return self.path / ".crswin"

    def mask(self, case: str) -> Path:
        return mask_path(self.path, case)

    def probabilities(self, case: str) -> Path:
        return self.path / "probabilities" / f"{case}.npz"

    def overlay(self, case: str) -> Path:
        return self.path / "overlays" / f"{case}.png"

    def files_of(self, case: str) -> list[Path]:
        return [self.mask(case), self.probabilities(case), self.overlay(case)]

    def open(self, overwrite: bool) -> None:
        """Clear what a killed run left. Call it while holding the folder's lock."""
        if (self.path / VOLUMES_CSV).exists() and not self._receipts.exists() and not overwrite:
            raise CrswinError(f"{self.path / VOLUMES_CSV} is not crswin's. Choose another folder, or use --overwrite.")
        for folder in (self._receipts, self.path / "probabilities", self.path / "overlays"):
            remove_partials(folder)

    def receipt(self, case: str) -> Receipt | None:
        """None unless the case's mask is there as we wrote it."""
        try:
            receipt = Receipt.model_validate_json((self._receipts / f"{case}.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        return receipt if self.mask(case).is_file() and checksum(self.mask(case)) == receipt.mask else None

    def receipts(self) -> Iterator[tuple[str, Receipt]]:
        for path in sorted(self._receipts.glob("[!.]*.json")):
            if receipt := self.receipt(path.stem):
                yield path.stem, receipt

    def has_written(self, case: str) -> bool:
        """Whether a run of ours has begun this case here."""
        return (self._receipts / f"{case}.json").exists()

    def write_receipt(self, case: str, receipt: Receipt) -> None:
        write_text(self._receipts / f"{case}.json", receipt.model_dump_json())

    def remove(self, case: str) -> None:
        for path in self.files_of(case):
            path.unlink(missing_ok=True)

    def record_labels(self, labels: Mapping[str, str | None]) -> None:
        """Note the convention of these cases beside those of the others."""
        others = {case: convention for case, convention in read_label_record(self.path).items() if case not in labels}
        write_label_record(self.path, others | {case: CONVENTIONS[name] for case, name in labels.items() if name})

    def write_volumes(self) -> None:
        """One row for each mask of ours in the folder, whichever run made it."""
        if not (receipts := dict(self.receipts())) and not self._receipts.exists():
            return
        regions = list(dict.fromkeys(region for receipt in receipts.values() for region in receipt.volumes_ml))
        rows = [
            [
                case,
                *(round(one.volumes_ml[region], 3) if region in one.volumes_ml else "" for region in regions),
                " ".join(one.warnings),
            ]
            for case, one in receipts.items()
        ]
        write_csv(self.path / VOLUMES_CSV, [["case", *(f"{region}_ml" for region in regions), "warnings"], *rows])
