"""Gated DeltaNet, the linear attention of Qwen3.5. kernels/recurrent.py has its equations."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from replique.inference.models.layers.layer import ForwardPass, Layer, Weights
from replique.inference.models.weights import (
    Declared,
    Linear,
    Norm,
    Parameter,
    Product,
    Random,
    Sharding,
    Split,
)
from replique.kernels.linear import Epilogue
from replique.kernels.norm import NormSpec
from replique.kernels.recurrent import DeltaNetSpec, DeltaNetWeights


@dataclass(frozen=True, slots=True)
class DeltaNet(Layer):
    name: str
    """Of its block, such as `model.layers.0`."""
    norm: NormSpec
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        if min(self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.conv_width) < 1:
            raise ValueError("the sizes of linear attention must be positive")
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    def weights(self) -> dict[str, Declared]:
        name, hidden = f"{self.name}.linear_attn", self.norm.width
        random, heads = Random(1 / math.sqrt(hidden)), Split(self.value_heads)
        sections = _, _, values = self._sections
        channels = values.start + values.size
        qkv = [
            Linear(f"{name}.in_proj_qkv", each, hidden, random, stored_outputs=channels)
            for each in sections
        ]
        z = Linear(f"{name}.in_proj_z", Split(values.size, self.value_dim), hidden, random)
        b, a = (
            Linear(f"{name}.in_proj_{part}", heads, hidden, random, quantizable=False)
            for part in "ba"
        )
        output = Linear(
            f"{name}.out_proj", Split(hidden), values.size, Random(0.5 / math.sqrt(values.size))
        )
        taps, whole = (channels, 1, self.conv_width), Split(self.value_dim, sharding=Sharding.NONE)
        return {
            "norm": Norm(f"{self.name}.input_layernorm", self.norm),
            "gates": Product((b, a), Epilogue(float32=True)),
            "qkv": Product(tuple(qkv), Epilogue()),
            "z": Product((z,), Epilogue()),
            "convolution": Parameter(f"{name}.conv1d.weight", taps, sections, Random(0.5)),
            # Random heads remember from a few tokens to a few hundred.
            "a_log": Parameter(f"{name}.A_log", (heads.size,), (heads,), Random(1.5, mean=-3)),
            "dt_bias": Parameter(f"{name}.dt_bias", (heads.size,), (heads,), Random(0.5)),
            "gains": Parameter(f"{name}.norm.weight", (whole.size,), (whole,), Random(0.1, mean=1)),
            "output": Product((output,), Epilogue(residual=True)),
        }

    def cache_spec(self, tp_size: int) -> DeltaNetSpec:
        key_heads = self._sections[0].widest_share(tp_size) // self.key_dim
        sizes = self.key_dim, self.value_dim, self.conv_width
        return DeltaNetSpec(key_heads, self.value_heads // tp_size, *sizes, self.norm.epsilon)

    def forward(self, hidden: Tensor, weights: Weights, cache: Any, step: ForwardPass) -> Tensor:
        kernels, recurrent = step.kernels, step.kernels.recurrent
        # "gates" gives the delta rule its b and a. z gates the rule's output.
        products = [weights[name] for name in ("gates", "qkv", "z")]
        x = step.normalize(hidden, weights["norm"], *products)
        to_gates, to_qkv, to_z = (partial(step.multiply, x, each) for each in products)
        rule = DeltaNetWeights(*(weights[name] for name in DeltaNetWeights._fields))
        plan = step.recurrent_plan()
        gates, qkv = kernels.concurrently(to_gates, to_qkv)
        # The delta rule's small kernels leave the memory idle, so z's weight is read beside them.
        z, heads = kernels.concurrently(
            to_z, partial(recurrent.delta_rule, qkv, gates, rule, cache, plan)
        )
        heads = recurrent.gated_norm(heads, z, weights["gains"], cache.spec)
        return step.add_output(hidden, heads, weights["output"])

    @property
    def _sections(self) -> tuple[Split, Split, Split]:
        """Queries, keys and values, within the tensors that hold all three."""
        width = self.key_heads * self.key_dim
        return (
            Split(width, self.key_dim, Sharding.REPLICATED),
            Split(width, self.key_dim, Sharding.REPLICATED, start=width),
            Split(self.value_heads * self.value_dim, self.value_dim, start=2 * width),
        )
