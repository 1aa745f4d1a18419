"""A sparse mixture of experts, each a gated MLP."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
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
from replique.kernels.experts import Routes, Routing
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
    shared_width: int = 0
    """Of an expert that every token takes, weighted by a gate of its own."""
    bias: bool = False
    """In the router and in every expert."""
    interleaved: bool = False
    """Whether the checkpoint stacks experts as gpt-oss does: transposed, gate and up by turns."""

    def __post_init__(self) -> None:
        if not 0 < self.routing.top_k <= self.routing.experts:
            raise ValueError("num_experts_per_tok must be between 1 and the number of experts")

    def weights(self) -> dict[str, Declared]:
        name, hidden = f"{self.name}.mlp", self.norm.width

        def scorer(part: str, count: int) -> Linear:
            scores, random = Split(count, sharding=Sharding.NONE), Random(1 / math.sqrt(hidden))
            return Linear(f"{name}.{part}", scores, hidden, random, self.bias, quantizable=False)

        router, shared_up, shared_down = [scorer("gate", self.routing.experts)], {}, {}
        if self.shared_width:
            router.append(scorer("shared_expert_gate", 1))
            gate, up, down = gated_linears(f"{name}.shared_expert", hidden, self.shared_width)
            shared_up["shared_up"] = Product((gate, up), Epilogue(self.activation))
            shared_down["shared_down"] = Product((down,), Epilogue(float32=True))
        ups, downs = zip(*map(self._expert, range(self.routing.experts)), strict=True)
        return {
            "norm": Norm(f"{self.name}.post_attention_layernorm", self.norm),
            "router": Product(tuple(router), Epilogue(float32=True)),
            **shared_up,
            "up": ExpertProducts(ups, self.routing),
            **shared_down,
            "down": ExpertProducts(downs, self.routing),
        }

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        kernels, gather, multiply = step.kernels, step.group.gather, step.kernels.linear.multiply
        readers = [weights[key] for key in ("router", "up", "shared_up") if key in weights]
        x = kernels.norm.normalize(hidden, weights["norm"], *readers)

        def routed_up() -> tuple[Routes, Tensor]:
            routes = kernels.experts.route(multiply(x, weights["router"]), self.routing)
            return routes, kernels.experts.up(x, routes, weights["up"])

        if self.shared_width:
            shared_up = partial(multiply, x, weights["shared_up"])
            shared_inner, routed = kernels.concurrently(shared_up, routed_up)
            shared = multiply(gather(shared_inner), weights["shared_down"])
        else:
            shared, routed = None, routed_up()
        routes, inner = routed
        residual, scale = step.own_columns(hidden), self.residual_scale
        return gather(
            kernels.experts.down(gather(inner), routes, weights["down"], residual, scale, shared)
        )

    def _expert(self, number: int) -> tuple[Product, Product]:
        name, hidden, width = f"{self.name}.mlp.experts", self.norm.width, self.width
        ups = f"{name}.gate_up_proj", (self.routing.experts, 2 * width, hidden)
        downs = f"{name}.down_proj", (self.routing.experts, hidden, width)
        gate, up, down = gated_linears(f"{name}.{number}", hidden, width, self.bias)
        first_up, step = (1, 2) if self.interleaved else (width, 1)
        gate = replace(gate, stacked_in=StackedIn(*ups, number, 0, step, self.interleaved))
        up = replace(up, stacked_in=StackedIn(*ups, number, first_up, step, self.interleaved))
        down = replace(down, stacked_in=StackedIn(*downs, number, transposed=self.interleaved))
        return Product((gate, up), Epilogue(self.activation)), Product(
            (down,), Epilogue(float32=True)
        )
