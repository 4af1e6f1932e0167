"""A site's own cases: imported, summarised, split, and preprocessed by the shared plan."""

import shutil
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from crswin_nnunet.brats.datasets import DATASET_JSON, read_dataset_json
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.fingerprints import summarise
from crswin_nnunet.federated.messages import Description, Refusal, Task
from crswin_nnunet.federated.settings import Fingerprint
from crswin_nnunet.plans.planners import data_identifier
from crswin_nnunet.plans.resolve import configuration_of
from crswin_nnunet.preprocessing.dataset_import import import_dataset
from crswin_nnunet.preprocessing.fingerprint import analyse_case
from crswin_nnunet.preprocessing.preprocessor import CRSwinPreprocessor
from crswin_nnunet.preprocessing.raw_cases import check_dataset, each_case, reader_of
from crswin_nnunet.preprocessing.raw_datasets import CaseFiles, case_files, data_signature, is_raw_dataset, splits_of

DATASET = "Dataset001_Federation"


class Split(NamedTuple):
    training: list[str]
    validation: list[str]


class LocalData:
    """``source`` is a BraTS download or an nnU-Net raw dataset. It is never changed."""

    def __init__(self, source: Path, work: Path, labels: str | None = None) -> None:
        self.source, self.work, self.labels = source, work, labels

    @cached_property
    def root(self) -> Path:
        """The folder of nnU-Net's trees. It is emptied when the cases have changed."""
        root, signature = self.work / "nnunet", f"{data_signature(self.source)}, labels {self.labels}"
        if not (record := root / "source.txt").exists() or record.read_text() != signature:
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir(parents=True)
            record.write_text(signature)
        return root

    @cached_property
    def raw(self) -> Path:
        if is_raw_dataset(self.source):
            if not (checked := self.root / "checked").exists():
                check_dataset(self.source, read_dataset_json(self.source / DATASET_JSON), self.labels)
                checked.touch()
            return self.source
        if not (raw := self.root / "nnUNet_raw" / DATASET).exists():
            import_dataset(self.source, raw, self.labels)
        return raw

    @cached_property
    def dataset_json(self) -> dict[str, Any]:
        return read_dataset_json(self.raw / DATASET_JSON)

    @cached_property
    def cases(self) -> dict[str, CaseFiles]:
        return case_files(self.raw, self.dataset_json)

    @cached_property
    def description(self) -> Description:
        listed = {name: value for name, value in self.dataset_json.items() if name in Description.model_fields}
        return Description.model_validate(
            listed | {"overwrite_image_reader_writer": reader_of(self.dataset_json, self.cases).__name__}
        )

    def fingerprint(self) -> Fingerprint:
        reader = reader_of(self.dataset_json, self.cases)
        return summarise(each_case(lambda _, images, label: analyse_case(images, label, reader), self.cases))

    def split(self, fold: str) -> Split:
        """A site with too few patients to have this fold trains on all of them, and does not validate."""
        splits = splits_of(self.raw, self.cases)
        if fold == "all" or int(fold) >= len(splits):
            return Split(list(self.cases), [])
        training, validation = (splits[int(fold)][part] for part in ("train", "val"))
        if unknown := sorted({*training, *validation} - self.cases.keys()):
            raise CrswinError(f"The splits in {self.raw} name cases that are not there: {', '.join(unknown)}.")
        return Split(training, sorted(set(validation) - set(training)))

    def prepare(self, task: Task) -> dict[str, Any]:
        """Preprocess unless it is done, and return the task's plans with names of the site's own for all folders."""
        if difference := self.description.difference(task.description):
            raise Refusal(f"its {difference} are not those of the federation")
        configuration = configuration_of(task.plans, task.configuration)
        configuration["data_identifier"] = data_identifier(task.plans, configuration)
        plans = deepcopy(task.plans) | {"dataset_name": DATASET, "plans_name": "Plans"}
        plans["configurations"] = {task.configuration: configuration}
        if not ((folder := self.root / "nnUNet_preprocessed" / DATASET) / configuration["data_identifier"]).exists():
            CRSwinPreprocessor(False).write(
                self.cases, folder, PlansManager(plans), task.configuration, self.dataset_json
            )
        return plans
