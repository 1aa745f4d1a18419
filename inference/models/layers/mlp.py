"""The gated MLP (SwiGLU or GeGLU)."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from replique.inference.models.layers.layer import ForwardPass, Layer, Weights, output_norm_weights
from replique.inference.models.weights import Declared, Linear, Norm, Product, Random, Split
from replique.kernels.linear import Activation, Epilogue
from replique.kernels.norm import NormSpec


@dataclass(frozen=True, slots=True)
class MLP(Layer):
    name: str
    """Of its block, such as `model.layers.0`."""
    norm: NormSpec
    width: int
    activation: Activation = field(default_factory=Activation)
    bias: bool = False
    residual_scale: float = 1.0
    output_norm: NormSpec | None = None
    """Of the result, before it joins the residual stream."""

    def weights(self) -> dict[str, Declared]:
        gate, up, down = gated_linears(f"{self.name}.mlp", self.norm.width, self.width, self.bias)
        before = "pre_feedforward" if self.output_norm else "post_attention"
        weights: dict[str, Declared] = {
            "norm": Norm(f"{self.name}.{before}_layernorm", self.norm),
            "up": Product((gate, up), Epilogue(self.activation)),
            "down": Product(
                (down,), Epilogue(scale=self.residual_scale, residual=not self.output_norm)
            ),
        }
        if self.output_norm:
            weights |= output_norm_weights(
                self.name, "post_feedforward_layernorm", self.output_norm
            )
        return weights

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        x = step.normalize(hidden, weights["norm"], weights["up"])
        inner = step.multiply(x, weights["up"])
        if self.output_norm:
            return step.add_normalized_output(hidden, inner, weights["down"], weights)
        return step.add_output(hidden, inner, weights["down"])


def gated_linears(name: str, hidden: int, width: int, bias: bool = False) -> list[Linear]:
    """Gate, up and down."""
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return [
        Linear(f"{name}.{part}_proj", Split(outputs), inputs, Random(1 / math.sqrt(inputs)), bias)
        for part, (outputs, inputs) in shapes.items()
    ]
