"""The arithmetic of a decoder, as every backend provides it.

The contract: the order of each floating-point sum depends on the weight's full shape and the
token's absolute position, and on nothing else. So a row's bits do not follow its neighbours, the
row count, the thread count, or which slice of a weight's outputs a rank holds.

Activations are contiguous `[rows, width]` tensors of the model's dtype, indices are int32, and all
live on `Kernels.device` unless their type is a NumPy array. No method waits for the device.
"""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

import torch

from replique.kernels.attention import AttentionKernels
from replique.kernels.experts import ExpertKernels
from replique.kernels.linear import LinearKernels
from replique.kernels.lora import LoraKernels
from replique.kernels.norm import NormKernels
from replique.kernels.recurrent import RecurrentKernels
from replique.kernels.sampling import SamplingKernels

Minor = TypeVar("Minor")
Major = TypeVar("Major")


class Kernels(Protocol):
    """Each part remembers the specs of what it packs or attaches, and `prepare` checks those."""

    device: torch.device
    dtype: torch.dtype
    linear: LinearKernels
    lora: LoraKernels
    norm: NormKernels
    experts: ExpertKernels
    attention: AttentionKernels
    recurrent: RecurrentKernels
    sampling: SamplingKernels

    def allocate(self, size: int) -> torch.Tensor:
        """Zeroed bytes for the cache."""
        ...

    def concurrently(
        self, minor: Callable[[], Minor], major: Callable[[], Major]
    ) -> tuple[Minor, Major]:
        """Run two independent pieces of work, without collectives. They may overlap."""
        return minor(), major()

    def identity(self) -> Mapping[str, str]:
        """Whatever here may change bits, for the fingerprint."""
        ...

    def prepare(self, max_rows: int) -> None:
        """Once the weights and the cache exist: compile for their shapes, and run self-tests."""
        ...
