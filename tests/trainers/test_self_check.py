"""Each fallback of the self-check, with a replacement for the compiler and the CUDA graphs."""

import math
from pathlib import Path

import pytest
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import nn

from crswin_nnunet.networks import CRSwin2VT
from crswin_nnunet.trainers import gradients
from crswin_nnunet.trainers.gradients import ExecutionPath, GradientComputer, Objective
from crswin_nnunet.trainers.self_check import SelfCheck, generate_batch, list_paths

LABELS = LabelManager({"background": 0, "a": 1, "b": 2}, None)


class Network(nn.Sequential):
    def __init__(self, dropout=0.0):
        torch.manual_seed(0)
        layers = [nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(dropout), nn.Conv2d(8, 3, 1)]
        super().__init__(*layers)


def compute_loss(logits, target):
    return nn.functional.cross_entropy(logits, target[:, 0].long())


def select_path(network, dtype=torch.float32):
    check = SelfCheck(Objective(network, compute_loss), *generate_batch((2, 2, 16, 16), LABELS), [None])
    return check.select_path(dtype, list_paths(dtype, can_compile=True, can_capture=True))[1]


def return_function(function, *_, **__):
    return function


def raise_when_called(function, *_, **__):
    def run(*arguments):
        raise RuntimeError("no\ncompiler")

    return run


def scale_gradients(factor):
    def compile_wrongly(function, **_):
        def run(*arguments):
            loss, logits = function(*arguments)
            loss.register_hook(lambda gradient: factor * gradient)
            return loss, logits

        return run

    return compile_wrongly


def replay_first_inputs(function, _state):
    calls = []
    return lambda *arguments: calls.append(arguments) or function(*calls[0])


@pytest.fixture
def replace_backends(monkeypatch):
    def replace(compiler=return_function, capturer=return_function):
        monkeypatch.setattr(gradients, "_compile_loss", lambda objective: compiler(objective.compute_loss))
        monkeypatch.setattr(gradients, "GraphedFunction", capturer)

    replace()
    return replace


@pytest.mark.parametrize(
    ("compiler", "capturer", "expected_path", "cause"),
    [
        (return_function, return_function, "compiled with CUDA graphs", None),
        (raise_when_called, return_function, "eager with CUDA graphs", "RuntimeError: no compiler"),
        (scale_gradients(1.1), return_function, "eager with CUDA graphs", "10.0% in the gradients"),
        (scale_gradients(math.nan), return_function, "eager with CUDA graphs", "inf% in the gradients"),
        (return_function, raise_when_called, "compiled", "RuntimeError"),
        (return_function, replay_first_inputs, "compiled", "its error is"),
        (raise_when_called, raise_when_called, "eager", "RuntimeError"),
    ],
)
def test_failing_path_falls_back_to_the_next(replace_backends, compiler, capturer, expected_path, cause):
    replace_backends(compiler, capturer)
    result = select_path(Network())
    assert str(result.path) == f"{expected_path} in float32"
    assert cause in result.failures[0] if cause else result.failures == []


def test_missing_gradient_of_one_small_parameter_is_found(replace_backends):
    torch.manual_seed(0)
    network = CRSwin2VT.from_preset("slim", input_channels=2, num_classes=3, patch_size=[32] * 3)
    name = "encoder.0.swin.0.attention.bias_table"

    def drop_gradient(function):
        network.get_parameter(name).register_hook(torch.zeros_like)
        return function

    replace_backends(drop_gradient)
    check = SelfCheck(Objective(network, compute_loss), *generate_batch((1, 2, 32, 32, 32), LABELS), [None])
    _, result = check.select_path(torch.float32, [ExecutionPath(torch.float32, compiled=True)])
    assert not result.path.compiled
    assert f"100% in the gradient of {name}" in result.failures[0]


def test_later_capture_that_runs_out_of_memory_falls_back(make_trainer, replace_backends):
    def exhaust_memory(*_):
        raise torch.OutOfMemoryError

    replace_backends(capturer=lambda *_: exhaust_memory)
    trainer = make_trainer()
    trainer.initialize()
    trainer.gradient_computer = GradientComputer(trainer._build_objective(), ExecutionPath(trainer.dtype, graphed=True))
    trainer.run_training()
    assert "Out of memory for CUDA graphs. Training step: eager in" in Path(trainer.log_file).read_text()
    assert trainer.budget.position.step == 4


def test_wrong_half_precision_falls_back_to_float32(replace_backends):
    network = Network()
    network.register_forward_hook(lambda _, __, logits: -logits if logits.dtype == torch.bfloat16 else logits)
    result = select_path(network, torch.bfloat16)
    assert result.path == ExecutionPath(torch.float32)
    assert result.failures[0].startswith("Rejected eager in bfloat16")


def test_reference_is_in_half_precision_if_float32_does_not_fit(replace_backends):
    def limit_memory(_module, _inputs, logits):
        if logits.dtype == torch.float32:
            raise torch.OutOfMemoryError

    network = Network()
    network.register_forward_hook(limit_memory)
    result = select_path(network, torch.bfloat16)
    assert (result.reference, result.path) == (ExecutionPath(torch.bfloat16), ExecutionPath(torch.bfloat16, True, True))


def test_other_dropout_masks_are_not_a_failure(replace_backends):
    replace_backends(lambda function: lambda *arguments: function(*arguments) if torch.rand(1) < 2 else None)
    result = select_path(Network(dropout=0.5))
    assert result.deviation.gradient > 0.02
    assert result.failures == []


def test_check_restores_buffers_and_random_state(replace_backends):
    network = Network(dropout=0.5)
    expected = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    random_state = torch.get_rng_state()
    select_path(network)
    torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(weight.grad is None for weight in network.parameters())


def test_trainer_logs_the_cause_and_continues_training(make_trainer, replace_backends):
    replace_backends(raise_when_called)
    trainer = make_trainer()
    trainer.prepare_steps = lambda: trainer.select_execution_path(can_compile=True)
    trainer.run_training()
    log = Path(trainer.log_file).read_text()
    assert "RuntimeError: no compiler" in log
    assert "Training step: eager" in log
    assert trainer.budget.position.step == 4


@pytest.mark.parametrize("name", ["nnUNetTrainerCRSwin2VT", "nnUNetTrainerFast"])
def test_generated_batch_has_the_format_of_the_loader(make_trainer, name):
    """Otherwise the first step would compile again, without a check."""
    trainer = make_trainer(name=name)
    trainer.on_train_start()
    batch = next(trainer.dataloader_train)
    generated = generate_batch(batch["data"].shape, trainer.label_manager, trainer._get_deep_supervision_scales())
    formats = [
        torch.utils._pytree.tree_map(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), tensors)
        for tensors in (generated, (batch["data"], batch["target"]))
    ]
    assert formats[0] == formats[1]
