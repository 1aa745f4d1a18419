"""What a weight format provides."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from replique.inference.models.files import Index, TensorFiles
from replique.inference.models.random_tensors import RandomTensors
from replique.inference.models.weights import Linear
from replique.kernels.linear import Weight

SUPPORTED = (
    "MXFP4, FP8, compressed-tensors in int4 or int8, GPTQ at 4 or 8 bits and AWQ (gemm) at 4 bits "
    "work"
)


@dataclass(frozen=True, slots=True)
class Reader:
    """A checkpoint's tensors, on their way to one device in the model's dtype."""

    files: TensorFiles
    dtype: torch.dtype
    device: torch.device

    def floats(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        return self.files.read(name, shape, self.dtype, self.device, index)


class WeightFormat(Protocol):
    """A frozen dataclass of a checkpoint's settings. Its fields go into the fingerprint."""

    @property
    def method(self) -> str: ...

    def covers(self, linear: Linear) -> bool:
        """Whether the settings put this layer in the format, for when there are no files."""
        ...

    def holds(self, files: TensorFiles, linear: Linear) -> bool:
        """Whether the checkpoint stores this layer in the format, and not as plain floats."""
        ...

    def read(self, reader: Reader, linear: Linear, rows: slice) -> Weight:
        """The outputs `rows`, without their bias."""
        ...

    def random(self, draw: RandomTensors, linear: Linear, rows: slice, product: str) -> Weight:
        """The same for `--load-format dummy`. `product` names the layers that share its input."""
        ...

    def row_bytes(self, linear: Linear, dtype: torch.dtype) -> float:
        """The memory that one output takes."""
        ...


def setting(settings: dict[str, Any], *names: str, default: Any = None) -> Any:
    """The first that is set. Quantisers have renamed their fields over time."""
    return next((settings[name] for name in names if settings.get(name) is not None), default)
