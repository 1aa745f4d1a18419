"""Building one rank's decoder, a weight at a time."""

import ctypes
import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from replique.errors import StartupError
from replique.inference.models.checkpoint import CheckpointWeights
from replique.inference.models.config import ExpertConfig, ModelConfig
from replique.inference.models.decoder import MLP, Attention, Decoder, Experts
from replique.inference.models.dummy import VERSION as DUMMY_VERSION
from replique.inference.models.dummy import DummyWeights
from replique.inference.models.files import TensorFiles
from replique.inference.models.group import RankGroup, share
from replique.inference.models.quantized import dequantize
from replique.kernels.interface import DenseWeight, Kernels, Packed, Weight

logger = logging.getLogger(__name__)

_ALL = slice(None)


class WeightSource(Protocol):
    def norm(self, name: str, width: int) -> Tensor: ...

    def is_tied(self) -> bool:
        """Whether the embedding is also the LM head."""
        ...

    def embedding(self, rows: slice, columns: slice) -> DenseWeight: ...

    def linear(self, name: str, shape: tuple[int, int], rows: slice, bias: bool = False) -> Weight:
        """The outputs `rows` of a layer whose whole shape is (outputs, inputs)."""
        ...


def load_decoder(
    config: ModelConfig,
    folder: Path,
    kernels: Kernels,
    group: RankGroup,
    *,
    max_model_len: int,
    dummy: bool = False,
    progress: bool = True,
) -> Decoder:
    config.check_tp_size(group.size)
    device = kernels.device
    source = DummyWeights(config, device) if dummy else CheckpointWeights(config, folder, device)
    loader = _Loader(config, source, kernels, group)
    quiet = not progress or group.rank != 0
    layers = []
    try:
        embedding, head = loader.tables()
        with tqdm(range(config.layers), "Loading weights", unit="layer", disable=quiet) as indices:
            for index in indices:
                layers.append((loader.attention(index), loader.feed_forward(index)))
                _return_freed_host_memory()
        norm = source.norm("model.norm", config.hidden_size)
        rotary = config.rotary.table(max_model_len).to(device)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(
            f"The weights ({config.weight_bytes(group.size) / 2**30:.1f} GiB a rank) do not fit in "
            f"the free memory of {device}; free some, raise the tensor-parallel size or use a "
            "quantised model."
        ) from error
    if device.type == "cuda":
        torch.cuda.empty_cache()  # The KV cache is sized from what is free.
    return Decoder(config, kernels, group, rotary, embedding, layers, norm, head)


def weights_digest(config: ModelConfig, folder: Path, dummy: bool) -> str:
    """Of the weights' content and of every setting that shapes the model's arithmetic."""
    settings = dataclasses.asdict(config)
    del settings["max_positions"]
    # Random weights come from torch's generator.
    content = (
        f"dummy {DUMMY_VERSION} {torch.__version__}" if dummy else TensorFiles(folder).digest()
    )
    text = json.dumps([settings, content], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def _return_freed_host_memory() -> None:
    """glibc keeps the gaps between packed weights, which can add a third to a model's size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@dataclass(frozen=True, slots=True)
class _Loader:
    config: ModelConfig
    source: WeightSource
    kernels: Kernels
    group: RankGroup

    def tables(self) -> tuple[Packed, Packed]:
        """The embedding, cut along the hidden size, and the LM head, cut along the vocabulary."""
        config, pack = self.config, self.kernels.pack
        embedding = pack([self.source.embedding(_ALL, share(self.group, config.hidden_size))])
        if not self.source.is_tied():
            return embedding, pack([self._linear("lm_head", config.vocab_size, config.hidden_size)])
        if self.group.size == 1:
            return embedding, embedding
        return embedding, pack([self.source.embedding(share(self.group, config.vocab_size), _ALL)])

    def attention(self, index: int) -> Attention:
        config, source = self.config, self.source
        name, hidden = f"model.layers.{index}.self_attn", config.hidden_size
        query_width = config.query_heads * config.head_dim
        kv_shape = (config.kv_heads * config.head_dim, hidden)
        first = self.group.rank * config.kv_heads // self.group.size
        last = first + config.attention_shape(self.group.size).kv_heads
        kv_rows = slice(first * config.head_dim, last * config.head_dim)
        qkv = [
            self._linear(f"{name}.q_proj", query_width, hidden, config.qkv_bias),
            source.linear(f"{name}.k_proj", kv_shape, kv_rows, config.qkv_bias),
            source.linear(f"{name}.v_proj", kv_shape, kv_rows, config.qkv_bias),
        ]
        output = self._linear(f"{name}.o_proj", hidden, query_width, config.output_bias)
        head_norms = None
        if config.head_norms:
            query, key = (source.norm(f"{name}.{part}_norm", config.head_dim) for part in "qk")
            head_norms = (query, key, config.norm_epsilon)
        return Attention(
            norm=source.norm(f"model.layers.{index}.input_layernorm", hidden),
            qkv=self.kernels.pack(_made_alike(name, qkv)),
            head_norms=head_norms,
            window=config.windows[index],
            output=self.kernels.pack([output]),
        )

    def feed_forward(self, index: int) -> MLP | Experts:
        config, layer = self.config, f"model.layers.{index}"
        norm = self.source.norm(f"{layer}.post_attention_layernorm", config.hidden_size)
        if config.experts and index in config.experts.layers:
            return self._experts(f"{layer}.mlp", norm, config.experts)
        gate_and_up = self._gate_and_up(f"{layer}.mlp", config.mlp_width)
        down = self._down(f"{layer}.mlp", config.mlp_width)
        return MLP(norm, self._pack_gated(gate_and_up), self.kernels.pack(down))

    def _experts(self, name: str, norm: Tensor, experts: ExpertConfig) -> Experts:
        shape = (experts.count, self.config.hidden_size)
        router = self.source.linear(f"{name}.gate", shape, slice(0, experts.count))
        up = self._stack(name, experts, self._gate_and_up, self._pack_gated)
        down = self._stack(name, experts, self._down, self.kernels.pack)
        return Experts(norm, experts, self.kernels.pack([router]), up, down)

    def _stack(
        self,
        name: str,
        experts: ExpertConfig,
        read: Callable[[str, int], list[Weight]],
        pack: Callable[[list[Weight]], Packed],
    ) -> Packed:
        names = [f"{name}.experts.{number}" for number in range(experts.count)]
        packed, formats = [], set()
        for expert in names:
            parts = read(expert, experts.width)
            formats.add(_format(parts[0]))
            packed.append(pack(parts))
        if len(formats) > 1:
            _report_unlike(name)
            packed = [pack(list(map(dequantize, read(expert, experts.width)))) for expert in names]
        return self.kernels.pack_experts(packed)

    def _gate_and_up(self, name: str, width: int) -> list[Weight]:
        hidden, bias = self.config.hidden_size, self.config.mlp_bias
        gate = self._linear(f"{name}.gate_proj", width, hidden, bias)
        return _made_alike(name, [gate, self._linear(f"{name}.up_proj", width, hidden, bias)])

    def _down(self, name: str, width: int) -> list[Weight]:
        hidden, bias = self.config.hidden_size, self.config.mlp_bias
        return [self._linear(f"{name}.down_proj", hidden, width, bias)]

    def _pack_gated(self, parts: list[Weight]) -> Packed:
        return self.kernels.pack_gated(*parts)

    def _linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Weight:
        return self.source.linear(name, (outputs, inputs), share(self.group, outputs), bias)


def _made_alike(name: str, parts: list[Weight]) -> list[Weight]:
    """Parts that one kernel call computes must be quantised in the same way, or not at all."""
    schemes = {(_format(part), _input_order(part)) for part in parts}
    if len(schemes) == 1:
        return parts
    _report_unlike(name)
    return list(map(dequantize, parts))


def _format(weight: Weight) -> tuple[int, int] | None:
    return None if isinstance(weight, DenseWeight) else (weight.bits, weight.group_size)


def _input_order(weight: Weight) -> bytes | None:
    if isinstance(weight, DenseWeight) or weight.order is None:
        return None
    return weight.order.cpu().numpy().tobytes()


def _report_unlike(name: str) -> None:
    logger.warning("The parts of %s are quantised differently, so they are held unpacked.", name)
