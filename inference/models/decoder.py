"""The decoder of every supported architecture.

Each rank holds a slice of every weight's outputs and gathers the result, so no sum crosses ranks.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from replique.inference.models.config import ExpertConfig, ModelConfig
from replique.inference.models.group import RankGroup, share
from replique.kernels.interface import AttentionPlan, Kernels, KVLayer, Packed, TokenLayout


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Tensor
    qkv: Packed
    head_norms: tuple[Tensor, Tensor, float] | None
    window: int
    output: Packed


@dataclass(frozen=True, slots=True)
class MLP:
    norm: Tensor
    up: Packed
    down: Packed


@dataclass(frozen=True, slots=True)
class Experts:
    norm: Tensor
    config: ExpertConfig
    router: Packed
    """Whole on every rank, as it is too small to be worth a gather."""
    up: Packed
    down: Packed


@dataclass(frozen=True, slots=True)
class Decoder:
    config: ModelConfig
    kernels: Kernels
    group: RankGroup
    rotary: Tensor
    embedding: Packed
    layers: list[tuple[Attention, MLP | Experts]]
    norm: Tensor
    head: Packed

    def forward(
        self,
        token_ids: Tensor,
        layout: TokenLayout,
        cache: list[KVLayer],
        rows: Tensor | None = None,
    ) -> Tensor:
        """Normalised hidden states of `rows`, or of all. Nothing here waits for the device."""
        config, kernels, group = self.config, self.kernels, self.group
        plan = kernels.plan_attention(layout, config.attention_shape(group.size))
        hidden = group.gather(kernels.embed(token_ids, self.embedding, config.embedding_scale))
        for (attention, mlp), pages in zip(self.layers, cache, strict=True):
            heads = self._attend(hidden, attention, pages, plan)
            if rows is not None and attention is self.layers[-1][0]:
                # The other rows have written their last keys and values, and are done.
                hidden, heads = hidden.index_select(0, rows), heads.index_select(0, rows)
            hidden = self._add_projection(hidden, heads, attention.output)
            hidden = self._mlp(hidden, mlp) if isinstance(mlp, MLP) else self._experts(hidden, mlp)
        return self._normalize(hidden, self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """Contiguous fp32 [rows, vocab_size], on every rank."""
        vocab_size = self.config.vocab_size
        logits = self.kernels.logits(hidden, self.head, self.config.logit_scale)
        if missing := -(-vocab_size // self.group.size) - logits.shape[1]:
            logits = torch.nn.functional.pad(logits, (0, missing))
        return self.group.gather(logits)[:, :vocab_size].contiguous()

    def _attend(
        self, hidden: Tensor, layer: Attention, pages: KVLayer, plan: AttentionPlan
    ) -> Tensor:
        kernels = self.kernels
        qkv = kernels.linear(self._normalize(hidden, layer.norm), layer.qkv)
        queries = kernels.rotate_and_store(qkv, self.rotary, pages, plan, layer.head_norms)
        return kernels.attend(queries, pages, plan, self.config.attention_scale, layer.window)

    def _mlp(self, hidden: Tensor, layer: MLP) -> Tensor:
        inner = self.kernels.gated_linear(self._normalize(hidden, layer.norm), layer.up)
        return self._add_projection(hidden, inner, layer.down)

    def _experts(self, hidden: Tensor, layer: Experts) -> Tensor:
        kernels, gather = self.kernels, self.group.gather
        x = self._normalize(hidden, layer.norm)
        scores = kernels.logits(x, layer.router)
        chosen, shares = kernels.route(scores, layer.config.top_k, layer.config.renormalize)
        inner = gather(kernels.expert_up(x, chosen, layer.up))
        residual, scale = self._own_columns(hidden), self.config.residual_scale
        return gather(kernels.expert_down(inner, chosen, shares, layer.down, residual, scale))

    def _add_projection(self, hidden: Tensor, inner: Tensor, weight: Packed) -> Tensor:
        """`hidden + inner @ weight.T`, from this rank's columns of `inner`."""
        gather = self.group.gather
        residual, scale = self._own_columns(hidden), self.config.residual_scale
        return gather(self.kernels.linear(gather(inner), weight, residual, scale))

    def _own_columns(self, hidden: Tensor) -> Tensor:
        if self.group.size == 1:
            return hidden
        return hidden[:, share(self.group, self.config.hidden_size)]

    def _normalize(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return self.kernels.rms_norm(hidden, weight, self.config.norm_epsilon)
