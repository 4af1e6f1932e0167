"""The classes and functions that somebody else's plans may name. No torch.

nnU-Net imports and calls whatever the plans name, so unchecked plans are code.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from crswin_nnunet.discovery import CLASSES
from crswin_nnunet.errors import CrswinError

BATCH_NORM_TRAINER = "nnUNetTrainerBN"
# nnU-Net's trainers that build the network of the plans. Each stores its mirror axes in its checkpoints.
_STOCK_TRAINERS = re.compile(
    r"nnUNet_Trainer_BS8|nnUNetTrainer("
    r"|_(1epoch|(5|10|20|50|100|250|500|750|2000|4000|8000)epochs|(250|2000|4000|8000)epochs_NoMirroring)"
    r"|_(DASegOrd0(_NoMirroring)?|noDummy2DDA|onlyMirror01(_1500ep|_DASegOrd0|_DA5)?|warmup)"
    r"|_probabilisticOversampling(_033|_010)?|Benchmark_5epochs(_noDataLoading)?"
    r"|DA5(ord0|Segord0|_10epochs)?|NoDA|NoMirroring|NoDeepSupervision|CosAnneal"
    r"|Adan(1en1|1en3|3en4|CosAnneal)?|(Vanilla)?Adam(1en3|3en4)?"
    r"|DiceLoss|DiceCELoss_noSmooth|Topk10Loss(LS01)?|DiceTopK10Loss|CELoss(_5epochs)?)"
)

_STOCK = "dynamic_network_architectures"
_NETWORKS = {
    "crswin_nnunet.networks.CRSwin2VT",
    "crswin_nnunet.networks.DoubleAttentionDenseUNet",
    *(f"{_STOCK}.architectures.unet.{name}" for name in ("PlainConvUNet", "ResidualEncoderUNet", "ResidualUNet")),
}
_TORCH_LAYERS = {
    "conv": "Conv2d Conv3d",
    "instancenorm": "InstanceNorm2d InstanceNorm3d",
    "batchnorm": "BatchNorm2d BatchNorm3d",
    "dropout": "Dropout Dropout2d Dropout3d",
    "activation": "LeakyReLU ReLU GELU ELU SiLU PReLU Mish",
}
_LAYERS = {
    None,
    *(f"{_STOCK}.building_blocks.residual.{name}" for name in ("BasicBlockD", "BottleneckD")),
    *(
        f"{package}.{name}"
        for module, names in _TORCH_LAYERS.items()
        for package in ("torch.nn", f"torch.nn.modules.{module}")
        for name in names.split()
    ),
}
# class name: its module
NORMALISATIONS = {
    f"{name}Normalization": "nnunetv2.preprocessing.normalization.default_normalization_schemes"
    for name in ("ZScore", "CT", "No", "RescaleTo01", "RGBTo01")
} | {name: module for name, (searched, module) in CLASSES.items() if searched.endswith(".normalization")}
_PREPROCESSORS = {"DefaultPreprocessor", "CRSwinPreprocessor"}
_RESAMPLINGS = {"resample_data_or_seg_to_shape", "resample_torch_fornnunet", "no_resampling_hack"}
# Every reader gives z, y, x arrays. class name: the orientation that it turns them to
READERS = {"SimpleITKIO": None, "NibabelIO": None, "SimpleITKIOWithReorient": "RAS", "NibabelIOWithReorient": "RAS"}
_FOLDER_NAME = re.compile(r"\w[\w .+-]*")
_OTHER_READERS = {"NaturalImage2DIO", "Tiff3DIO"}


def check_plans(
    plans: Mapping[str, Any], source: object, configuration: str | None = None, trainer: str | None = None
) -> None:
    """Refuse plans that name anything but our own and nnU-Net's classes and functions. Nothing is imported.

    ``source`` is what the error names. Without a ``configuration``, all are checked.
    """
    try:
        named = [("reader", plans["image_reader_writer"], READERS.keys() | _OTHER_READERS)]
        named.append(("label manager", plans.get("label_manager", "LabelManager"), {"LabelManager"}))
        for name in plans["configurations"] if configuration is None else [configuration]:
            resolved = resolve_configuration(plans, name)
            named += _names_in(resolved)
            # Preprocessing deletes the folder of this name.
            if not _FOLDER_NAME.fullmatch(folder := resolved.get("data_identifier", "none")):
                raise ValueError(f"the data_identifier {folder!r} is not a plain folder name")
        foreign = [(kind, name) for kind, name, allowed in named if name not in allowed]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CrswinError(f"{source} has damaged or incomplete plans ({error!r}). Get it again.") from None
    if trainer is not None and not _is_known_trainer(trainer):
        foreign.insert(0, ("trainer", trainer))
    if foreign:
        raise CrswinError(
            f"{source} names the {foreign[0][0]} {foreign[0][1]!r}, which is not on crswin's allow-list: crswin runs "
            "no code that comes with a model. If you trust the model and have that code, use nnUNetv2_predict."
        )


def resolve_configuration(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A configuration with what it inherits. nnU-Net's ``PlansManager`` does the same, but is slow to import."""
    configurations, lineage = plans["configurations"], [name]
    while parent := configurations[lineage[-1]].get("inherits_from"):
        if parent in lineage:
            raise ValueError(f"{parent} inherits from itself")
        lineage.append(parent)
    resolved = {key: value for ancestor in reversed(lineage) for key, value in configurations[ancestor].items()}
    resolved.pop("inherits_from", None)
    return resolved


def _names_in(configuration: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    architecture = configuration["architecture"]
    yield "network", architecture["network_class_name"], _NETWORKS
    for key in architecture["_kw_requires_import"]:
        yield "layer", architecture["arch_kwargs"][key], _LAYERS
    for scheme in configuration["normalization_schemes"]:
        yield "normalisation", scheme, NORMALISATIONS
    yield "preprocessor", configuration["preprocessor_name"], _PREPROCESSORS
    for use in ("data", "seg", "probabilities"):
        yield "resampling function", configuration[f"resampling_fn_{use}"], _RESAMPLINGS


def _is_known_trainer(name: str) -> bool:
    ours = name in CLASSES and CLASSES[name][0].endswith(".nnUNetTrainer")
    return ours or name == BATCH_NORM_TRAINER or bool(_STOCK_TRAINERS.fullmatch(name))
