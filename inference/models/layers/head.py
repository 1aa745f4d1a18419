"""Both ends of a language model: the embedding, and the final norm with the LM head."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from replique.inference.models.group import RankGroup
from replique.inference.models.layers.layer import Weights
from replique.inference.models.weights import (
    Declared,
    Linear,
    Norm,
    Product,
    Random,
    Sharding,
    Split,
    Table,
)
from replique.kernels.backend import Kernels
from replique.kernels.linear import Epilogue
from replique.kernels.norm import NormSpec

_RANDOM_LOGIT_DEVIATION = 3.0


@dataclass(frozen=True, slots=True)
class LanguageHead:
    vocab_size: int
    norm: NormSpec
    tied: bool
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    """If not 0, tanh holds the logits within it."""

    def __post_init__(self) -> None:
        if self.logit_cap < 0:
            raise ValueError("final_logit_softcapping must not be negative")

    def weights(self) -> dict[str, Declared]:
        hidden, random = self.norm.width, Random(1 / self.embedding_scale)
        vocabulary = Split(self.vocab_size, sharding=Sharding.UNEVEN)
        linear = Linear("lm_head", vocabulary, hidden, random, quantizable=False)
        head = Product(
            (linear,), Epilogue(scale=self.logit_scale, float32=True, soft_cap=self.logit_cap)
        )
        # Random gains of both signs keep a tied head from always favouring the token just read.
        gain = _RANDOM_LOGIT_DEVIATION * self.embedding_scale / self.logit_scale
        return {
            "table": Table(
                "model.embed_tokens", self.vocab_size, Split(hidden), random, head, self.tied
            ),
            "norm": Norm("model.norm", self.norm, Random(gain / math.sqrt(hidden))),
        }

    def embed(
        self, token_ids: Tensor, weights: Weights, kernels: Kernels, group: RankGroup
    ) -> Tensor:
        embedding, _ = weights["table"]
        return group.gather(kernels.linear.embed(token_ids, embedding, self.embedding_scale))

    def logits(
        self, hidden: Tensor, weights: Weights, kernels: Kernels, group: RankGroup
    ) -> Tensor:
        """Contiguous fp32 [rows, vocab_size], on every rank."""
        _, head = weights["table"]
        logits = kernels.linear.multiply(
            kernels.norm.normalize(hidden, weights["norm"], head), head
        )
        if missing := -(-self.vocab_size // group.size) - logits.shape[1]:
            logits = torch.nn.functional.pad(logits, (0, missing))
        return group.gather(logits)[:, : self.vocab_size].contiguous()
