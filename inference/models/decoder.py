"""The forward pass: a loop over the layers that a family chose."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from replique.inference.models.group import RankGroup
from replique.inference.models.layers.layer import Adapted, Attend, ForwardPass, Weights
from replique.inference.models.spec import ModelSpec
from replique.kernels.backend import Kernels
from replique.kernels.layout import TokenLayout
from replique.kernels.lora import LoraStack


class StepAdapters(NamedTuple):
    stacks: list[dict[str, LoraStack]]
    """For each layer, under the keys of its products."""
    slots: Tensor
    """[rows]"""


@dataclass(frozen=True, slots=True)
class Decoder:
    """One rank's weights. Nothing here waits for the device."""

    spec: ModelSpec
    kernels: Kernels
    group: RankGroup
    head_weights: Weights
    layer_weights: list[Weights]

    @property
    def cache_scales(self) -> dict[int, Tensor]:
        """Of each layer whose cache is FP8, by its index."""
        layers = enumerate(self.layer_weights)
        return {index: each["cache_scales"] for index, each in layers if "cache_scales" in each}

    def forward(
        self,
        token_ids: Tensor,
        layout: TokenLayout,
        caches: list[Any],
        rows: Tensor | None = None,
        adapters: StepAdapters | None = None,
        attend: Attend | None = None,
    ) -> Tensor:
        """Hidden states of `rows`, or of all. `caches` has one for each layer, or None."""
        step = ForwardPass(self.kernels, self.group, layout, token_ids)
        step.adapters = adapters.slots if adapters else None
        step.in_place_of_attention = attend
        # Past the last cache, the other rows have nothing left to write.
        last_cached = max(index for index, cache in enumerate(caches) if cache is not None)
        hidden = self.spec.head.embed(token_ids, self.head_weights, self.kernels, self.group)
        for index, layer in enumerate(self.spec.layers):
            step.keep = rows if index == last_cached else None
            weights = self.layer_weights[index]
            if adapters:
                stacks = adapters.stacks[index]
                weights = {**weights, **{key: Adapted(weights[key], stacks[key]) for key in stacks}}
            hidden = layer.forward(hidden, weights, caches[index], step)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.spec.head.logits(hidden, self.head_weights, self.kernels, self.group)
