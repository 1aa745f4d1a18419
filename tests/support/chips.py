"""The GPU kernels for a chip that this machine lacks. They are compiled and never run."""

from types import SimpleNamespace

import torch

from replique.kernels.cuda.backend import CudaKernels
from replique.kernels.cuda.launch import Chip, Launcher


def without_a_gpu(capability, dtype=torch.bfloat16, tma=True):
    return CudaKernels(torch.device("cpu"), dtype, tma, chip=Chip("GPU", capability, 132))


def skip_compiling(monkeypatch):
    """Each binary is then a stand-in that does nothing, under the real one's key."""
    binary = SimpleNamespace(function=0, packed_metadata=(), run=lambda *_: None)
    monkeypatch.setattr(Launcher, "_compile", lambda *_: binary)
