"""Qwen3.5's multi-token prediction (MTP) layer: one more block, which guesses a token further on.

At position p it reads the model's final hidden state at p and the token at p + 1, and predicts the
token at p + 2. Its own output then stands in for the hidden state at p + 1. It shares the model's
embedding and LM head. Its weights are no part of the fingerprint, since it only drafts.
"""

import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from replique.errors import StartupError
from replique.inference.models.decoder import Decoder
from replique.inference.models.families import qwen3_5
from replique.inference.models.files import TensorFiles
from replique.inference.models.layers.attention import Attention
from replique.inference.models.layers.experts import Experts
from replique.inference.models.layers.layer import ForwardPass, PagedCache
from replique.inference.models.layers.mlp import MLP
from replique.inference.models.loading import Loader
from replique.inference.models.sources import Checkpoint, RandomWeights
from replique.inference.models.spec import ModelSpec
from replique.inference.models.weights import Declared, Linear, Norm, Product, Random, Split
from replique.kernels.layout import TokenLayout
from replique.kernels.linear import Epilogue
from replique.kernels.norm import Gains

_BLOCK = "mtp.layers.0"
_NAMES = replace(
    qwen3_5.NAMES, unused=tuple(each for each in qwen3_5.NAMES.unused if each != "mtp.")
)


def mtp_spec(model: ModelSpec) -> ModelSpec:
    """A model of that one block, which has the shapes of the others with full attention."""
    attention = next((each for each in model.layers if isinstance(each, Attention)), None)
    last = model.layers[-1]
    if model.tensor_names != qwen3_5.NAMES or not attention or not isinstance(last, MLP | Experts):
        raise StartupError(
            "The speculative method mtp needs a Qwen3.5 model; drop it, or give a draft model."
        )
    layers = replace(attention, name=_BLOCK), replace(last, name=_BLOCK)
    return replace(model, layers=layers)


def check_mtp_weights(folder: Path) -> None:
    if "mtp.fc.weight" not in TensorFiles(folder, _NAMES):
        raise StartupError(
            f"The weights in {folder} have no MTP layer, which transformers leaves out when it "
            "saves a model; use the original files, or drop the speculative method."
        )


class Mtp:
    """One rank's weights. "States" are hidden states after their model's last norm."""

    def __init__(
        self, spec: ModelSpec, target: Decoder, folder: Path, positions: int, dummy: bool
    ) -> None:
        device = target.kernels.device
        whole = replace(target.spec, tensor_names=_NAMES)
        source = RandomWeights(whole, device) if dummy else Checkpoint(whole, folder, device)
        loader = Loader(source, target.kernels, target.group, positions)
        self._target, self._layers = target, spec.layers
        self._own_weights = loader.load(_own_weights(spec))
        self._layer_weights = [loader.load(layer.weights()) for layer in spec.layers]
        self.weights = [self._own_weights, *self._layer_weights]
        self.cache_scales: Tensor | None = self._layer_weights[0].get("cache_scales")

    @staticmethod
    def weight_bytes(spec: ModelSpec, tp_size: int) -> int:
        block = spec.weight_bytes(tp_size) - replace(spec, layers=()).weight_bytes(tp_size)
        return block + 2 * spec.hidden_size**2 * spec.dtype.itemsize // tp_size

    def target_states(self, hidden: Tensor) -> Tensor:
        return self._normalize(hidden, self._target.head_weights["norm"])

    def store_keys(
        self, states: Tensor, token_ids: Tensor, layout: TokenLayout, cache: PagedCache
    ) -> None:
        """The part of `forward` that later positions depend on."""
        step, weights = self._pass(token_ids, layout), self._layer_weights[0]
        kernels = step.kernels
        x = kernels.norm.normalize(self._join(states, step), weights["norm"], weights["qkv"])
        qkv, plan = kernels.linear.multiply(x, weights["qkv"]), step.attention_plan(cache)
        norms = weights["query_norm"], weights["key_norm"]
        kernels.attention.rotate_and_store(qkv, weights["rotary"], cache.pages, plan, norms)

    def forward(
        self, states: Tensor, token_ids: Tensor, layout: TokenLayout, cache: PagedCache
    ) -> Tensor:
        step = self._pass(token_ids, layout)
        hidden = self._join(states, step)
        for layer, weights in zip(self._layers, self._layer_weights, strict=True):
            hidden = layer.forward(hidden, weights, cache, step)
        return hidden

    def outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The next states, and their logits."""
        target, norm = self._target, self._own_weights["norm"]
        head = {**target.head_weights, "norm": norm}
        logits = target.spec.head.logits(hidden, head, target.kernels, target.group)
        return self._normalize(hidden, norm), logits

    def _join(self, states: Tensor, step: ForwardPass) -> Tensor:
        target, own = self._target, self._own_weights
        head = target.spec.head
        embedded = head.embed(step.token_ids, target.head_weights, step.kernels, step.group)
        halves = (
            self._normalize(embedded, own["embedding_norm"]),
            self._normalize(states, own["hidden_norm"]),
        )
        return step.group.gather(step.kernels.linear.multiply(torch.cat(halves, 1), own["fc"]))

    def _pass(self, token_ids: Tensor, layout: TokenLayout) -> ForwardPass:
        return ForwardPass(self._target.kernels, self._target.group, layout, token_ids)

    def _normalize(self, x: Tensor, gains: Gains) -> Tensor:
        normalized: Tensor = self._target.kernels.norm.normalize(x, gains)
        return normalized


def _own_weights(model: ModelSpec) -> dict[str, Declared]:
    hidden, norm = model.hidden_size, model.head.norm
    random = Random(1 / math.sqrt(2 * hidden))
    fc = Linear("mtp.fc", Split(hidden), 2 * hidden, random, quantizable=False)
    return {
        "embedding_norm": Norm("mtp.pre_fc_norm_embedding", norm),
        "hidden_norm": Norm("mtp.pre_fc_norm_hidden", norm),
        "fc": Product((fc,), Epilogue()),
        "norm": Norm("mtp.norm", norm, Random(1 / math.sqrt(hidden))),
    }
