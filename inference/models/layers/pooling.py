"""The last layer of a reward or embedding model, in place of the LM head."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from replique.core.pooling import Pooler
from replique.inference.models.layers.layer import ForwardPass, Layer, Weights
from replique.inference.models.weights import (
    Declared,
    Linear,
    Norm,
    Product,
    Random,
    Sharding,
    Split,
)
from replique.kernels.linear import Epilogue
from replique.kernels.norm import NormSpec


@dataclass(frozen=True, slots=True)
class PoolingHead(Layer):
    """The final norm and any classifier, whole on every rank. It ends the residual stream."""

    norm: NormSpec
    pooler: Pooler
    classifier: Literal["none", "linear", "relu"] = "none"
    """"relu" is Qwen2's reward head: two linear layers with a ReLU between."""
    bias: bool = False

    def weights(self) -> dict[str, Declared]:
        weights: dict[str, Declared] = {"norm": Norm("model.norm", self.norm)}
        if self.classifier == "relu":
            weights["inner"] = self._product("score.0", self.norm.width, Epilogue())
        if self.classifier != "none":
            name = "score.2" if self.classifier == "relu" else "score"
            weights["score"] = self._product(name, self.pooler.width, Epilogue(float32=True))
        return weights

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        normalize, multiply = step.normalize, step.multiply
        if self.classifier == "none":
            return normalize(hidden, weights["norm"])
        if self.classifier == "linear":
            return multiply(normalize(hidden, weights["norm"], weights["score"]), weights["score"])
        inner = multiply(normalize(hidden, weights["norm"], weights["inner"]), weights["inner"])
        return multiply(inner.relu_(), weights["score"])  # A ReLU rounds nothing.

    def _product(self, name: str, outputs: int, epilogue: Epilogue) -> Product:
        whole, inputs = Split(outputs, sharding=Sharding.NONE), self.norm.width
        random = Random(1 / math.sqrt(inputs))
        return Product((Linear(name, whole, inputs, random, self.bias, False),), epilogue)
