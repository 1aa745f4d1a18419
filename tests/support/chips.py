"""The GPU kernels for a chip that this machine lacks. They are compiled and never run."""

from collections import defaultdict

import torch

from replique.kernels.cuda.backend import CudaKernels
from replique.kernels.cuda.launch import Chip, Launcher


def without_a_gpu(capability, dtype=torch.bfloat16):
    return CudaKernels(torch.device("cpu"), dtype, chip=Chip("GPU", capability, 132))


def skip_compiling(monkeypatch):
    """Each binary is then a stand-in that does nothing, under the real one's key."""
    monkeypatch.setattr(Launcher, "_compile", lambda *_: defaultdict(lambda: lambda *_: None))
