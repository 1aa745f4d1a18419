import functools

import pytest
import torch

from tests.support import gpu

BACKENDS = [
    pytest.param((device, dtype), id=f"{device}-{str(dtype).removeprefix('torch.')}", marks=marks)
    for device, marks in (("cpu", []), ("cuda", [pytest.mark.gpu]))
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
]


@functools.cache
def build_kernels(device, dtype):
    if device == "cpu":
        from replique.kernels.cpu.backend import CpuKernels

        return CpuKernels(dtype, threads=2)
    return gpu.kernels(dtype)


@pytest.fixture(params=BACKENDS)
def kernels(request):
    """Every backend in every dtype."""
    return build_kernels(*request.param)


@pytest.fixture(params=[backend for backend in BACKENDS if backend.id.endswith("bfloat16")])
def fp32_kernels(request):
    """Every backend once, for methods that take fp32 logits whatever the model's dtype."""
    return build_kernels(*request.param)
