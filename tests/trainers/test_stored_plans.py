"""What our trainers make of other people's plans, and what they store."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.load_pretrained_weights import load_pretrained_weights
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.networks import CRSwin2VT
from crswin_nnunet.trainers import cr_swin2_vt
from crswin_nnunet.trainers.cr_swin2_vt import nnUNetTrainerCRSwin2VT

PAPER = "nnUNetTrainerCRSwin2VTPaper"


def stored(trainer):
    return json.loads(Path(trainer.output_folder_base, "plans.json").read_text())["configurations"]["3d_fullres"]


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_folds_trained_before_and_after_a_change_of_defaults_predict_together(make_trainer, monkeypatch):
    first = make_trainer(fold=0)
    first.run_training()
    preset = nnUNetTrainerCRSwin2VT.preset
    changed = preset.recipe.model_copy(update={"architecture": replace(preset.recipe.architecture, mlp_ratio=2)})
    monkeypatch.setattr(nnUNetTrainerCRSwin2VT, "preset", replace(preset, recipe=changed))
    second = make_trainer(fold=1)
    second.run_training()
    assert make_trainer(name=PAPER).recipe.architecture.window != second.recipe.architecture.window

    predictor = nnUNetPredictor(use_mirroring=False, use_gaussian=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(first.output_folder_base, (0, 1))
    image = torch.randn(4, *first.configuration_manager.patch_size)
    expected = sum(trainer.network.eval()(image[None])[0] for trainer in (first, second)) / 2
    torch.testing.assert_close(
        predictor.predict_logits_from_preprocessed_data(image).float(), expected, atol=0.01, rtol=0
    )


@pytest.mark.parametrize(
    ("setting", "named"),
    [("cr_swin2_vt.architecture.width=16", "width is 16, not 8"), ("patch_size=[8,8,8]", r"patch_size is \[8, 8, 8\]")],
)
def test_a_setting_that_contradicts_trained_folds_is_refused(make_trainer, setting, named):
    trainer = make_trainer()
    trainer.run_training()
    before = stored(trainer)
    with pytest.raises(CrswinError, match=named):
        make_trainer(setting, fold=1)
    assert stored(trainer) == before


def test_a_model_stored_before_a_setting_existed_trains_on(make_trainer):
    trainer = make_trainer()
    trainer.run_training()
    edit(
        Path(trainer.output_folder_base, "plans.json"),
        lambda plans: plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]["settings"].pop("mlp_ratio"),
    )
    assert make_trainer(resume=True).budget.position.step == 4


def test_the_paper_trainer_logs_and_records_its_departures_on_stock_plans(make_trainer):
    trainer = make_trainer(name=PAPER)
    trainer.run_training()
    departure = "normalization is ZScoreNormalization, not Percentile1To99Normalization"
    assert departure in stored(trainer)["departures_from_paper"]
    assert departure in Path(trainer.log_file).read_text()
    assert stored(trainer)["crswin"]["cr_swin2_vt"]["optimizer"]["learning_rate"] == 1e-4


def test_swin_t_is_loaded_at_a_fresh_start_only(make_trainer, monkeypatch):
    loads = []
    monkeypatch.setattr(cr_swin2_vt, "load_swin_t", lambda _, source: loads.append(source) or "Loaded some.")
    first = make_trainer("cr_swin2_vt.pretrained=swin.pth")
    first.run_training()
    make_trainer("cr_swin2_vt.pretrained=swin.pth", "epochs=3", resume=True).run_training()
    assert loads == ["swin.pth"]
    assert "Loaded some." in Path(first.log_file).read_text()


def test_a_2d_configuration_is_refused_before_anything_is_written(preprocessed, tmp_path):
    with pytest.raises(CrswinError, match=r"3D network.*3d_fullres"):
        get_trainer_from_args("7", "2d", 0, "nnUNetTrainerCRSwin2VT", device=torch.device("cpu"))
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("labels", "outputs"),
    [
        ({"labels": {"background": 0, "a": 1, "b": 2, "c": 3}}, 4),
        ({"labels": {"background": 0, "a": 1, "b": 2, "ignore": 3}}, 3),
        ({"labels": {"background": 0, "a": [1, 2], "b": 2, "ignore": 3}, "regions_class_order": [1, 2]}, 2),
    ],
)
def test_it_trains_on_labels_regions_and_an_ignore_label(make_trainer, preprocessed, labels, outputs):
    edit(preprocessed / "dataset.json", lambda content: content.update(labels))
    trainer = make_trainer("batch_size=1")
    trainer.oversample_foreground_percent = 1  # the stored foreground locations are those of the original labels
    trainer.run_training()
    assert trainer.network(torch.zeros(1, 4, 8, 8, 8)).shape[1] == outputs
    assert all(map(torch.isfinite, torch.tensor(trainer.logger.get_value("train_losses", None))))


def test_pretrained_weights_of_another_class_count_load_but_for_the_classifier(make_trainer):
    trainer = make_trainer()
    trainer.run_training()
    network = CRSwin2VT(4, 7, trainer.recipe.architecture)
    load_pretrained_weights(network, f"{trainer.output_folder}/checkpoint_final.pth")
    assert torch.equal(network.head.fine.expansion.weight, trainer.network.head.fine.expansion.weight)


def test_the_builder_gives_our_network_for_stock_plans(preprocessed):
    plans = PlansManager(str(preprocessed / "nnUNetPlans.json"))
    network = nnUNetTrainerCRSwin2VT.build_network_architecture(plans, plans.get_configuration("3d_fullres"), 4, 3)
    assert isinstance(network, CRSwin2VT)
