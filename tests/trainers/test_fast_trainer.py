import json

import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.inference import Model
from crswin_nnunet.trainers.losses import MaskedDiceCrossEntropyLoss

FAST = "nnUNetTrainerFast"
SHORT = {"epochs": 1, "iterations_per_epoch": 2, "validation_iterations": 1, "seed": 1, "batch_size": 2}
NARROW = "nnunet_fast.architecture.features_per_stage=[4,8,8]"


def use_residual_encoder(preprocessed):
    plans = json.loads((preprocessed / "nnUNetPlans.json").read_text())
    entry = plans["configurations"]["3d_fullres"]["architecture"]
    entry["network_class_name"] = entry["network_class_name"].replace("PlainConvUNet", "ResidualEncoderUNet")
    entry["arch_kwargs"]["n_blocks_per_stage"] = entry["arch_kwargs"].pop("n_conv_per_stage")
    (preprocessed / "nnUNetPlans.json").write_text(json.dumps(plans))


@pytest.mark.parametrize(("configuration", "is_residual"), [("3d_fullres", False), ("3d_fullres", True), ("2d", False)])
def test_loss_and_gradients_equal_those_of_stock_nnunet(make_trainer, preprocessed, configuration, is_residual):
    if is_residual:
        use_residual_encoder(preprocessed)
    options = {"configuration": configuration, "base": SHORT}
    fast = make_trainer("nnunet_fast.precision=float32", name=FAST, **options)
    stock = make_trainer(name="nnUNetTrainer", **options)
    fast.on_train_start()
    stock.initialize()
    stock.network.load_state_dict(fast.network.state_dict())
    batch = next(fast.dataloader_train)
    fast.compute_gradients(batch)
    stock.loss(stock.network(batch["data"]), batch["target"]).backward()
    expected = {name: weight.grad for name, weight in stock.network.named_parameters() if weight.grad is not None}
    actual = torch.cat([fast.network.get_parameter(name).grad.flatten() for name in expected])
    exact = torch.cat([gradient.flatten() for gradient in expected.values()])
    assert (actual - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("is_residual", [False, True])
def test_trained_model_loads_in_both_predictors(make_trainer, preprocessed, is_residual):
    if is_residual:
        use_residual_encoder(preprocessed)
    trainer = make_trainer(NARROW, name=FAST, base=SHORT)
    trainer.run_training()
    predictor = nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, [0])
    image = torch.randn(1, 4, *trainer.configuration_manager.patch_size)
    expected = trainer.network.eval()(image)[0]
    assert trainer.network.encoder.output_channels == [4, 8, 8]
    for network in (predictor.network.eval(), Model(trainer.output_folder_base, device="cpu").networks[0]):
        torch.testing.assert_close(network(image), expected, rtol=0, atol=1e-4)


def test_changed_width_contradicts_a_trained_fold(make_trainer):
    make_trainer(NARROW, name=FAST, base=SHORT).run_training()
    with pytest.raises(CrswinError, match="features_per_stage"):
        make_trainer(name=FAST, base=SHORT, fold=1)


def test_more_stages_than_the_plans_have_are_rejected(make_trainer):
    with pytest.raises(CrswinError, match="has 9 values"):
        make_trainer(f"nnunet_fast.architecture.features_per_stage={[8] * 9}", name=FAST, base=SHORT)


@pytest.mark.parametrize("highest_label", [2, 3])
@pytest.mark.parametrize("lowest_label", [0, 3])
def test_masked_loss_equals_nnunets(lowest_label, highest_label):
    torch.manual_seed(0)
    options = {"batch_dice": False, "smooth": 1e-5, "do_bg": False, "ddp": False}
    stock = DC_and_CE_loss(options, {}, weight_dice=0.5, ignore_label=3, dice_class=MemoryEfficientSoftDiceLoss)
    logits = torch.randn(2, 3, 4, 5, 6, requires_grad=True)
    target = torch.randint(highest_label + 1, (2, 1, 4, 5, 6), dtype=torch.int16).clamp_min(lowest_label)
    losses = [loss(logits, target) for loss in (MaskedDiceCrossEntropyLoss(stock), stock)]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, logits)) for loss in losses))
