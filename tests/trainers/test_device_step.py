"""The GPU's code paths without a GPU: on the meta device, on fake CUDA tensors, and forced on a CPU."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from crswin_nnunet.inference import tiles
from crswin_nnunet.inference.procedures import Procedures
from crswin_nnunet.networks import CRSwin2VT, DoubleAttentionDenseUNet, convolutions, kernels
from crswin_nnunet.plans.presets import PRESETS
from crswin_nnunet.trainers import case_cache
from crswin_nnunet.trainers.gradients import Objective
from crswin_nnunet.trainers.muon import MuonAdamW, hidden_matrices
from crswin_nnunet.trainers.update import update_weights

CR_SWIN = "nnUNetTrainerCRSwin2VT"
DENSE = "nnUNetTrainerDoubleAttentionDenseUNet"
FAST = "nnUNetTrainerFast"
CUDA = torch.device("cuda", 0)
NETWORKS = [(CRSwin2VT, "default"), (CRSwin2VT, "paper"), (DoubleAttentionDenseUNet, "default")]


class FakeCuda(TorchFunctionMode):
    """Makes CUDA tensors fake and leaves the host's real, so that random decisions can still be drawn and read."""

    def __init__(self):
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {key: value for key, value in (keywords or {}).items() if key != "pin_memory"}
        leaves = tree_leaves((arguments, keywords))
        if not any(
            isinstance(leaf, FakeTensor) or (isinstance(leaf, torch.device) and leaf == CUDA) for leaf in leaves
        ):
            return function(*arguments, **keywords)
        with self.fake_mode:
            return function(*arguments, **keywords)


def use_labels_with_ignore(preprocessed):
    content = json.loads((preprocessed / "dataset.json").read_text())
    labels = {"background": 0, "a": 1, "b": 2, "c": 3, "ignore": 4}
    (preprocessed / "dataset.json").write_text(json.dumps(content | {"labels": labels}))


def apply_every_transform(stream):
    for transform in stream.dataset.sampler._transforms:
        transform.apply_probability = 1
    stream.dataset.sampler._spatial.p_rotation = 0.5


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        (CR_SWIN, "cr_swin2_vt.vat.target=labels"),
        (CR_SWIN, "cr_swin2_vt.vat.target=prediction"),
        (CR_SWIN, "cr_swin2_vt.architecture.detail_widths=[]"),
        (DENSE, "dense_unet.architecture.norm=batch"),
        (FAST, "nnunet_fast.dice_weight=0.5"),
    ],
)
def test_whole_step_runs_on_the_meta_device(make_trainer, name, setting):
    """That device has no values, so anything that would make the host wait for a GPU raises."""
    trainer = make_trainer(setting, name=name, device="meta")
    trainer.initialize()
    trainer.dataloader_train, _ = trainer.get_dataloaders()
    apply_every_transform(trainer.dataloader_train)
    for _ in range(2):  # with VAT and without
        trainer.run_step()
    assert all(weight.grad.is_meta and trainer.optimizer.state[weight] for weight in trainer.network.parameters())


def test_step_with_an_ignore_label_runs_on_the_meta_device(make_trainer, preprocessed):
    batch = {"data": torch.empty(2, 4, 16, 16, 16), "target": torch.empty(2, 1, 16, 16, 16, dtype=torch.int16)}
    use_labels_with_ignore(preprocessed)
    trainer = make_trainer(device="meta")
    trainer.initialize()
    assert trainer.train_step(batch)["loss"].is_meta


@pytest.mark.parametrize("has_free_memory", [True, False])
def test_augmentation_runs_on_fake_cuda_tensors(make_trainer, monkeypatch, has_free_memory):
    monkeypatch.setattr(case_cache, "_get_spare_bytes", lambda device: 1e9 * (has_free_memory or device.type == "cpu"))
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    trainer = make_trainer(name=FAST)
    trainer.initialize()
    trainer.device = CUDA
    with FakeCuda():
        stream, _ = trainer.get_dataloaders()
        apply_every_transform(stream)
        batches = [next(stream) for _ in range(3)]
    assert {tensor.device for batch in batches for tensor in (batch["data"], *batch["target"])} == {CUDA}
    assert list(stream.dataset.sampler.cache.count_cases()) == ["cuda" if has_free_memory else "cpu"]
    stream.close()


@pytest.mark.parametrize(("network_class", "preset"), NETWORKS)
def test_prediction_runs_on_fake_cuda_tensors(monkeypatch, network_class, preset):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=24 * 10**9))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    procedure = Procedures((128, 128, 128), (0, 1, 2), fast_passes=3).choose("fast", (137, 169, 135), CUDA)
    calls = []
    with FakeTensorMode(), CUDA:
        network = network_class.from_preset(preset, input_channels=4, num_classes=3, patch_size=[128] * 3).eval()
        network.register_forward_pre_hook(
            lambda _, inputs: calls.append((inputs[0].shape, torch.backends.cudnn.benchmark))
        )
        logits = tiles.mean_logits([network], torch.empty(4, 137, 169, 135), procedure)
    assert (logits.shape, logits.device) == ((3, 137, 169, 135), CUDA)
    assert calls == [((3, 4, 160, 192, 160), False)]


def test_optimizer_runs_on_fake_cuda_tensors():
    with FakeTensorMode():
        with CUDA:
            network = CRSwin2VT.from_preset("slim", input_channels=4, num_classes=3, patch_size=[64] * 3)
        weights = list(network.parameters())
        sizes = [weight.numel() for weight in weights]
        flat_gradient = torch.empty(sum(sizes), device=CUDA)
        for weight, gradient in zip(weights, flat_gradient.split(sizes), strict=True):
            weight.grad = gradient.view(weight.shape)
        matrices = hidden_matrices(network)
        others = [weight for weight in weights if weight not in set(matrices)]
        optimizer = MuonAdamW([{"params": others}, {"params": matrices, "orthogonalize": True}], 0.1, torch.bfloat16)
        is_skipped = update_weights(optimizer, torch.amp.GradScaler("cpu", enabled=False), flat_gradient, 1.0)
    assert is_skipped.device == CUDA
    assert {value.device for state in optimizer.state.values() for value in state.values()} == {CUDA}


@pytest.mark.parametrize("max_looped_samples", [0, 4])
@pytest.mark.parametrize(("network_class", "preset"), NETWORKS)
def test_gpu_path_equals_cpu_path_in_float64(monkeypatch, network_class, preset, max_looped_samples):
    torch.manual_seed(0)
    network = network_class.from_preset(preset, input_channels=2, num_classes=3, patch_size=[64] * 3).double().eval()
    image = torch.randn(2, 2, 9, 34, 19, dtype=torch.float64, requires_grad=True)
    upstream = torch.randn(2, 3, 9, 34, 19, dtype=torch.float64)

    def compute_outputs():
        logits = network(image)
        return logits, torch.autograd.grad(logits, [image, *network.parameters()], upstream)

    expected = compute_outputs()
    monkeypatch.setattr(kernels, "eager_on_cpu", lambda tensor: False)
    monkeypatch.setattr(convolutions, "_MAX_LOOPED_SAMPLES", max_looped_samples)
    torch.testing.assert_close(compute_outputs(), expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", [*(preset.trainer_name for preset in PRESETS), FAST])
def test_network_and_loss_compile_as_one_graph(make_trainer, name):
    trainer = make_trainer("patch_size=[112,160,128]", name=name, base={}, device="meta")
    trainer.initialize()
    image = torch.empty(2, 4, 112, 160, 128, device="meta")
    target = torch.empty(2, 3, 112, 160, 128, dtype=torch.bool, device="meta")
    if scales := trainer._get_deep_supervision_scales():
        target = [target[..., *(slice(None, None, round(1 / factor)) for factor in scale)] for scale in scales]
    graphs = []
    torch.compiler.reset()
    compute_loss = Objective(trainer.network, trainer.loss).compute_loss
    compiled = torch.compile(compute_loss, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(image, target, torch.float32)[0].requires_grad
    assert len(graphs) == 1
