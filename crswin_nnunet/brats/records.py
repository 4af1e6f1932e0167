"""The record in a folder of predictions that says which label convention each mask has."""

from collections.abc import Mapping
from pathlib import Path

from crswin_nnunet.brats.editions import CONVENTIONS, Convention
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json, write_json

RECORD_NAME = "crswin_labels.json"
_VERSION = 1


def write_label_record(folder: Path, conventions: Mapping[str, Convention]) -> None:
    """Replace the record of ``folder`` with these conventions, keyed by case name."""
    labels = {case: conventions[case].name for case in sorted(conventions)}
    write_json(folder / RECORD_NAME, {"version": _VERSION, "labels": labels})


def read_label_record(folder: Path) -> dict[str, Convention]:
    """Conventions by case name. Empty if ``folder`` has no record."""
    path = folder / RECORD_NAME
    if not path.exists():
        return {}
    record = read_json(path)
    try:
        if record["version"] != _VERSION:
            raise CrswinError(f"{path} has format {record['version']}, and this crswin reads {_VERSION}. Upgrade it.")
        return {case: CONVENTIONS[name] for case, name in record["labels"].items()}
    except (AttributeError, KeyError, TypeError):
        raise CrswinError(f"{path} is damaged. Predict again, or delete it and pass --labels.") from None
