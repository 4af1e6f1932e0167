import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from crswin_nnunet.plans.settings import PlateauSettings
from crswin_nnunet.trainers.schedule import plateau_decay

DEFAULT, PAPER = "nnUNetTrainerDoubleAttentionDenseUNet", "nnUNetTrainerDoubleAttentionDenseUNetPaper"
SHORT = {"epochs": 1, "iterations_per_epoch": 2, "validation_iterations": 1, "seed": 1, "batch_size": 2}


@pytest.mark.parametrize("regions", [True, False])
@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
def test_it_drops_into_stock_plans_and_the_stock_predictor_rebuilds_it(
    make_trainer, preprocessed, configuration, regions
):
    if not regions:
        content = json.loads((preprocessed / "dataset.json").read_text())
        labels = {"background": 0, "a": 1, "b": 2, "c": 3}
        (preprocessed / "dataset.json").write_text(json.dumps(content | {"labels": labels}))
    trainer = make_trainer(name=DEFAULT, configuration=configuration, base=SHORT)
    trainer.run_training()
    predictor = nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, [0])
    assert predictor.network.regions == regions
    image = torch.randn(1, 4, *trainer.configuration_manager.patch_size)
    torch.testing.assert_close(predictor.network.eval()(image), trainer.network.eval()(image), rtol=0, atol=0)


def test_the_paper_trains_both_outputs_by_cross_entropy_alone(make_trainer):
    trainer = make_trainer("dense_unet.precision=float32", name=PAPER, configuration="2d", base=SHORT)
    trainer.on_train_start()
    outputs = []
    trainer.network.register_forward_hook(lambda _, __, output: outputs.extend(output))
    batch = next(trainer.dataloader_train)
    loss = trainer.train_step(batch)["loss"]
    each = [F.binary_cross_entropy_with_logits(output, batch["target"].float()).item() for output in outputs]
    assert len(each) == 2
    assert loss == pytest.approx(sum(each) / 2)
    assert "precision is float32, not auto" in Path(trainer.log_file).read_text()


def test_the_rate_follows_the_validation_loss(make_trainer):
    trainer = make_trainer('dense_unet.optimizer.plateau={"patience": 0}', name=DEFAULT, base=SHORT | {"epochs": 3})
    validation_step = trainer.validation_step
    trainer.validation_step = lambda batch: validation_step(batch) | {"loss": 1.0}
    trainer.run_training()
    assert trainer.logger.get_value("lrs", None) == pytest.approx([trainer.initial_lr * share for share in (1, 1, 0.1)])


@pytest.mark.parametrize("seed", range(5))
def test_reduce_on_plateau_is_pytorchs(seed):
    losses = torch.rand(60, generator=torch.Generator().manual_seed(seed)).add(torch.linspace(2, 0, 60)).tolist()
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2, threshold=0, min_lr=0.02)
    for epoch, loss in enumerate(losses, start=1):
        theirs.step(loss)
        ours = plateau_decay(losses[:epoch], PlateauSettings(factor=0.5, patience=2, floor=0.02))
        assert ours == pytest.approx(optimizer.param_groups[0]["lr"])
    assert ours < 1
