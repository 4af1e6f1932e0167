"""The parts of plans and ``dataset.json`` that a bundle may carry. No torch.

Only known keys pass. Others may hold case ids, paths and names: ``dataset`` lists every training file, for one.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from crswin_nnunet.inference.allowed import resolve_configuration

_DATASET_KEYS = "channel_names labels regions_class_order numTraining file_ending overwrite_image_reader_writer"
_PLANS_KEYS = """plans_name original_median_spacing_after_transp original_median_shape_after_transp image_reader_writer
    transpose_forward transpose_backward experiment_planner_used label_manager
    foreground_intensity_properties_per_channel"""
_CONFIGURATION_KEYS = """data_identifier preprocessor_name batch_size patch_size median_image_size_in_voxels spacing
    normalization_schemes use_mask_for_norm resampling_fn_data resampling_fn_data_kwargs resampling_fn_seg
    resampling_fn_seg_kwargs resampling_fn_probabilities resampling_fn_probabilities_kwargs architecture batch_dice"""
_SETTINGS = "crswin"


def public_dataset_json(dataset_json: Mapping[str, Any]) -> dict[str, Any]:
    channels = {"channel_names": dataset_json.get("modality")}  # its name in the first releases of nnU-Net v2
    return channels | _picked(dataset_json, _DATASET_KEYS.split())


def public_plans(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The plans with only the configuration ``name``. They keep the networks' recipes, for fine-tuning."""
    configuration = resolve_configuration(plans, name)
    kept = _picked(configuration, _CONFIGURATION_KEYS.split())
    recipes = {key: value for key, value in configuration.get(_SETTINGS, {}).items() if isinstance(value, Mapping)}
    if recipes:  # "pretrained" may be a path, and trained weights have no more use for it
        kept[_SETTINGS] = {
            key: {setting: None if setting == "pretrained" else value for setting, value in recipe.items()}
            for key, recipe in recipes.items()
        }
    return {"dataset_name": "Dataset000_Bundle", **_picked(plans, _PLANS_KEYS.split()), "configurations": {name: kept}}


def _picked(content: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: content[key] for key in keys if key in content}
