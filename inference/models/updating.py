"""Changing one rank's weights where they lie, so that CUDA graphs still find them.

Each declared weight is loaded and packed as at the start, and then takes the old one's place.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from replique.errors import StartupError
from replique.inference.models.compaction import tensors_of
from replique.inference.models.decoder import Decoder
from replique.inference.models.files import Index
from replique.inference.models.loading import Loader, return_freed_host_memory
from replique.inference.models.rotary import Rotary
from replique.inference.models.sources import Checkpoint, WeightSource
from replique.inference.models.weights import (
    CacheScales,
    Declared,
    Embedding,
    ExpertProducts,
    Linear,
    Norm,
    Parameter,
    Product,
    Table,
    tensor_shapes,
)
from replique.kernels.linear import DenseWeight


class Updater:
    """A trial changes nothing, and raises whatever the update would."""

    def __init__(self, decoder: Decoder, in_place: bool) -> None:
        """Without `in_place`, a new weight replaces the old: a CPU's holds its own addresses."""
        self._decoder, self._in_place = decoder, in_place
        layers: list[Any] = [decoder.head_weights, *decoder.layer_weights]
        places = [(layer, key) for layer in layers for key in layer]
        self._weights = [
            (weight, layer, key)
            for weight, (layer, key) in zip(decoder.spec.weights, places, strict=True)
            if not isinstance(weight, Rotary)
        ]

    def from_folder(self, folder: Path, trial: bool) -> None:
        source = Checkpoint(self._decoder.spec, folder, self._decoder.kernels.device)
        for weight, layer, key in self._weights:
            self._replace(weight, layer, key, source, trial)
        return_freed_host_memory()

    def from_tensors(
        self, names: Collection[str], fetch: Callable[[str], Tensor], tied: bool, trial: bool
    ) -> None:
        """Every rank calls `fetch` with the same names in the same order, even after an error."""
        error = None
        for index in sorted({index for name in names for index in self._readers[name]}):
            weight, layer, key = self._weights[index]
            given = {name: fetch(name) for name in tensor_shapes(weight) if name in names}
            source = _GivenTensors(self._decoder, given, tied, weight, layer[key])
            try:
                self._replace(weight, layer, key, source, trial)
            except torch.OutOfMemoryError as raised:
                error = raised.with_traceback(None)
        if error:
            raise error

    @cached_property
    def _readers(self) -> dict[str, list[int]]:
        """For each tensor's name, the weights that it goes into."""
        readers: dict[str, list[int]] = {}
        for index, (weight, _, _) in enumerate(self._weights):
            for name in tensor_shapes(weight):
                readers.setdefault(name, []).append(index)
        return readers

    def _replace(
        self, weight: Declared, layer: dict[str, Any], key: str, source: WeightSource, trial: bool
    ) -> None:
        decoder = self._decoder
        old, new = layer[key], Loader(source, decoder.kernels, decoder.group).load_one(weight)
        targets, values = tensors_of(old), tensors_of(new)
        if len(targets) != len(values) or _layout(old) != _layout(new):
            raise StartupError(
                f"{next(iter(tensor_shapes(weight)))} is tied or quantised otherwise than in the "
                "served weights; start again to serve it."
            )
        if trial:
            return
        if not self._in_place and not isinstance(weight, CacheScales):  # The cache holds those.
            layer[key] = new
            return
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)


class _GivenTensors(WeightSource):
    """One weight's new tensors. What it has of others is read back from the packed weight."""

    def __init__(
        self, decoder: Decoder, given: Mapping[str, Tensor], tied: bool, weight: Declared, old: Any
    ) -> None:
        self._kernels, self._group = decoder.kernels, decoder.group
        self._given, self._tied, self._weight, self._old = given, tied, weight, old

    def norm(self, norm: Norm) -> Tensor:
        return self._read(f"{norm.name}.weight")

    def parameter(self, parameter: Parameter) -> Tensor:
        return self._given[parameter.name].to(self._kernels.device, torch.float32)

    def cache_scales(self, scales: CacheScales) -> Tensor:
        return self._old

    def embedding(self, table: Table | Embedding, index: Index) -> Tensor:
        if (name := f"{table.name}.weight") in self._given:
            return self._read(name, index)
        return self._kernels.linear.unpack(self._old[0]).values

    def is_tied(self, table: Table) -> bool:
        return self._tied

    def linear(self, linear: Linear, rows: slice, product: str) -> DenseWeight:
        name, _, index = linear.stored_in(self._given, rows)
        if (stack := linear.stacked_in) and stack.transposed and stack.name in self._given:
            values = self._read(stack.name, stack.transposed_place(rows)[2]).T.contiguous()
        else:
            values = self._read(name, index) if name in self._given else self._kept[linear].values
        if not linear.bias:
            return DenseWeight(values)
        name, _, index = linear.bias_stored_in(rows)
        if name in self._given:
            return DenseWeight(values, self._read(name, index))
        return DenseWeight(values, self._kept[linear].bias)

    def _read(self, name: str, index: Index = ()) -> Tensor:
        """A copy, since the trainer goes on changing its own."""
        kernels, part = self._kernels, self._given[name][index]
        return part.to(
            kernels.device, kernels.dtype, copy=True, memory_format=torch.contiguous_format
        )

    @cached_property
    def _kept(self) -> dict[Linear, DenseWeight]:
        kept = {}
        for expert, (product, packed) in enumerate(self._products()):
            whole, start = self._kernels.linear.unpack(packed, expert), 0
            for part in product.parts:
                share = part.outputs.share(self._group.rank, self._group.size)
                rows = slice(start, start := start + share.stop - share.start)
                bias = None if whole.bias is None else whole.bias[rows]
                kept[part] = DenseWeight(whole.values[rows], bias)
        return kept

    def _products(self) -> Iterator[tuple[Product, Any]]:
        match self._weight:
            case Product():
                yield self._weight, self._old
            case ExpertProducts(experts):
                yield from ((each, self._old) for each in experts)
            case Table():
                yield self._weight.head, self._old[1]


def _layout(value: Any) -> Any:
    """All of a packed weight but its values."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, tuple):
        return [_layout(each) for each in value]
    if dataclasses.is_dataclass(value):
        return [_layout(getattr(value, each.name)) for each in dataclasses.fields(value)]
    return value
