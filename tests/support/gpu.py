"""Which GPU kernels the tests run."""

tma = True
"""Cleared by pytest's `--no-tma`."""


def kernels(dtype):
    import torch

    from replique.kernels.cuda.backend import CudaKernels

    return CudaKernels(torch.device("cuda", 0), dtype, tma)


def flags():
    return ("--device", "cuda") if tma else ("--device", "cuda", "--disable-tma")
