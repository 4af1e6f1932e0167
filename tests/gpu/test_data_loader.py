import pytest
import torch
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform

from crswin_nnunet.trainers import case_cache

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_batches_equal_those_of_a_cpu(make_trainer, device, exact_float32, monkeypatch, tier):
    monkeypatch.setattr(GaussianNoiseTransform, "_apply_to_image", lambda self, image, **_: image)  # its own generator
    spare_bytes = {"cuda": 1e9 * (tier == "device"), "cpu": 1e9 * (tier != "disk")}
    monkeypatch.setattr(case_cache, "_get_spare_bytes", lambda device: spare_bytes[device.type])
    streams = []
    for name in (device, "cpu"):
        trainer = make_trainer("nnunet_fast.precision=float32", name="nnUNetTrainerFast", device=name)
        trainer.initialize()
        streams.append(trainer.get_dataloaders()[0])
    for number in range(40):
        actual = next(streams[0])
        expected = streams[1].get_batch(number)
        assert actual["data"].device.type == device.type
        torch.testing.assert_close(actual["data"].cpu(), expected["data"], rtol=0, atol=5e-3)
        for actual_target, expected_target in zip(actual["target"], expected["target"], strict=True):
            assert (actual_target.cpu() != expected_target).sum() <= 3  # ties between labels
    if device.type == "cuda":
        expected_counts = {"device": {"cuda": 4}, "host": {"cpu": 4}, "disk": {}}
        assert streams[0].dataset.sampler.cache.count_cases() == expected_counts[tier]
