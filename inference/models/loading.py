"""Building one rank's decoder from what its layers declare, a weight at a time."""

import ctypes
import logging
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from replique.errors import StartupError
from replique.inference.models.compaction import Compactor
from replique.inference.models.decoder import Decoder
from replique.inference.models.formats.dense import dequantize
from replique.inference.models.group import RankGroup
from replique.inference.models.layers.layer import Weights
from replique.inference.models.rotary import Rotary
from replique.inference.models.sources import Checkpoint, RandomWeights, WeightSource
from replique.inference.models.spec import ModelSpec
from replique.inference.models.weights import (
    CacheScales,
    Declared,
    Embedding,
    ExpertProducts,
    Norm,
    Parameter,
    Product,
    Split,
    Table,
)
from replique.kernels.backend import Kernels
from replique.kernels.linear import DenseWeight, Epilogue, Packed, QuantizedWeight, Weight

logger = logging.getLogger(__name__)

_ALL = slice(None)


def load_decoder(
    spec: ModelSpec,
    folder: Path,
    kernels: Kernels,
    group: RankGroup,
    *,
    max_model_len: int,
    dummy: bool = False,
    progress: bool = True,
) -> Decoder:
    spec.check_tp_size(group.size)
    device = kernels.device
    source = RandomWeights(spec, device) if dummy else Checkpoint(spec, folder, device)
    loader = Loader(source, kernels, group, max_model_len)
    quiet = not progress or group.rank != 0
    try:
        with tqdm(spec.layers, "Loading weights", unit="layer", disable=quiet) as layers:
            head, *weights = loader.load_all(each.weights() for each in chain([spec.head], layers))
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(
            f"The weights ({spec.weight_bytes(group.size) / 2**30:.1f} GiB a rank) do not fit in "
            f"the free memory of {device}; free some, raise the tensor-parallel size or use a "
            "quantised model."
        ) from error
    if device.type == "cuda":
        torch.cuda.empty_cache()  # The KV cache is sized from what is free.
    return Decoder(spec, kernels, group, head, weights)


class Loader:
    def __init__(
        self, source: WeightSource, kernels: Kernels, group: RankGroup, positions: int = 0
    ) -> None:
        self._source, self._kernels, self._group = source, kernels, group
        self._positions = positions
        self._rotary_tables: dict[Rotary, Tensor] = {}
        self._compactor = Compactor(kernels.device) if kernels.device.type == "cuda" else None

    def load(self, declared: Mapping[str, Declared]) -> Weights:
        return self.load_all([declared])[0]

    def load_all(self, layers: Iterable[Mapping[str, Declared]]) -> list[Weights]:
        loaded = list(map(self._load_layer, layers))
        if self._compactor:
            self._compactor.flush()
        return loaded

    def _load_layer(self, declared: Mapping[str, Declared]) -> Weights:
        shared = set(self._rotary_tables)
        weights = {key: self.load_one(weight) for key, weight in declared.items()}
        if self._compactor:
            self._compactor.add(
                weights[key]
                for key, weight in declared.items()
                if not (isinstance(weight, Rotary) and weight in shared)
            )
        return_freed_host_memory()
        return weights

    def load_one(self, weight: Declared) -> Any:
        match weight:
            case Norm():
                return self._kernels.norm.pack(weight.spec, self._source.norm(weight))
            case Parameter():
                whole = self._source.parameter(weight)
                share = torch.cat([whole[self._share(each)] for each in weight.sections])
                return share if share.ndim == 1 else share.flatten(1).T.contiguous()
            case Product():
                return self._kernels.linear.pack(self._read(weight), weight.epilogue)
            case ExpertProducts():
                return self._experts(weight)
            case Table():
                return self._table(weight)
            case Embedding():
                values = self._source.embedding(weight, (_ALL, self._share(weight.width)))
                # Packed as an LM head is, which is how the self-test knows an embedding.
                return self._kernels.linear.pack([DenseWeight(values)], Epilogue(float32=True))
            case CacheScales():
                return self._source.cache_scales(weight).to(self._kernels.device)
            case Rotary():
                if weight not in self._rotary_tables:
                    self._rotary_tables[weight] = weight.table(self._positions).to(
                        self._kernels.device
                    )
                return self._rotary_tables[weight]

    def _read(self, product: Product) -> list[Weight]:
        """Parts that one kernel call computes must be quantised in the same way, or not at all."""
        name = _name(product)
        parts = [
            self._source.linear(each, self._share(each.outputs), name) for each in product.parts
        ]
        if len(parts) == 1 or len({(_format(part), _input_order(part)) for part in parts}) == 1:
            return parts
        _report_unlike(name)
        return self._dequantize(parts)

    def _experts(self, weight: ExpertProducts) -> Packed:
        pack, packed, formats = self._kernels.linear.pack, [], set()
        for expert in weight.experts:
            parts = self._read(expert)
            formats.add(_format(parts[0]))
            packed.append(pack(parts, expert.epilogue))
        if len(formats) > 1:
            _report_unlike(_name(weight.experts[0]).partition(".experts.")[0])
            packed = [
                pack(self._dequantize(self._read(each)), each.epilogue) for each in weight.experts
            ]
        return self._kernels.experts.pack(packed, weight.routing)

    def _table(self, table: Table) -> tuple[Packed, Packed]:
        """The embedding, cut along the hidden size, and the LM head, cut along the vocabulary."""

        def pack(rows: slice, columns: slice) -> Packed:
            values = self._source.embedding(table, (rows, columns))
            return self._kernels.linear.pack([DenseWeight(values)], table.head.epilogue)

        embedding = pack(_ALL, self._share(table.width))
        if not self._source.is_tied(table):
            return embedding, self.load_one(table.head)
        if self._group.size == 1:
            return embedding, embedding
        return embedding, pack(self._share(table.head.parts[0].outputs), _ALL)

    def _dequantize(self, parts: list[Weight]) -> list[Weight]:
        return [dequantize(part, self._kernels.dtype) for part in parts]

    def _share(self, split: Split) -> slice:
        return split.share(self._group.rank, self._group.size)


def _name(product: Product) -> str:
    """Its one layer's name, or the module that holds its parts."""
    name = product.parts[0].name
    return name if len(product.parts) == 1 else name.rpartition(".")[0]


def _format(weight: Weight) -> object:
    return (weight.bits, weight.group_size) if isinstance(weight, QuantizedWeight) else type(weight)


def _input_order(weight: Weight) -> bytes | None:
    if not isinstance(weight, QuantizedWeight) or weight.order is None:
        return None
    return weight.order.cpu().numpy().tobytes()


def _report_unlike(name: str) -> None:
    logger.warning("The parts of %s are quantised differently, so they are held unpacked.", name)


def return_freed_host_memory() -> None:
    """glibc keeps the gaps between packed weights, which can add a third to a model's size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
