"""A sparse mixture of experts, each a gated MLP."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from replique.inference.models.layers.layer import ForwardPass, Layer, Weights
from replique.inference.models.layers.mlp import MLP, gated_linears
from replique.inference.models.weights import (
    Declared,
    ExpertProducts,
    Linear,
    Norm,
    Parameter,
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
        _check(self.routing, "num_experts_per_tok")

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
        ups, downs = _experts(
            f"{name}.experts",
            hidden,
            self.width,
            self.routing,
            self.activation,
            self.bias,
            self.interleaved,
        )
        return {
            "norm": Norm(f"{self.name}.post_attention_layernorm", self.norm),
            "router": Product(tuple(router), Epilogue(float32=True)),
            **shared_up,
            "up": ups,
            **shared_down,
            "down": downs,
        }

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        kernels, gather, multiply = step.kernels, step.group.gather, step.multiply
        readers = [weights[key] for key in ("router", "up", "shared_up") if key in weights]
        x = step.normalize(hidden, weights["norm"], *readers)

        def routed_up() -> tuple[Routes, Tensor]:
            logits = multiply(x, weights["router"])
            return kernels.experts.route_up(x, logits, self.routing, weights["up"], None)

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


@dataclass(frozen=True, slots=True)
class ExpertsBesideMLP(Layer):
    """Gemma 4's. Each of the two has its own norms, and their sum goes through the MLP's last."""

    mlp: MLP
    width: int
    routing: Routing

    def __post_init__(self) -> None:
        _check(self.routing, "top_k_experts")

    def weights(self) -> dict[str, Declared]:
        name, norm, count = self.mlp.name, self.mlp.norm, self.routing.experts
        whole, added = Split(count, sharding=Sharding.NONE), replace(norm, residual=True)
        router = Linear(f"{name}.router.proj", whole, norm.width, Random(1), quantizable=False)
        scales = f"{name}.router.per_expert_scale"
        ups, downs = _experts(
            f"{name}.experts", norm.width, self.width, self.routing, self.mlp.activation
        )
        return {
            **self.mlp.weights(),
            "mlp_output_norm": Norm(f"{name}.post_feedforward_layernorm_1", norm),
            "router_norm": Norm(f"{name}.router.norm", norm),
            "router": Product((router,), Epilogue(scale=norm.width**-0.5, float32=True)),
            "expert_scales": Parameter(scales, (count,), (whole,), Random(0.1, mean=1)),
            "experts_norm": Norm(f"{name}.pre_feedforward_layernorm_2", norm),
            "experts_up": ups,
            "experts_down": downs,
            "experts_output_norm": Norm(f"{name}.post_feedforward_layernorm_2", added),
        }

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        kernels, gather, normalize = step.kernels, step.group.gather, step.normalize

        def product(norm: str, weight: str) -> Tensor:
            x = normalize(hidden, weights[norm], weights[weight])
            return step.multiply(x, weights[weight])

        def routed_up() -> tuple[Routes, Tensor]:
            up, scales = weights["experts_up"], weights["expert_scales"]
            x = normalize(hidden, weights["experts_norm"], up)
            logits = product("router_norm", "router")
            return kernels.experts.route_up(x, logits, self.routing, up, scales)

        mlp_inner, routed = kernels.concurrently(partial(product, "norm", "up"), routed_up)
        routes, inner = routed
        dense = normalize(step.output(mlp_inner, weights["down"]), weights["mlp_output_norm"])
        sparse = gather(kernels.experts.down(gather(inner), routes, weights["experts_down"], None))
        both = kernels.norm.add(dense, sparse, weights["experts_output_norm"])
        return step.add_normalized(hidden, both, weights)


def _check(routing: Routing, field: str) -> None:
    if not 0 < routing.top_k <= routing.experts:
        raise ValueError(f"{field} must be between 1 and the number of experts")


def _experts(
    name: str,
    hidden: int,
    width: int,
    routing: Routing,
    activation: Activation,
    bias: bool = False,
    interleaved: bool = False,
) -> tuple[ExpertProducts, ExpertProducts]:
    """Gate and up, and then down."""
    up_stack = f"{name}.gate_up_proj", (routing.experts, 2 * width, hidden)
    down_stack = f"{name}.down_proj", (routing.experts, hidden, width)
    first_up, step = (1, 2) if interleaved else (width, 1)
    ups, downs = [], []
    for number in range(routing.experts):
        gate, up, down = gated_linears(f"{name}.{number}", hidden, width, bias)
        gate = replace(gate, stacked_in=StackedIn(*up_stack, number, 0, step, interleaved))
        up = replace(up, stacked_in=StackedIn(*up_stack, number, first_up, step, interleaved))
        down = replace(down, stacked_in=StackedIn(*down_stack, number, transposed=interleaved))
        ups.append(Product((gate, up), Epilogue(activation)))
        downs.append(Product((down,), Epilogue(float32=True)))
    return ExpertProducts(tuple(ups), routing), ExpertProducts(tuple(downs), routing)
