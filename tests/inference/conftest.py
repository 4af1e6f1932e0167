import functools
import itertools
import json

import pytest
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from crswin_nnunet.brats.datasets import describe_dataset
from crswin_nnunet.brats.editions import CONVENTIONS, SEQUENCES
from crswin_nnunet.inference.outputs import Outputs
from crswin_nnunet.preprocessing.phantoms import write_phantoms

TRAINERS = {
    "unet": "nnUNetTrainer",
    "cr-swin2-vt": "nnUNetTrainerCRSwin2VT",
    "dense-unet": "nnUNetTrainerDoubleAttentionDenseUNet",
}


def architecture(network, axes, tiny, norm):
    if network == "unet":
        layers = {"conv_op": f"torch.nn.modules.conv.Conv{axes}d", "norm_op": f"torch.nn.{norm}{axes}d"}
        layers |= {"nonlin": "torch.nn.LeakyReLU", "dropout_op": None}
        sizes = {"n_stages": 2, "features_per_stage": [4, 8], "n_conv_per_stage": 1, "n_conv_per_stage_decoder": 1}
        sizes |= {"kernel_sizes": 3, "strides": [[1] * axes, [2] * axes], "norm_op_kwargs": {"affine": True}}
        name, arguments = "dynamic_network_architectures.architectures.unet.PlainConvUNet", layers | sizes
        return {"network_class_name": name, "arch_kwargs": arguments, "_kw_requires_import": list(layers)}
    dense = {"strides": [[2] * axes] * 3, "stem_width": 8, "stem_kernel": 3, "dense_layers": [1], "growth": 4}
    dense |= {"transition_widths": [8], "decoder_widths": [8, 8], "head_width": 4, "mixer_kernels": [1, 3]}
    name, settings = ("DoubleAttentionDenseUNet", dense)
    if network == "cr-swin2-vt":
        name, settings = "CRSwin2VT", tiny["cr_swin2_vt"]["architecture"] | {"window": [2, 2, 2]}
    arguments = {"settings": settings}
    return {"network_class_name": f"crswin_nnunet.networks.{name}", "arch_kwargs": arguments, "_kw_requires_import": []}


def plans_with(entry, patch, spacing, reader, transpose):
    configuration = {"patch_size": patch, "spacing": spacing[-len(patch) :], "architecture": entry}
    configuration |= {"preprocessor_name": "DefaultPreprocessor", "use_mask_for_norm": [True, True, True, False]}
    configuration["normalization_schemes"] = ["ZScoreNormalization", "Percentile1To99Normalization"] * 2
    for use, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        options = {"is_seg": use == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration |= {f"resampling_fn_{use}": "resample_data_or_seg_to_shape"}
        configuration |= {f"resampling_fn_{use}_kwargs": options}
    return {
        "dataset_name": "Dataset001_Test",
        "plans_name": "plans",
        "original_median_shape_after_transp": [18, 21, 24],
        "original_median_spacing_after_transp": [1, 1, 1],
        "image_reader_writer": reader,
        "label_manager": "LabelManager",
        "transpose_forward": transpose,
        "transpose_backward": [transpose.index(axis) for axis in range(3)],
        "foreground_intensity_properties_per_channel": {str(channel): {} for channel in range(4)},
        "configurations": {"parent": configuration, "child": {"inherits_from": "parent"}},
    }


@pytest.fixture
def make_model(tmp_path, tiny):
    """Writes a results folder of a small network with random weights, whose masks hold every label."""
    numbers = itertools.count()

    def make(
        network="unet",
        *,
        patch=(16, 16, 16),
        spacing=(1, 1, 1),
        reader="SimpleITKIOWithReorient",
        transpose=(0, 1, 2),
        convention="2023",
        softmax=False,
        folds=(0,),
        trainer=None,
        mirror_axes=(0, 1),
    ):
        number, dataset_json = next(numbers), describe_dataset(CONVENTIONS[convention], SEQUENCES, 5)
        if softmax:
            dataset_json["labels"] = {"background": 0, **CONVENTIONS[convention].tissues}
        folder, planned = tmp_path / f"model{number}", functools.partial(architecture, network, len(patch), tiny)
        folder.mkdir()
        plans = plans_with(planned("InstanceNorm"), patch, spacing, reader, transpose)
        (folder / "plans.json").write_text(json.dumps(plans))
        (folder / "dataset.json").write_text(json.dumps(dataset_json))
        built = planned("BatchNorm" if trainer == "nnUNetTrainerBN" else "InstanceNorm")
        torch.manual_seed(number)
        for fold in folds:
            weights = get_network_from_plans(*built.values(), 4, len(Outputs.of(dataset_json).values)).state_dict()
            checkpoint = {"network_weights": weights, "trainer_name": trainer or TRAINERS[network]}
            checkpoint |= {"init_args": {"configuration": "child"}, "inference_allowed_mirroring_axes": mirror_axes}
            (folder / f"fold_{fold}").mkdir()
            torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
        return folder

    return make


@pytest.fixture
def make_cases(tmp_path):
    """Writes small phantoms into ``in``, and returns their folders."""
    return lambda count=1, **options: write_phantoms(tmp_path / "in", count, (20, 24, 28), **options)
