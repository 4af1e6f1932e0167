"""Bundles, and what loading somebody else's model refuses."""

import importlib
import json
import os
import pkgutil
import socket
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from nnunetv2.training import nnUNetTrainer as stock_trainers
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.inference import Model, export, predict
from crswin_nnunet.inference.allowed import check_plans
from crswin_nnunet.inference.postprocessing import Postprocessing
from crswin_nnunet.inference.postprocessing_files import write_postprocessing

CHECKPOINT = "fold_0/checkpoint_final.pth"


def change_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def change_checkpoint(model, **entries):
    torch.save(torch.load(model / CHECKPOINT) | entries, model / CHECKPOINT)


def test_a_bundle_is_the_same_model_with_each_tensor_once(make_model, make_cases, tmp_path):
    model, settings = make_model(folds=(0, 1)), Postprocessing(thresholds={"WT": 0.6}, smallest_mm3={"ET": 5})
    write_postprocessing(model, settings)
    bundle = export(model, tmp_path / "bundle")
    assert Model(bundle).postprocessing == (settings, None)
    stored = safetensors.torch.load_file(bundle / "fold_1.safetensors")
    assert len(stored) == len(list(Model(model).networks[0].parameters())) < len(Model(model).weights(1))
    (case,) = make_cases()
    first, second = (predict(case, each, tmp_path / f"by-{each.name}").masks[case.name] for each in (model, bundle))
    assert first.read_bytes() == second.read_bytes()
    assert predict(case, bundle, first.parent).kept == [case.name]
    with pytest.raises(CrswinError, match="not an empty folder"):
        export(model, bundle)


def test_a_bundle_of_a_real_run_names_no_case_path_or_host(make_trainer, tmp_path):
    trainer = make_trainer("epochs=1")
    trainer.run_training()
    model, secret = Path(trainer.output_folder_base), f"{tmp_path}/Synthetic_000 on {socket.gethostname()}"
    with pytest.raises(Exception, match="numpy"):  # a checkpoint as nnU-Net writes it
        torch.load(model / CHECKPOINT, weights_only=True)
    change_json(model / "dataset.json", lambda content: content.update(dataset={secret: {}}, description=secret))
    recipe = lambda plans: plans["configurations"]["3d_fullres"]["crswin"]["cr_swin2_vt"]  # noqa: E731
    change_json(model / "plans.json", lambda plans: recipe(plans).update(pretrained=secret) or plans.update(by=secret))
    bundle = export(model, tmp_path / "bundle")
    for file in bundle.iterdir():
        assert not any(word.encode() in file.read_bytes() for word in (secret, str(tmp_path), "Synthetic")), file
    assert "CRSwin2VT" in (bundle / "README.md").read_text()
    for key, value in trainer.network.state_dict().items():
        assert torch.equal(Model(bundle).weights(0)[key], value)


@pytest.mark.parametrize("name", ["plans.json", "dataset.json", "fold_1.safetensors"])
def test_a_changed_or_incomplete_bundle_is_refused(make_model, tmp_path, name):
    bundle = export(make_model(folds=(0, 1)), tmp_path / "bundle")
    (bundle / name).write_bytes((bundle / name).read_bytes() + b" ")
    with pytest.raises(CrswinError, match=f"{name} does not have the checksum"):
        Model(bundle)
    (bundle / name).unlink()
    with pytest.raises(CrswinError, match=name):
        Model(bundle)
    change_json(bundle / "bundle.json", lambda manifest: manifest.update(version=2))
    with pytest.raises(CrswinError, match="Upgrade"):
        Model(bundle)


def test_a_checkpoint_runs_no_code(make_model, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    model = make_model()
    change_checkpoint(model, logging=MakesAFolder())
    with pytest.raises(CrswinError, match=r"mkdir.*could run"):
        Model(model)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "keys",
    [
        "image_reader_writer",
        "label_manager",
        *(f"configurations parent resampling_fn_{use}" for use in ("data", "seg", "probabilities")),
        "configurations parent preprocessor_name",
        "configurations parent normalization_schemes 2",
        "configurations parent architecture network_class_name",
        "configurations parent architecture arch_kwargs nonlin",
    ],
)
def test_every_name_in_the_plans_must_be_on_the_list(make_model, keys):
    def plant(content):
        *parents, last = keys.split()
        for key in parents:
            content = content[key]
        content[int(last) if last.isdecimal() else last] = "theirs.Thing"

    model = make_model()
    change_json(model / "plans.json", plant)
    with pytest.raises(CrswinError, match=r"'theirs\.Thing'.*nnUNetv2_predict"):
        Model(model)


def test_plans_cannot_name_a_folder_outside_their_dataset(make_model):
    model = make_model()
    change_json(model / "plans.json", lambda plans: plans["configurations"]["parent"].update(data_identifier="../x"))
    with pytest.raises(CrswinError, match="not a plain folder name"):
        Model(model)


def test_the_listed_trainers_are_the_stock_ones_whose_network_we_can_build(make_model):
    plans = json.loads((make_model() / "plans.json").read_text())
    for module in pkgutil.walk_packages(stock_trainers.__path__, f"{stock_trainers.__name__}."):
        for name, trainer in vars(importlib.import_module(module.name)).items():
            if not (isinstance(trainer, type) and issubclass(trainer, nnUNetTrainer)):
                continue
            if trainer.build_network_architecture is nnUNetTrainer.build_network_architecture or name.endswith("BN"):
                check_plans(plans, "model", trainer=name)
            else:
                with pytest.raises(CrswinError, match="nnUNetv2_predict"):
                    check_plans(plans, "model", trainer=name)
    with pytest.raises(CrswinError, match=r"trainer 'nnUNetTrainerTheirs'.*nnUNetv2_predict"):
        Model(make_model(trainer="nnUNetTrainerTheirs"))


def test_plans_from_before_nnunet_named_its_network_still_load(make_model):
    def make_old(plans):
        configuration = plans["configurations"]["parent"]
        del configuration["architecture"]
        configuration |= {"UNet_class_name": "PlainConvUNet", "UNet_base_num_features": 4, "unet_max_num_features": 8}
        configuration |= {"n_conv_per_stage_encoder": [1, 1], "n_conv_per_stage_decoder": [1], "num_pool_per_axis": []}
        configuration |= {"pool_op_kernel_sizes": [[1] * 3, [2] * 3], "conv_kernel_sizes": [[3] * 3] * 2}

    model = make_model()
    change_json(model / "plans.json", make_old)
    assert Model(model).configuration["architecture"]["arch_kwargs"]["features_per_stage"] == [4, 8]


def test_nan_weights_and_outputs_are_errors(make_model, make_cases, tmp_path):
    model = make_model()
    weights = torch.load(model / CHECKPOINT)["network_weights"]
    weights["decoder.seg_layers.0.weight"].fill_(3e38)
    change_checkpoint(model, network_weights=weights)
    assert "NaN or infinite outputs" in predict(make_cases()[0], model, tmp_path / "out").problems[0].message
    assert not list((tmp_path / "out").glob("*.nii.gz"))
    weights["decoder.seg_layers.0.weight"][0] = np.nan
    change_checkpoint(model, network_weights=weights)
    with pytest.raises(CrswinError, match="NaN or infinite weights"):
        Model(model)


def test_what_is_not_a_whole_model_is_named(make_model, tmp_path):
    model, cascade = make_model(), make_model()
    with pytest.raises(CrswinError, match="no finished fold 3"):
        Model(model, [3])
    with pytest.raises(CrswinError, match="not a trained model"):
        Model(tmp_path)
    change_json(cascade / "plans.json", lambda plans: plans["configurations"]["child"].update(previous_stage="parent"))
    with pytest.raises(CrswinError, match="cascade"):
        Model(cascade)
    change_checkpoint(model, network_weights={"other": torch.zeros(1)})
    with pytest.raises(CrswinError, match="do not fit together"):
        export(model, tmp_path / "bundle")
    (model / CHECKPOINT).write_bytes((model / CHECKPOINT).read_bytes()[:-100])
    with pytest.raises(CrswinError, match="damaged"):
        Model(model)
