"""Where weights come from: a checkpoint's files, or a seeded generator."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from replique.inference.models.files import Index, TensorFiles
from replique.inference.models.formats import dense, kv_cache
from replique.inference.models.formats.detection import check_tensor_names
from replique.inference.models.formats.format import Reader
from replique.inference.models.random_tensors import RandomTensors
from replique.inference.models.spec import ModelSpec
from replique.inference.models.weights import (
    CacheScales,
    Embedding,
    Linear,
    Norm,
    Parameter,
    Random,
    Table,
)
from replique.kernels.linear import Weight

logger = logging.getLogger(__name__)


class WeightSource(Protocol):
    def norm(self, norm: Norm) -> Tensor: ...

    def parameter(self, parameter: Parameter) -> Tensor:
        """Whole, in fp32."""
        ...

    def cache_scales(self, scales: CacheScales) -> Tensor: ...

    def embedding(self, table: Table | Embedding, index: Index) -> Tensor: ...

    def is_tied(self, table: Table) -> bool:
        """Whether the embedding is also the LM head."""
        ...

    def linear(self, linear: Linear, rows: slice, product: str) -> Weight:
        """The outputs `rows`. `product` names the layers that share this one's input."""
        ...


class Checkpoint:
    def __init__(self, spec: ModelSpec, folder: Path, device: torch.device) -> None:
        self._format = spec.quantization
        self._files = TensorFiles(folder, spec.tensor_names)
        check_tensor_names(spec, self._files.names())
        self._reader = Reader(self._files, spec.dtype, device)
        self._warned_of_bias = False
        declared = [each.name for each in spec.weights if isinstance(each, Norm)]
        if _count_blocks(self._files.names()) > _count_blocks(declared):
            logger.warning("The weights have more layers than config.json, which is followed.")

    def norm(self, norm: Norm) -> Tensor:
        return self._reader.floats(f"{norm.name}.weight", (norm.spec.width,))

    def parameter(self, parameter: Parameter) -> Tensor:
        return replace(self._reader, dtype=torch.float32).floats(parameter.name, parameter.shape)

    def cache_scales(self, scales: CacheScales) -> Tensor:
        return kv_cache.read_scales(self._files, scales.name)

    def embedding(self, table: Table | Embedding, index: Index) -> Tensor:
        name = f"{table.name}.weight"
        if isinstance(table, Table) and table.tied and name not in self._files:
            # Either of two tied tensors may be the one saved.
            name = f"{table.head.parts[0].name}.weight"
        return self._reader.floats(name, (table.vocab_size, table.width.size), index)

    def is_tied(self, table: Table) -> bool:
        """As in transformers, a head that differs from the embedding overrules the config."""
        (head,), files = table.head.parts, self._files
        if not table.tied or (self._format and self._format.holds(files, head)):
            return False
        names = f"{head.name}.weight", f"{table.name}.weight"
        return not all(name in files for name in names) or files.are_equal(*names)

    def linear(self, linear: Linear, rows: slice, product: str) -> Weight:
        if f"{linear.name}.bias" in self._files:  # Quantisers store gpt-oss's experts one by one.
            linear = replace(linear, stacked_in=None)
        packed = self._format if self._format and self._format.holds(self._files, linear) else None
        weight = (packed.read if packed else dense.read)(self._reader, linear, rows)
        if linear.bias:
            return replace(weight, bias=self._reader.floats(*linear.bias_stored_in(rows)))
        self._check_spurious_bias(f"{linear.name}.bias")
        return weight

    def _check_spurious_bias(self, name: str) -> None:
        """AutoGPTQ gives every layer a bias of zeros. As in transformers, the config decides."""
        if self._warned_of_bias or name not in self._files:
            return
        if self._reader.floats(name, self._files.shape(name)).any():
            self._warned_of_bias = True
            logger.warning("Ignoring %s and its like: config.json declares no such bias.", name)


class RandomWeights:
    """For `--load-format dummy`. Each layer declares scales that keep its activations near 1."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._format = spec.quantization
        self._draw = RandomTensors(spec.dtype, device)

    def norm(self, norm: Norm) -> Tensor:
        gains = self._draw.floats(norm.name, (norm.spec.width,), norm.random)
        return gains - 1 if norm.spec.zero_centered else gains

    def parameter(self, parameter: Parameter) -> Tensor:
        draw = replace(self._draw, dtype=torch.float32)
        return draw.floats(parameter.name, parameter.shape, parameter.random)

    def cache_scales(self, scales: CacheScales) -> Tensor:
        return RandomTensors(torch.float32, self._draw.device).floats(
            f"{scales.name}.kv_scale", (2,), Random(0.01, mean=0.05)
        )

    def embedding(self, table: Table | Embedding, index: Index) -> Tensor:
        shape = (table.vocab_size, table.width.size)
        return self._draw.floats(table.name, shape, table.random, index)

    def is_tied(self, table: Table) -> bool:
        return table.tied

    def linear(self, linear: Linear, rows: slice, product: str) -> Weight:
        if self._format and linear.quantizable and self._format.covers(linear):
            weight = self._format.random(self._draw, linear, rows, product)
        else:
            weight = dense.random(self._draw, linear, rows)
        if not linear.bias:
            return weight
        bias = self._draw.floats(f"{linear.name}.bias", linear.shape[:1], Random(0.02), (rows,))
        return replace(weight, bias=bias)


def _count_blocks(names: list[str]) -> int:
    return len({found[1] for name in names if (found := re.match(r"model\.layers\.(\d+)", name))})
