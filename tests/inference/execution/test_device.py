import pytest
import torch

from replique.errors import StartupError
from replique.inference.config import WorkerConfig
from replique.inference.execution import device


def old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).\nMore.")


@pytest.fixture(
    params=[(None, "a build without CUDA"), ("13.0", "driver on your system is too old")]
)
def cause(request, monkeypatch, tmp_path):
    """A host with a GPU that torch cannot use."""
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", request.param[0])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    return request.param[1]


def test_an_unusable_gpu_is_reported_with_its_cause(cause, caplog):
    assert device.choose_device(WorkerConfig("m")).type == "cpu"
    assert cause in caplog.text
    with pytest.raises(StartupError, match=cause):
        device.choose_device(WorkerConfig("m", device="cuda"))


def test_a_gpu_that_was_left_out_on_purpose_is_not(cause, caplog, monkeypatch):
    device.choose_device(WorkerConfig("m", device="cpu"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    device.choose_device(WorkerConfig("m"))
    assert not caplog.text
