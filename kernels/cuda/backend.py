"""`Kernels` on an NVIDIA GPU."""

import logging
from collections.abc import Callable, Mapping

import torch
import triton

from replique.errors import Setting, StartupError
from replique.kernels.backend import Kernels, Major, Minor
from replique.kernels.cuda import selftest, tiles
from replique.kernels.cuda.attention import CudaAttention
from replique.kernels.cuda.experts import CudaExperts
from replique.kernels.cuda.launch import Chip, Launcher
from replique.kernels.cuda.linear import CudaLinear
from replique.kernels.cuda.lora import CudaLora
from replique.kernels.cuda.norm import CudaNorm
from replique.kernels.cuda.recurrent import CudaRecurrent
from replique.kernels.cuda.sampling import CudaSampling
from replique.kernels.cuda.selftest import Gpu, Part

NUMERICS_VERSION = "1"
"""Raise it with any change to a sum's order, a rounding or the noise."""

logger = logging.getLogger(__name__)


class CudaKernels(Kernels):
    """`tma=False` forces the path of GPUs before Hopper. `chip` stands in for the device's own,
    to compile or interpret the kernels on a machine without one."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        tma: bool = True,
        chip: Chip | None = None,
    ) -> None:
        self.device = torch.device(device)
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.dtype = dtype
        chip = chip or Chip.of(self.device)
        if chip.capability < 80:
            raise StartupError(
                f"The {chip.name} is too old: the kernels need Ampere or later; use ",
                Setting("--device", "cpu"),
                ".",
            )
        # Later chips have TMA too, but other tensor cores, and some have less shared memory.
        hopper = tma and chip.capability == 90
        chosen = tiles.HOPPER if hopper else tiles.PORTABLE
        launch = Launcher(self.device, chip, dependent=hopper)
        self.gpu = gpu = Gpu(launch, dtype, tiles.FLOAT32 if dtype == torch.float32 else chosen)
        self.linear = CudaLinear(gpu)
        self.lora = CudaLora(gpu)
        self.norm = CudaNorm(gpu)
        self.experts = CudaExperts(gpu)
        self.attention = CudaAttention(gpu)
        self.recurrent = CudaRecurrent(gpu)
        self.sampling = CudaSampling(gpu)
        self._branch = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def allocate(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self.device)

    def concurrently(
        self, minor: Callable[[], Minor], major: Callable[[], Major]
    ) -> tuple[Minor, Major]:
        """Only in a graph: its few rows leave processors idle, and a branch costs no host time."""
        if self._branch is None or not torch.cuda.is_current_stream_capturing():
            return minor(), major()
        trunk = torch.cuda.current_stream()
        self._branch.wait_stream(trunk)
        second = major()
        with torch.cuda.stream(self._branch):
            first = minor()
        trunk.wait_stream(self._branch)
        return first, second

    def identity(self) -> Mapping[str, str]:
        # The tiles are no part of it: all that pass the self-test give the bits of the fixed one.
        return {
            "backend": "cuda",
            "numerics": NUMERICS_VERSION,
            "device": self.gpu.launch.chip.name,
            "attention": "triton",
            "triton": triton.__version__,
        }

    def prepare(self, max_rows: int) -> None:
        gpu = self.gpu
        fault = self._self_test(max_rows)
        if fault and gpu.tiles != gpu.fixed_tiles:
            logger.warning("Using one fixed tile, which is slower: on this GPU %s.", fault)
            gpu.tiles = gpu.fixed_tiles
            fault = self._self_test(max_rows)
        if fault:
            raise StartupError(
                f"On the {gpu.launch.chip.name}, {fault}, so replies would follow the load; use "
                "another GPU or ",
                Setting("--device", "cpu"),
                ".",
            )
        gpu.launch.serving = True

    def compile(self, max_rows: int) -> None:
        """Build all that the self-tests launch, side by side. This needs no GPU."""
        selftest.compile_all(self.gpu, self._parts, max_rows)

    def _self_test(self, max_rows: int) -> str | None:
        self.compile(max_rows)
        return selftest.first_fault(self.gpu, self._parts, max_rows)

    @property
    def _parts(self) -> list[Part]:
        return [each for each in vars(self).values() if isinstance(each, Part)]
