"""A checkpoint's weights, under Llama's and Qwen's names whatever the files call them."""

import logging
import re
from pathlib import Path

import torch
from torch import Tensor

from replique.errors import StartupError
from replique.inference.models.config import ModelConfig
from replique.inference.models.files import Index, TensorFiles
from replique.inference.models.quantized import QuantizedReader
from replique.kernels.interface import DenseWeight, Weight

logger = logging.getLogger(__name__)

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_EXPERT = re.compile(r"(.+)\.mlp\.experts\.(\d+)\.(gate|up|down)_proj")
_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
_ROUTER_NAMES = (
    "block_sparse_moe.gate",
    "block_sparse_moe.router.layer",
    "block_sparse_moe.router",
)
# All of a layer's experts in one tensor: Granite's names, then those of transformers 5.
_STACKED_NAMES = (
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
    ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
)


class CheckpointWeights:
    def __init__(self, config: ModelConfig, folder: Path, device: torch.device) -> None:
        self._config = config
        self._device = device
        self._files = TensorFiles(folder)
        self._warned_of_bias = False
        if f"model.layers.{config.layers}.input_layernorm.weight" in self._files:
            logger.warning("The weights have more layers than config.json, which is followed.")

    def norm(self, name: str, width: int) -> Tensor:
        return self._read(f"{name}.weight", (width,))

    def is_tied(self) -> bool:
        """As in transformers, a head that differs from the embedding overrules the config."""
        files = self._files
        if not self._config.tied_embedding or "lm_head.qweight" in files:
            return False
        return _HEAD not in files or _EMBEDDING not in files or files.are_equal(_HEAD, _EMBEDDING)

    def embedding(self, rows: slice, columns: slice) -> DenseWeight:
        name = _EMBEDDING
        if self._config.tied_embedding and name not in self._files:
            name = _HEAD  # Either of two tied tensors may be the one that was saved.
        shape = (self._config.vocab_size, self._config.hidden_size)
        return DenseWeight(self._read(name, shape, (rows, columns)))

    def linear(self, name: str, shape: tuple[int, int], rows: slice, bias: bool = False) -> Weight:
        if stacked := self._stacked_expert(name, shape, rows):
            return stacked
        name = self._stored_name(name)
        offsets = self._read(f"{name}.bias", shape[:1], (rows,)) if bias else None
        if not bias:
            self._check_spurious_bias(f"{name}.bias")
        if f"{name}.qweight" not in self._files:
            return DenseWeight(self._read(f"{name}.weight", shape, (rows,)), offsets)
        config = self._config
        if config.quantization is None:
            raise StartupError(
                f"The weights in {self._files.folder} are quantised but nothing says how; "
                "add the model's quantize_config.json."
            )
        reader = QuantizedReader(self._files, config.quantization, config.dtype, self._device)
        return reader.read(name, shape, rows, offsets)

    def _read(self, name: str, shape: tuple[int, ...], index: Index = ()) -> Tensor:
        return self._files.read(name, shape, self._config.dtype, self._device, index)

    def _stored_name(self, name: str) -> str:
        others = []
        if expert := _EXPERT.fullmatch(name):
            layer, number, part = expert.groups()
            others = [f"{layer}.block_sparse_moe.experts.{number}.{_MIXTRAL_NAMES[part]}"]
        elif name.endswith(".mlp.gate"):
            others = [name.removesuffix("mlp.gate") + router for router in _ROUTER_NAMES]
        return next(filter(self._has_linear, others), name)

    def _has_linear(self, name: str) -> bool:
        return f"{name}.weight" in self._files or f"{name}.qweight" in self._files

    def _stacked_expert(self, name: str, shape: tuple[int, int], rows: slice) -> DenseWeight | None:
        expert = _EXPERT.fullmatch(name)
        if expert is None or self._config.experts is None:
            return None
        layer, number, part = expert.groups()
        names = (f"{layer}.{down if part == 'down' else up}" for up, down in _STACKED_NAMES)
        stacked = next((each for each in names if each in self._files), None)
        if stacked is None:
            return None
        outputs, inputs = shape
        if part == "up":  # Its rows follow the gate's.
            rows = slice(outputs + rows.start, outputs + rows.stop)
        whole = (self._config.experts.count, outputs if part == "down" else 2 * outputs, inputs)
        return DenseWeight(self._read(stacked, whole, (int(number), rows)))

    def _check_spurious_bias(self, name: str) -> None:
        """AutoGPTQ gives every layer a bias of zeros. As in transformers, the config decides."""
        if self._warned_of_bias or name not in self._files:
            return
        if self._read(name, self._files.shape(name)).any():
            self._warned_of_bias = True
            logger.warning("Ignoring %s and its like: config.json declares no such bias.", name)
