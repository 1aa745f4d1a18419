"""Per-layer embeddings: each block of a small Gemma 4 gets an input of its own for every token."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from replique.inference.models.layers.layer import ForwardPass, Layer, Weights, output_norm_weights
from replique.inference.models.weights import (
    Declared,
    Embedding,
    Linear,
    Norm,
    Product,
    Random,
    Sharding,
    Split,
)
from replique.kernels.linear import Activation, Epilogue
from replique.kernels.norm import NormSpec


@dataclass(frozen=True, slots=True)
class PerLayerEmbedding(Layer):
    """The first layer. It makes all the blocks' inputs, and leaves the residual stream as it is."""

    vocab_size: int
    hidden_size: int
    blocks: int
    norm: NormSpec
    """As wide as one block's input."""

    def weights(self) -> dict[str, Declared]:
        outputs, hidden = Split(self.blocks * self.norm.width), self.hidden_size
        projection = Linear("model.per_layer_model_projection", outputs, hidden, Random(1))
        random = Random(1 / math.sqrt(self.norm.width))
        return {
            "table": Embedding("model.embed_tokens_per_layer", self.vocab_size, outputs, random),
            "projection": Product((projection,), Epilogue(scale=hidden**-0.5)),
            "norm": Norm("model.per_layer_projection_norm", self.norm),
        }

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        linear, width = step.kernels.linear, self.norm.width
        embedded = linear.embed(step.token_ids, weights["table"], math.sqrt(width))
        projected = step.multiply(hidden, weights["projection"])
        embedded, projected = (
            step.group.gather(each).view(-1, width) for each in (embedded, projected)
        )
        inputs = step.kernels.norm.add(embedded, projected, weights["norm"])
        step.per_layer_inputs = inputs.view(len(hidden), self.blocks, width)
        return hidden


@dataclass(frozen=True, slots=True)
class PerLayerInput(Layer):
    """The residual stream gates the block's input, which is then projected onto it."""

    name: str
    """Of its block, such as `model.layers.0`."""
    index: int
    width: int
    activation: Activation
    output_norm: NormSpec

    def weights(self) -> dict[str, Declared]:
        def whole(name: str, outputs: int, inputs: int) -> tuple[Linear]:
            split, random = Split(outputs, sharding=Sharding.NONE), Random(1 / math.sqrt(inputs))
            return (Linear(f"{self.name}.{name}", split, inputs, random),)

        hidden, gating = self.output_norm.width, Epilogue(residual=True, gating=self.activation)
        # An input is a sum of two parts over sqrt(2). The factor costs nothing here.
        projection = whole("per_layer_projection", hidden, self.width)
        return {
            "gate": Product(whole("per_layer_input_gate", self.width, hidden), gating),
            "output": Product(projection, Epilogue(scale=math.sqrt(0.5))),
            **output_norm_weights(self.name, "post_per_layer_input_norm", self.output_norm),
        }

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        assert step.per_layer_inputs is not None
        multiply = step.multiply
        inner = multiply(hidden, weights["gate"], step.per_layer_inputs[:, self.index])
        return step.add_normalized(hidden, multiply(inner, weights["output"]), weights)
