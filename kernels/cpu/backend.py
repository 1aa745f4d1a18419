"""`Kernels` on a CPU. Each part checks its tensors, describes a job, and hands it to the pool."""

import mmap
from collections.abc import Mapping

import numba
import torch

from replique.kernels.backend import Kernels
from replique.kernels.cpu.attention import CpuAttention
from replique.kernels.cpu.experts import CpuExperts
from replique.kernels.cpu.linear import CpuLinear
from replique.kernels.cpu.lora import CpuLora
from replique.kernels.cpu.native import TASKS
from replique.kernels.cpu.norm import CpuNorm
from replique.kernels.cpu.pool import Pool
from replique.kernels.cpu.recurrent import CpuRecurrent
from replique.kernels.cpu.sampling import CpuSampling
from replique.kernels.cpu.vectors import KINDS, LANES
from replique.runtime.build_caches import use_build_caches

NUMERICS_VERSION = "1"
"""Raise it with any change to the bits. A test holds it to a digest of the kernels' results."""


class CpuKernels(Kernels):
    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        if dtype not in KINDS:
            raise ValueError(f"the CPU kernels run bfloat16, float16 and float32, not {dtype}")
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        use_build_caches()
        self.device = torch.device("cpu")
        self.dtype = dtype
        pool = Pool(threads)
        self.linear = CpuLinear(pool, dtype)
        self.lora = CpuLora(pool, dtype)
        self.norm = CpuNorm(pool, dtype)
        self.experts = CpuExperts(pool, dtype)
        self.attention = CpuAttention(pool, dtype)
        self.recurrent = CpuRecurrent(pool, dtype)
        self.sampling = CpuSampling(pool, dtype)

    def allocate(self, size: int) -> torch.Tensor:
        """An anonymous mapping, which takes memory only where it is written."""
        # Values are read 16 at a time, which may run past the last head.
        mapping = mmap.mmap(-1, size + 4 * LANES, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(mapping, dtype=torch.uint8)[:size]

    def identity(self) -> Mapping[str, str]:
        """The processor is not here: IEEE 754 fixes every operation, on any vector width."""
        return {"backend": "cpu", "numerics": NUMERICS_VERSION, "numba": numba.__version__}

    def prepare(self, max_rows: int) -> None:
        """Only compiles: one compiled form serves every shape, so there is nothing to compare."""
        for task in TASKS:
            _ = task.address
