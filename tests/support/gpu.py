"""Which GPU kernels the tests run, and how the tests share the GPU's memory."""

import fcntl
import random
import time
from contextlib import contextmanager

tma = True
"""Cleared by pytest's `--no-tma`."""


def kernels(dtype):
    import torch

    from replique.kernels.cuda.backend import CudaKernels

    return CudaKernels(torch.device("cuda", 0), dtype, tma)


def flags():
    return ("--device", "cuda") if tma else ("--device", "cuda", "--disable-tma")


@contextmanager
def reserved(ledger, gib, processes):
    """A locked byte of `ledger` stands for a GiB. Each process's CUDA context takes 2/3 of one."""
    import torch

    room = (torch.cuda.get_device_properties(0).total_memory >> 30) - 2 * processes // 3
    wanted = min(gib, room)
    with ledger.open("a") as file:
        while not _lock_bytes(file, wanted, room):
            time.sleep(random.SystemRandom().uniform(0.1, 0.3))
        yield


def _lock_bytes(file, wanted, room):
    """All or none, so that a large test does not hold up small ones."""
    for place in range(room):
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
        except BlockingIOError:
            continue
        if not (wanted := wanted - 1):
            return True
    fcntl.lockf(file, fcntl.LOCK_UN)
    return False
