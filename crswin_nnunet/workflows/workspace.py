"""The folder of one run: nnU-Net's three trees, the model, the validation masks and a record of what it is for."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crswin_nnunet.brats.cases import RUN_JSON, VALIDATION_DIRECTORY
from crswin_nnunet.environment import environment, nnunet_variables
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import locked, read_json, require_outside, write_json
from crswin_nnunet.preprocessing.raw_datasets import data_signature

DATASET = "Dataset001_Run"
_VERSION = 1


@dataclass(frozen=True)
class Workspace:
    folder: Path

    @classmethod
    def around(cls, folder: Path) -> "Workspace | None":
        """The run that ``folder`` is, or is the model of."""
        runs = [cls(folder), *([cls(folder.resolve().parent)] if folder.resolve().name == "model" else [])]
        return next((run for run in runs if run._record.is_file()), None)

    @property
    def raw(self) -> Path:
        return self.folder / "nnunet" / "nnUNet_raw" / DATASET

    @property
    def preprocessed(self) -> Path:
        return self.folder / "nnunet" / "nnUNet_preprocessed" / DATASET

    @property
    def results(self) -> Path:
        return self.folder / "nnunet" / "nnUNet_results" / DATASET

    @property
    def planned(self) -> Path:
        return self.preprocessed / ".planned"

    @property
    def notes(self) -> Path:
        return self.folder / "nnunet" / "import_notes.json"

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def validation(self) -> Path:
        return self.folder / VALIDATION_DIRECTORY

    @property
    def validation_masks(self) -> list[Path]:
        return sorted(self.validation.glob("[!.]*.nii.gz"))

    @property
    def tuning(self) -> Path:
        return self.folder / "tuning"

    @property
    def log(self) -> Path:
        return self.folder / "nnunet.log"

    @property
    def _record(self) -> Path:
        return self.folder / RUN_JSON

    @contextlib.contextmanager
    def opened(self, source: Path, identity: dict[str, Any]) -> Iterator[None]:
        """Claim the folder for the run of this ``identity``. Inside, nnU-Net works here and prints to the log."""
        require_outside(self.folder, source)
        data = data_signature(source)
        if not self._record.exists() and any(entry != source for entry in self.folder.glob("[!.]*")):
            raise CrswinError(f"{self.folder} is not empty and is not a crswin run. Choose a new folder.")
        with locked(self.folder):
            self._claim({"version": _VERSION, "data": data, **identity})
            log = self.log.open("a", buffering=1, encoding="utf-8")
            with log, contextlib.redirect_stdout(log), environment(nnunet_variables(self.folder / "nnunet")):
                yield

    def _claim(self, record: dict[str, Any]) -> None:
        from crswin_nnunet.plans.settings import differences  # It imports torch, which tuning a run does without.

        # Each part binds only once work rests on it, so that a command that failed early can be corrected.
        binding = record if self.model.exists() or self.planned.exists() else {}
        binding = binding or {key: record[key] for key in ("version", "data", "labels") if self.raw.exists()}
        if binding and (changed := differences(binding, read_json(self._record))):
            raise CrswinError(
                f"{self.folder} holds another run: now {'; '.join(changed)}. "
                "Repeat the first command to continue it, or choose a new folder."
            )
        if self.model.exists() and not self.results.exists():
            raise CrswinError(
                f"{self.results} is gone, and training anew would replace {self.model}. Choose a new folder."
            )
        write_json(self._record, record)
