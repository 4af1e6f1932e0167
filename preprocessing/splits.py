"""Cross-validation folds that keep all scans of a patient together."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

from crswin_nnunet.brats.editions import patient_of

SPLITS_JSON = "splits_final.json"
FOLDS = 5


def split_by_patient(case_names: Iterable[str]) -> list[dict[str, list[str]]]:
    """The content of ``splits_final.json``: five folds of even size, or one for each of fewer patients.

    The single fold of a single patient validates on its training cases, since nnU-Net needs some to validate on.
    """
    names = sorted(case_names)
    cases_of: dict[str, list[str]] = defaultdict(list)
    for name in names:
        cases_of[patient_of(name)].append(name)
    if len(cases_of) == 1:
        return [{"train": names, "val": names}]
    folds: list[set[str]] = [set() for _ in range(min(FOLDS, len(cases_of)))]
    # Names sort by hospital, so a hash shuffles them: the same way on every machine and version of NumPy.
    for patient in sorted(cases_of, key=lambda patient: (-len(cases_of[patient]), _hash(patient))):
        min(folds, key=len).update(cases_of[patient])
    return [{"train": [name for name in names if name not in fold], "val": sorted(fold)} for fold in folds]


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
