"""What the CPU backend's parts share."""

import torch

from replique.kernels.cpu.pool import Pool
from replique.kernels.cpu.vectors import KINDS


class Part:
    def __init__(self, pool: Pool, dtype: torch.dtype) -> None:
        self._run = pool.run
        self._dtype = dtype
        self._kind = KINDS[dtype]
