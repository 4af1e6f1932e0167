"""Changes the settings in a plans file."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nnunetv2.paths import nnUNet_preprocessed
from pydantic import PositiveInt

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json, write_json
from crswin_nnunet.plans.presets import NNUNET_FAST, PRESETS
from crswin_nnunet.plans.resolve import (
    configuration_of,
    planned_architecture,
    resolve_recipe,
    resolve_unet,
    run_settings,
)
from crswin_nnunet.plans.settings import KEY, Settings, merged


class _Sizes(Settings):
    """Two of nnU-Net's own keys, which can be set like ours."""

    batch_size: PositiveInt
    patch_size: list[PositiveInt]


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn ``a.b=VALUE`` texts into nested settings. A value is JSON or, failing that, a word."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise CrswinError(f"{assignment!r} is not of the form KEY=VALUE. An example is --set epochs=100.")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        for name in reversed(key.strip().split(".")):
            value = {name: value}
        settings = merged(settings, value)
    return settings


def find_plans_file(dataset: str, plans_name: str) -> Path:
    """The plans of a dataset under ``nnUNet_preprocessed``, unless ``dataset`` is a plans file itself."""
    if dataset.endswith(".json"):
        return Path(dataset)
    if not nnUNet_preprocessed.is_set():
        raise CrswinError("nnUNet_preprocessed is not set. Set it, or name the plans file instead of the dataset.")
    root = Path(nnUNet_preprocessed)
    folders = list(root.glob(f"Dataset{int(dataset):03d}_*")) if dataset.isdecimal() else [root / dataset]
    if len(folders) != 1 or not folders[0].is_dir():
        raise CrswinError(f"{root} has no single dataset {dataset}. Run nnUNetv2_plan_and_preprocess for it first.")
    if not (file := folders[0] / f"{plans_name}.json").is_file():
        others = ", ".join(path.stem for path in sorted(folders[0].glob("*Plans*.json"))) or "none"
        raise CrswinError(f"{file} does not exist. Name other plans with -p; this dataset has: {others}.")
    return file


def check_early(settings: Mapping[str, Any], dimensions: int) -> None:
    """Try ``settings`` on a stand-in, before minutes are spent on making the real plans."""
    sizes = {"batch_size": 2, "patch_size": [128] * dimensions, "spacing": [1] * dimensions}
    configured(
        {"configurations": {"the plans": sizes | {"architecture": {"network_class_name": ""}}}}, "the plans", settings
    )


def configured(plans: Mapping[str, Any], name: str, settings: Mapping[str, Any], reset: bool = False) -> dict[str, Any]:
    """A copy of ``plans`` in which configuration ``name`` has ``settings``, checked as a trainer would check them."""
    current = configuration_of(plans, name)
    sizes = _Sizes.parse({key: settings.get(key, current[key]) for key in _Sizes.model_fields}).model_dump()
    if len(sizes["patch_size"]) != len(current["spacing"]):
        raise CrswinError(f"patch_size needs {len(current['spacing'])} values in {name}; got {sizes['patch_size']}.")
    ours = {key: value for key, value in settings.items() if key not in sizes}
    changes = {key: value for key, value in sizes.items() if key in settings}
    changes[KEY] = merged({} if reset else current.get(KEY, {}), ours)
    _check_settings(plans, current | changes)
    return {**plans, "configurations": plans["configurations"] | {name: plans["configurations"][name] | changes}}


def _check_settings(plans: Mapping[str, Any], configuration: Mapping[str, Any]) -> None:
    run_settings(configuration)
    for preset in PRESETS:
        if preset.key in configuration.get(KEY, {}):
            resolve_recipe(preset, configuration, planned_architecture(preset, plans, configuration))
    if NNUNET_FAST.key in configuration.get(KEY, {}):
        resolve_unet(configuration)


def configure(plans_file: Path, configuration: str, settings: Mapping[str, Any], reset: bool = False) -> dict[str, Any]:
    """Write ``settings`` into one configuration of a plans file, and return all that is now set there."""
    plans = configured(read_json(plans_file), configuration, settings, reset)
    if settings or reset:
        write_json(plans_file, plans)
    result = configuration_of(plans, configuration)
    return {key: result[key] for key in _Sizes.model_fields} | result[KEY]
