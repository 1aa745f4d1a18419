"""Choosing a device, and moving data to and from it without waiting."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replique.errors import Setting, StartupError
from replique.inference.config import WorkerConfig
from replique.kernels.backend import Kernels
from replique.runtime.host import available_cpus
from replique.runtime.versions import require_tested

logger = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")


def choose_device(config: WorkerConfig, rank: int = 0) -> torch.device:
    gpus = torch.cuda.device_count() if config.device != "cpu" and torch.cuda.is_available() else 0
    if not gpus:
        if config.device == "cuda":
            raise StartupError(
                f"No GPU can be used, as {_why_no_gpu()}; mend that, or use ",
                Setting("--device", "cpu"),
                ".",
            )
        if config.device == "auto" and rank == 0 and _host_has_gpu():
            logger.warning("Serving on the CPU: this host has a GPU, but %s.", _why_no_gpu())
        if config.attention_backend != "auto":
            raise StartupError(
                f"The {config.attention_backend} attention backend needs a GPU; leave it unset."
            )
        return torch.device("cpu")
    if config.tp_size > gpus and not config.share_gpu:
        raise StartupError(
            f"A tensor-parallel size of {config.tp_size} needs as many GPUs and only {gpus} "
            f"can be seen; use a size of at most {gpus}."
        )
    return torch.device("cuda", 0 if config.share_gpu else rank)


def _host_has_gpu() -> bool:
    """False too if `CUDA_VISIBLE_DEVICES` hides them all."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a build without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"CUDA does not start ({str(error).splitlines()[0]})"
    return "CUDA finds no device"


def load_kernels(config: WorkerConfig, dtype: torch.dtype, device: torch.device) -> Kernels:
    """Each backend is imported only when chosen, as each needs other libraries."""
    require_tested("numba" if device.type == "cpu" else "triton")
    if device.type == "cpu":
        from replique.kernels.cpu.backend import CpuKernels

        threads = (config.threads or available_cpus()) // config.tp_size
        return CpuKernels(dtype, max(1, threads))
    if config.attention_backend == "flashinfer":
        from replique.kernels.cuda.flashinfer_backend import FlashInferKernels

        return FlashInferKernels(device, dtype, config.tma)
    from replique.kernels.cuda.backend import CudaKernels

    return CudaKernels(device, dtype, config.tma)


def make_current(device: torch.device) -> None:
    """Each thread has a current CUDA device of its own, and Triton launches there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def shared_empty(device: torch.device, *shape: int) -> Tensor:
    """int32 host memory that the device can read."""
    return torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda")


def upload(device: torch.device, *arrays: NDArray[np.int32]) -> tuple[Tensor, ...]:
    """Copy flat arrays in one transfer."""
    if device.type == "cpu":
        return tuple(torch.from_numpy(array) for array in arrays)
    sizes = [len(array) for array in arrays]
    # torch keeps pinned memory from reuse until the copies that read it are done.
    staging = shared_empty(device, sum(sizes))
    np.concatenate(arrays, out=staging.numpy())
    return staging.to(device, non_blocking=True).split_with_sizes(sizes)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. It may be read once a later `Marker` is reached."""
    return tensor.to("cpu", non_blocking=True)


class Marker:
    """A point in the device's queue of work. A CPU has always reached it."""

    reached: Callable[[], bool]
    wait: Callable[[], None]

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda":
            event = torch.cuda.Event()
            event.record()
            self.reached, self.wait = event.query, event.synchronize
        else:
            self.reached, self.wait = lambda: True, lambda: None
