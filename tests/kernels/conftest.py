import functools

import pytest
import torch

from tests.support import gpu

BACKENDS = [
    pytest.param((device, getattr(torch, dtype)), id=f"{device}-{dtype}", marks=marks)
    for device, dtypes, marks in (
        ("cpu", ["bfloat16", "float16", "float32"], []),
        ("cuda", ["bfloat16"], [pytest.mark.gpu]),
        ("cuda", ["float16", "float32"], [pytest.mark.gpu, pytest.mark.slow]),
    )
    for dtype in dtypes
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
