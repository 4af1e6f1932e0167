"""From plans to the complete settings of one trainer.

An architecture is the first of these that exists: the one stored with trained folds, the one that the preset's planner
wrote, the preset's own fitted to the patch. Explicit settings go on top, but may not contradict a stored one.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json
from crswin_nnunet.networks.settings import as_settings
from crswin_nnunet.plans.presets import NNUNET_FAST, PRESETS, RECIPE_PRESETS, Preset
from crswin_nnunet.plans.settings import KEY, Recipe, RunSettings, differences, merged

# Trained weights are only right for the input that these keys describe.
_INPUT_KEYS = ("patch_size", "spacing", "normalization_schemes", "use_mask_for_norm")
_GLOBAL_INPUT_KEYS = ("transpose_forward", "image_reader_writer")
_UNET_STAGE_KEYS = ("kernel_sizes", "strides", "n_conv_per_stage", "n_blocks_per_stage")


def configuration_of(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A copy of a configuration, with what it inherits."""
    if name not in plans["configurations"]:
        available = ", ".join(plans["configurations"])
        raise CrswinError(f"{plans['plans_name']} has no configuration {name!r}. Choose from: {available}.")
    return PlansManager(dict(plans)).get_configuration(name).configuration


def run_settings(configuration: Mapping[str, Any]) -> RunSettings:
    networks = {preset.key for preset in RECIPE_PRESETS}
    return RunSettings.parse({key: value for key, value in configuration.get(KEY, {}).items() if key not in networks})


def architecture_entry(preset: Preset, architecture: Any) -> dict[str, Any]:
    """nnU-Net's ``architecture`` object, from which its own builder makes our network."""
    return {
        "network_class_name": preset.network_class_name,
        "arch_kwargs": {"settings": json.loads(json.dumps(asdict(architecture)))},
        "_kw_requires_import": [],
    }


def resolve_recipe(preset: Preset, configuration: Mapping[str, Any], base: Mapping[str, Any] | None = None) -> Recipe:
    """The preset's recipe under the explicit settings. ``base`` is an ``architecture`` object to start from."""
    patch_size = configuration["patch_size"]
    if len(patch_size) not in preset.dimensions:
        raise CrswinError(
            f"{preset.network} is a 3D network, but this configuration is {len(patch_size)}D (patch {patch_size}). "
            "Train it on 3d_fullres."
        )
    base = base or architecture_entry(preset, preset.recipe.architecture.fitted(patch_size, configuration["spacing"]))
    recipe = _parse_recipe(preset, configuration, base["arch_kwargs"]["settings"])
    if recipe.architecture.dimensions != len(patch_size):
        raise CrswinError(
            f"{preset.key}.architecture is {recipe.architecture.dimensions}D, the patch {patch_size} not."
        )
    return recipe


def _parse_recipe(preset: Preset, configuration: Mapping[str, Any], architecture: Mapping[str, Any]) -> Recipe:
    defaults = preset.recipe.model_dump() | {"architecture": architecture}
    explicit = configuration.get(KEY, {}).get(preset.key, {})
    return preset.recipe.parse(merged(defaults, explicit) if isinstance(explicit, Mapping) else explicit, preset.key)


def resolve_unet(configuration: Mapping[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """Return the recipe of ``nnUNetTrainerFast``, and the plans' ``architecture`` object with its changes."""
    recipe = _parse_recipe(NNUNET_FAST, configuration, {})
    entry = configuration["architecture"]
    features = recipe.architecture.features_per_stage
    if not (features and "n_stages" in entry.get("arch_kwargs", {})):
        return recipe, entry
    arguments = entry["arch_kwargs"]
    if len(features) > arguments["n_stages"]:
        raise CrswinError(
            f"{NNUNET_FAST.key}.architecture.features_per_stage has {len(features)} values, but the plans' U-Net has "
            f"{arguments['n_stages']} stages. Give at most that many."
        )
    changes = {key: arguments[key][: len(features)] for key in _UNET_STAGE_KEYS if isinstance(arguments.get(key), list)}
    if isinstance(decoder_depths := arguments["n_conv_per_stage_decoder"], list):  # deepest first
        changes["n_conv_per_stage_decoder"] = decoder_depths[1 - len(features) :]
    changes |= {"n_stages": len(features), "features_per_stage": features}
    return recipe, entry | {"arch_kwargs": arguments | changes}


def check_stock_network(plans: Mapping[str, Any], configuration: Mapping[str, Any]) -> None:
    """Raise ``CrswinError`` if ``configuration`` describes one of our networks instead of a U-Net."""
    network = configuration["architecture"]["network_class_name"]
    if any(network == preset.network_class_name for preset in PRESETS):
        raise CrswinError(f"{plans['plans_name']} describes {network}, not a U-Net. Use -p nnUNetPlans.")


def planned_architecture(preset: Preset, plans: Mapping[str, Any], configuration: Mapping[str, Any]) -> Any:
    """The plans' ``architecture`` object if it is meant for this preset, else None."""
    planner = plans.get("experiment_planner_used")
    for_another_preset = any(planner == other.planner_name for other in PRESETS if other is not preset)
    ours = configuration["architecture"]["network_class_name"] == preset.network_class_name
    return configuration["architecture"] if ours and not for_another_preset else None


def departures(preset: Preset, recipe: Recipe, configuration: Mapping[str, Any]) -> list[str]:
    """Where a run of a ``paper`` preset differs from the publication."""
    used = dict(configuration, normalization=", ".join(sorted(set(configuration["normalization_schemes"]))))
    found = differences({key: used[key] for key in preset.published}, preset.published)
    full_size = preset.recipe.architecture.fitted([128] * len(configuration["patch_size"]))
    published = preset.recipe.model_copy(update={"architecture": full_size})
    return found + differences(recipe.model_dump(mode="json"), published.model_dump(mode="json"))


@dataclass(frozen=True)
class StoredPlans:
    """The plans beside trained folds. All folds share that file, and nnU-Net overwrites it at each start."""

    folder: Path
    plans: dict[str, Any]
    configuration: dict[str, Any]

    @classmethod
    def find(cls, folder: Path, configuration_name: str) -> "StoredPlans | None":
        if not any(folder.glob("fold_*/checkpoint_*.pth")) or not (folder / "plans.json").is_file():
            return None
        plans = read_json(folder / "plans.json")
        configuration = configuration_of(plans, configuration_name)
        run_settings(configuration)  # refuses a format version that this release does not know
        entry = configuration["architecture"]
        if preset := next((p for p in PRESETS if p.network_class_name == entry["network_class_name"]), None):
            # A setting that came after this model takes its default, as it does when the network is built.
            whole = as_settings(type(preset.recipe.architecture), entry["arch_kwargs"]["settings"])
            entry["arch_kwargs"] |= architecture_entry(preset, whole)["arch_kwargs"]
        return cls(folder, plans, configuration)

    def refuse_contradictions(self, plans: Mapping[str, Any], configuration: Mapping[str, Any]) -> None:
        found = differences({key: plans[key] for key in _GLOBAL_INPUT_KEYS}, self.plans)
        found += differences({key: configuration[key] for key in _INPUT_KEYS}, self.configuration)
        found += differences(*(c["architecture"]["arch_kwargs"] for c in (configuration, self.configuration)))
        if found:
            raise CrswinError(
                f"The plans contradict the model that is already trained in {self.folder}: {'; '.join(found)}. "
                "Undo the change, train under another configuration name, or move that folder away."
            )
