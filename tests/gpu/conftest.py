import os

import pytest
import torch


@pytest.fixture
def device():
    """The device of ``make test-gpu``. Without CRSWIN_TEST_DEVICE these tests skip, and with it they must run."""
    name = os.environ.get("CRSWIN_TEST_DEVICE")
    if not name:
        pytest.skip("run by make test-gpu")
    torch.compiler.reset()
    return torch.device(name)


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("a CPU cannot rehearse this test")
    return device


@pytest.fixture(autouse=True)
def worker_limits(monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "4")


@pytest.fixture
def exact_float32(monkeypatch):
    """Turn off cuDNN's TF32, which rounds float32 operands to ten bits."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
