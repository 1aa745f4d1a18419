"""Seeded random weights, for benchmarks and tests that have only a config."""

import math
import zlib

import torch
from torch import Tensor

from replique.inference.models.config import ModelConfig
from replique.kernels.interface import DenseWeight, QuantizedWeight, Weight

VERSION = 1
"""Part of the fingerprint. Raise it when the values change."""

_LEVELS = 127
_LOGIT_DEVIATION = 3.0
_SCORE_DEVIATION = 3.0


class DummyWeights:
    """Each tensor is drawn whole from its name's seed and then cut, so all ranks agree.

    Scales keep activations near 1 and attention sharp. Flat attention would add nearly the same
    vector at every position, and the output would soon repeat itself.
    """

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self._config = config
        self._device = device

    def norm(self, name: str, width: int) -> Tensor:
        config = self._config
        if name == "model.norm":
            # Mixed signs keep a tied head from always favouring the token just read.
            gain = _LOGIT_DEVIATION * config.embedding_scale / config.logit_scale
            return self._uniform(name, (width,), gain / math.sqrt(width))
        weight = 1 + self._uniform(name, (width,), 0.1)
        return weight * self._query_gain() if name.endswith("q_norm") else weight

    def is_tied(self) -> bool:
        return self._config.tied_embedding

    def embedding(self, rows: slice, columns: slice) -> DenseWeight:
        return self._table("model.embed_tokens", rows, columns)

    def linear(self, name: str, shape: tuple[int, int], rows: slice, bias: bool = False) -> Weight:
        if name == "lm_head":
            return self._table(name, rows, slice(None))
        gain = {"q_proj": self._query_gain(), "o_proj": 0.5}.get(name.rpartition(".")[2], 1.0)
        deviation = gain / math.sqrt(shape[1])
        offsets = self._uniform(f"{name}.bias", shape[:1], 0.02, rows) if bias else None
        if self._config.quantization is None or name.endswith(".mlp.gate"):
            return DenseWeight(self._uniform(name, shape, deviation, rows), offsets)
        return self._quantized(name, shape, rows, deviation, offsets)

    def _quantized(
        self, name: str, shape: tuple[int, int], rows: slice, deviation: float, bias: Tensor | None
    ) -> QuantizedWeight:
        quantization = self._config.quantization
        assert quantization is not None
        outputs, inputs = shape
        group_size = inputs
        if 0 < quantization.group_size < inputs:
            group_size = math.gcd(quantization.group_size, inputs)
        groups, middle = (outputs, inputs // group_size), 1 << quantization.bits - 1
        codes = self._integers(name, shape, 1, 2 * middle - 1, torch.uint8)[rows].clone()
        spread = 0 if quantization.symmetric else 1
        zeros = middle + self._integers(f"{name}.zeros", groups, -spread, spread, torch.int16)[rows]
        step = deviation * math.sqrt(3) / middle
        scales = step + self._uniform(f"{name}.scales", groups, step / 10, rows)
        order = None
        if quantization.desc_act and group_size < inputs:
            # Layers that read the same input are ordered alike, as a quantiser leaves them.
            block, _, part = name.rpartition(".")
            seed = zlib.crc32((name if part in ("o_proj", "down_proj") else block).encode())
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))
            order = order.to(self._device, torch.int32)
        return QuantizedWeight(codes, scales, zeros, quantization.bits, group_size, order, bias)

    def _query_gain(self) -> float:
        return _SCORE_DEVIATION / (self._config.attention_scale * math.sqrt(self._config.head_dim))

    def _table(self, name: str, rows: slice, columns: slice) -> DenseWeight:
        config = self._config
        shape = (config.vocab_size, config.hidden_size)
        return DenseWeight(self._uniform(name, shape, 1 / config.embedding_scale, rows, columns))

    def _uniform(self, name: str, shape: tuple[int, ...], deviation: float, *part: slice) -> Tensor:
        levels = self._integers(name, shape, -_LEVELS, _LEVELS, torch.int8)[part]
        values = levels.to(self._config.dtype, memory_format=torch.contiguous_format)
        return values.mul_(deviation * math.sqrt(3) / _LEVELS)

    def _integers(
        self, name: str, shape: tuple[int, ...], lowest: int, highest: int, dtype: torch.dtype
    ) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(shape, dtype=dtype, device=self._device)
        return values.random_(lowest, highest + 1, generator=generator)
