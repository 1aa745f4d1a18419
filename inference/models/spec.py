"""A model as data: its layers, and what follows from their weights."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from replique.core.pooling import Pooler
from replique.errors import StartupError
from replique.inference.models.files import TensorFiles, TensorNames
from replique.inference.models.formats.format import WeightFormat
from replique.inference.models.layers.head import LanguageHead
from replique.inference.models.layers.layer import CacheSpec, Layer
from replique.inference.models.layers.pooling import PoolingHead
from replique.inference.models.weights import (
    Declared,
    Embedding,
    ExpertProducts,
    Linear,
    Norm,
    Parameter,
    Table,
    linears,
    row_width,
    splits,
)


@dataclass(frozen=True, slots=True)
class Architecture:
    """What a family makes of a config."""

    head: LanguageHead
    layers: tuple[Layer, ...]
    """Usually two for each block: attention or DeltaNet, then an MLP or experts."""
    max_positions: int


@dataclass(frozen=True)
class ModelSpec:
    head: LanguageHead
    layers: tuple[Layer, ...]
    max_positions: int
    dtype: torch.dtype
    quantization: WeightFormat | None
    tensor_names: TensorNames

    @property
    def vocab_size(self) -> int:
        return self.head.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.head.norm.width

    @cached_property
    def pooler(self) -> Pooler | None:
        """None if the model generates."""
        last = self.layers[-1]
        return last.pooler if isinstance(last, PoolingHead) else None

    @cached_property
    def weights(self) -> list[Declared]:
        declared = [self.head.weights(), *(layer.weights() for layer in self.layers)]
        return [weight for each in declared for weight in each.values()]

    @cached_property
    def widest_row(self) -> int:
        """The most values that one token has in any activation."""
        return max(map(row_width, self.weights))

    def cache_specs(self, tp_size: int) -> list[CacheSpec | None]:
        return [layer.cache_spec(tp_size) for layer in self.layers]

    def check_tp_size(self, tp_size: int) -> None:
        divided = set().union(*map(splits, self.weights))
        fitting = [
            n for n in range(1, self.hidden_size + 1) if all(each.fits(n) for each in divided)
        ]
        if tp_size not in fitting:
            raise StartupError(
                f"A tensor-parallel size of {tp_size} does not divide this model's heads and layer "
                f"widths; use one of {', '.join(map(str, fitting))}."
            )

    def weight_bytes(self, tp_size: int, folder: Path | None = None) -> int:
        """About how much memory one rank's weights take.

        The tensors in `folder` show which layers are quantised. The config only approximates that.
        """
        files = TensorFiles(folder, self.tensor_names) if folder and self.quantization else None
        total = 0.0
        for weight in self.weights:
            total += sum(self.linear_bytes(each, tp_size, files) for each in linears(weight))
            if isinstance(weight, Norm):
                total += weight.spec.width * self.dtype.itemsize
            elif isinstance(weight, Parameter):
                total += 4 * math.prod(weight.shape) / tp_size
            elif isinstance(weight, Embedding):
                total += (
                    weight.vocab_size * weight.width.widest_share(tp_size) * self.dtype.itemsize
                )
            elif isinstance(weight, Table):
                copies = 1 if weight.tied and tp_size == 1 else 2
                total += copies * self.linear_bytes(weight.head.parts[0], tp_size)
        return int(total)

    def bytes_read(self, tp_size: int) -> float:
        """About how much of one rank's weights a pass with one token reads."""
        total = 0.0
        for weight in self.weights:
            parts = linears(weight.head if isinstance(weight, Table) else weight)
            size = sum(self.linear_bytes(each, tp_size) for each in parts)
            if isinstance(weight, ExpertProducts):
                size *= weight.routing.top_k / weight.routing.experts
            total += size
        return total

    def linear_bytes(self, linear: Linear, tp_size: int, files: TensorFiles | None = None) -> float:
        row_bytes: float = linear.inputs * self.dtype.itemsize
        if (packed := self.quantization) and (
            packed.holds(files, linear) if files else linear.quantizable and packed.covers(linear)
        ):
            row_bytes = packed.row_bytes(linear, self.dtype)
        return linear.outputs.widest_share(tp_size) * row_bytes
