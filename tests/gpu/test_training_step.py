import contextlib
import math

import pytest
import torch

from crswin_nnunet.cuda_graphs import GraphedFunction, forbid_synchronization
from crswin_nnunet.trainers.gradients import ExecutionPath

pytestmark = pytest.mark.gpu
CR_SWIN = "nnUNetTrainerCRSwin2VT"
DENSE = "nnUNetTrainerDoubleAttentionDenseUNet"
FAST = "nnUNetTrainerFast"
SMALL_DENSE = (
    "dense_unet.architecture.strides=[[2,2,2],[2,2,2],[2,2,2]]",
    "dense_unet.architecture.dense_layers=[1]",
    "dense_unet.architecture.transition_widths=[16]",
    "dense_unet.architecture.decoder_widths=[16,16]",
)
ODD_WINDOW = "cr_swin2_vt.architecture.window=[3,3,3]"  # the bias then has rows of 27, which is no multiple of 8


def start_training(trainer, can_compile=False):
    trainer.on_train_start()
    result = trainer.select_execution_path(can_compile)
    trainer.network.train()
    return result


def run_steps(trainer, step_count):
    losses = []
    for _ in range(step_count):
        batch = next(trainer.dataloader_train)
        trainer.begin_step()
        losses.append(trainer.train_step(batch)["loss"])
        trainer.budget.count_step()
    return torch.stack(losses)


@pytest.mark.parametrize(("name", "settings"), [(CR_SWIN, [ODD_WINDOW]), (DENSE, SMALL_DENSE), (FAST, [])])
def test_compiled_step_learns_without_recompiling_or_synchronising(make_trainer, device, name, settings):
    trainer = make_trainer("epochs=1", "iterations_per_epoch=80", *settings, name=name, device=device)
    result = start_training(trainer, can_compile=True)
    assert (result.path, result.failures) == (ExecutionPath(trainer.dtype, True, device.type == "cuda"), [])
    sync_guard = forbid_synchronization() if device.type == "cuda" else contextlib.nullcontext()
    with torch.compiler.set_stance("fail_on_recompile"), sync_guard:
        losses = run_steps(trainer, 80)
    assert losses[-10:].mean() < losses[:10].mean() - 0.05


@pytest.mark.parametrize(
    ("name", "configuration", "setting"),
    [
        (CR_SWIN, "3d_fullres", "cr_swin2_vt.vat.target=labels"),
        (CR_SWIN, "3d_fullres", "cr_swin2_vt.vat.target=prediction"),
        (CR_SWIN, "3d_fullres", "cr_swin2_vt.architecture.detail_widths=[]"),
        (DENSE, "2d", "batch_size=6"),
    ],
)
def test_graphed_steps_equal_eager_steps(make_trainer, tiny, device, exact_float32, name, configuration, setting):
    key, base = ("cr_swin2_vt", tiny) if name == CR_SWIN else ("dense_unet", {"seed": 1})
    settings = ("epochs=1", "iterations_per_epoch=6", f"{key}.precision=float32", setting)
    options = {"name": name, "configuration": configuration, "base": base, "device": device}
    graphed, eager = (make_trainer(*settings, **options) for _ in range(2))
    assert start_training(graphed).path.graphed == (device.type == "cuda")
    eager.on_train_start()
    torch.testing.assert_close(run_steps(graphed, 6), run_steps(eager, 6), rtol=0, atol=2e-3)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_non_finite_batch_changes_no_weight(make_trainer, device, precision):
    trainer = make_trainer("iterations_per_epoch=20", f"cr_swin2_vt.precision={precision}", device=device)
    result = start_training(trainer)
    assert (result.path.dtype, result.failures) == (getattr(torch, precision), [])
    run_steps(trainer, 8)
    expected = {name: weight.clone() for name, weight in trainer.network.state_dict().items()}
    batch = next(trainer.dataloader_train)
    assert trainer.train_step(batch | {"data": batch["data"] * math.nan})["loss"].isnan()
    torch.testing.assert_close(trainer.network.state_dict(), expected, rtol=0, atol=0)
    assert run_steps(trainer, 4).isfinite().all()
    assert not torch.equal(trainer.network.embedding.proj.weight, expected["embedding.proj.weight"])


def test_float32_reaches_validation(make_trainer, device):
    trainer = make_trainer("cr_swin2_vt.precision=float32", device=device)
    trainer.on_train_start()
    dtypes = []
    trainer.network.embedding.proj.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    with torch.no_grad():
        trainer.validation_step(next(trainer.dataloader_val))
    assert dtypes == [torch.float32]


def test_graph_follows_a_weight_that_has_moved(cuda):
    weight = torch.ones(4, device=cuda)
    function = GraphedFunction(lambda tensor: tensor * weight, [weight])
    assert function(torch.full_like(weight, 2)).tolist() == [2] * 4
    original = weight.data
    weight.data = 3 * original
    assert function(torch.full_like(weight, 5)).tolist() == [15] * 4


@pytest.mark.parametrize("only_in_capture", [False, True])
def test_failed_capture_falls_back_to_eager(make_trainer, cuda, only_in_capture):
    def wait_for_device(_module, _inputs, output):
        if torch.cuda.is_current_stream_capturing() or not only_in_capture:
            output.sum().item()

    trainer = make_trainer(device=cuda)
    trainer.initialize()
    trainer.network.embedding.register_forward_hook(wait_for_device)
    result = start_training(trainer)
    assert result.path == ExecutionPath(trainer.dtype)
    assert "Rejected eager with CUDA graphs" in result.failures[0]
    assert run_steps(trainer, 3).isfinite().all()
    noise = torch.rand(4, device=cuda)
    assert torch.equal(GraphedFunction(torch.neg, [])(noise), -noise)
