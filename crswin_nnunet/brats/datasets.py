"""Translates between nnU-Net's ``dataset.json`` and our conventions and sequence names."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from crswin_nnunet.brats.editions import CONVENTIONS, SEQUENCE_OF_SPELLING, Convention
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json

DATASET_JSON = "dataset.json"

_CHANNEL_NAMES = {"t1": "T1", "t1ce": "T1ce", "t2": "T2", "flair": "Flair"}  # As nnU-Net's own converter has them.
# Matched against a label's name in lower case, without separators and the word "tumour".
_REGION_PATTERNS = {
    "WT": "wt|whole",
    "TC": "tc|core",
    "ET": "et|(gd)?enhancing(tissue)?",
    "NETC": "netc?|ncr(net)?|(necrosis|necrotic|nonenhancing|and)+(core)?",
    "ED": "ed|snfh|(peritumou?ral)?o?edema|surroundingnonenhancingflairhyperintensity",
    "CC": "cc|cyst|cysticcomponent",
    "RC": "rc|(resection)?cavity",
    "GTV": "gtv|grossvolume",
}


def describe_dataset(convention: Convention, sequences: Sequence[str], cases: int) -> dict[str, Any]:
    """The ``dataset.json`` of a region-based dataset whose predictions come out in ``convention``."""
    regions = {name: list(values) if len(values) > 1 else values[0] for name, values in convention.regions.items()}
    return {
        "channel_names": {str(index): _CHANNEL_NAMES[sequence] for index, sequence in enumerate(sequences)},
        "labels": {"background": 0, **regions},
        **({"regions_class_order": list(convention.painted_values)} if len(regions) > 1 else {}),
        "numTraining": cases,
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "SimpleITKIOWithReorient",
    }


def read_dataset_json(path: Path) -> dict[str, Any]:
    content = read_json(path)
    try:
        is_dataset = bool(_named_values(content["labels"]) and _channels(content))
    except (AttributeError, KeyError, TypeError, ValueError):
        is_dataset = False
    if not is_dataset:
        raise CrswinError(f'{path} lacks the "labels" and numbered "channel_names" of a dataset. Mend or remove it.')
    return content


def sequences_of_dataset(dataset_json: Mapping[str, Any]) -> tuple[str, ...]:
    """Our sequence name for each channel, in channel order. A channel that we do not know keeps its own name."""
    names = [SEQUENCE_OF_SPELLING.get(_plain(name), name) for name in _channels(dataset_json)]
    # nnU-Net lets channels share a name, such as "zscore".
    return tuple(f"{name}_{index:04d}" if names.count(name) > 1 else name for index, name in enumerate(names))


def convention_of_dataset(dataset_json: Mapping[str, Any]) -> Convention | None:
    """The one convention that the names and values of the labels fit, or None.

    It is also None if ``regions_class_order`` paints predictions with other values than the references have.
    """
    named = _named_values(dataset_json["labels"])
    regions = [(_region_of(name), values) for name, values in named.items()]
    all_values = {value for values in named.values() for value in values}
    fitting = [
        convention
        for convention in CONVENTIONS.values()
        if all_values == set(convention.values)
        and all(region and convention.values_of(region) == values for region, values in regions)
        and _painting_restores_labels(list(named.values()), dataset_json.get("regions_class_order"))
    ]
    return fitting[0] if len(fitting) == 1 else None


def _channels(dataset_json: Mapping[str, Any]) -> list[str]:
    channels = dataset_json.get("channel_names", dataset_json.get("modality"))
    if not isinstance(channels, Mapping):
        return []
    by_index = {int(key): str(name) for key, name in channels.items() if str(key).isdecimal()}
    return [by_index[index] for index in sorted(by_index)] if set(by_index) == set(range(len(channels))) else []


def _named_values(labels: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    if "background" not in labels and "0" in labels:  # The Decathlon maps values to names.
        labels = {name: value for value, name in labels.items()}
    named = {
        name: tuple(sorted(map(int, values if isinstance(values, list | tuple) else [values])))
        for name, values in labels.items()
    }
    return {name: values for name, values in named.items() if name != "ignore" and values != (0,)}


def _region_of(label_name: str) -> str | None:
    plain = re.sub("tumou?r(?!al)", "", _plain(label_name))
    return next((region for region, pattern in _REGION_PATTERNS.items() if re.fullmatch(pattern, plain)), None)


def _painting_restores_labels(regions: Sequence[tuple[int, ...]], painted: Sequence[int] | None) -> bool:
    if all(len(values) == 1 for values in regions):  # nnU-Net then trains on plain labels and paints nothing.
        return True
    last_paint = {value: paint for values, paint in zip(regions, painted or (), strict=False) for value in values}
    return all(last_paint.get(value) == value for values in regions for value in values)


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())
