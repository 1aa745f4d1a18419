"""A sparse mixture of experts, each a gated MLP."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from replique.inference.models.layers.layer import ForwardPass, Layer, Weights
from replique.inference.models.layers.mlp import gated_linears
from replique.inference.models.weights import (
    Declared,
    ExpertProducts,
    Linear,
    Norm,
    Product,
    Random,
    Sharding,
    Split,
    StackedIn,
)
from replique.kernels.experts import Routing
from replique.kernels.linear import Activation, Epilogue
from replique.kernels.norm import NormSpec


@dataclass(frozen=True, slots=True)
class Experts(Layer):
    """Every rank holds a slice of every expert's outputs."""

    name: str
    """Of its block, such as `model.layers.0`."""
    norm: NormSpec
    width: int
    routing: Routing
    activation: Activation = field(default_factory=Activation)
    residual_scale: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.routing.top_k <= self.routing.experts:
            raise ValueError("num_experts_per_tok must be between 1 and the number of experts")

    def weights(self) -> dict[str, Declared]:
        hidden, count = self.norm.width, self.routing.experts
        scores, random = Split(count, sharding=Sharding.NONE), Random(1 / math.sqrt(hidden))
        router = Linear(f"{self.name}.mlp.gate", scores, hidden, random, quantizable=False)
        ups, downs = zip(*map(self._expert, range(count)), strict=True)
        return {
            "norm": Norm(f"{self.name}.post_attention_layernorm", self.norm),
            "router": Product((router,), Epilogue(float32=True)),
            "up": ExpertProducts(ups, self.routing),
            "down": ExpertProducts(downs, self.routing),
        }

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        kernels, gather = step.kernels, step.group.gather
        x = kernels.norm.normalize(hidden, weights["norm"])
        routes = kernels.experts.route(kernels.linear.multiply(x, weights["router"]), self.routing)
        inner = gather(kernels.experts.up(x, routes, weights["up"]))
        residual, scale = step.own_columns(hidden), self.residual_scale
        return gather(kernels.experts.down(inner, routes, weights["down"], residual, scale))

    def _expert(self, number: int) -> tuple[Product, Product]:
        name, hidden, width = f"{self.name}.mlp.experts", self.norm.width, self.width
        ups = f"{name}.gate_up_proj", (self.routing.experts, 2 * width, hidden)
        downs = f"{name}.down_proj", (self.routing.experts, hidden, width)
        gate, up, down = gated_linears(f"{name}.{number}", hidden, width)
        gate = replace(gate, stacked_in=StackedIn(*ups, number))
        up = replace(up, stacked_in=StackedIn(*ups, number, first_row=width))
        down = replace(down, stacked_in=StackedIn(*downs, number))
        return Product((gate, up), Epilogue(self.activation)), Product(
            (down,), Epilogue(float32=True)
        )
