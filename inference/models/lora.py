"""The adapters on one rank's device: a stack of slots beside each of the layers' products.

A rank holds all of each lora_A, and the outputs of lora_B that it holds of the weight. So no sum
crosses ranks.
"""

from collections.abc import Iterator, Mapping

from torch import Tensor

from replique.inference.models.decoder import Decoder
from replique.inference.models.spec import ModelSpec
from replique.inference.models.weights import Linear, Product
from replique.kernels.lora import LoraStack


def adaptable_linears(model: ModelSpec) -> Iterator[Linear]:
    """All but the LM head and routed experts."""
    for weight in model.weights:
        if isinstance(weight, Product):
            yield from weight.parts


def adapter_bytes(model: ModelSpec, rank: int, tp_size: int) -> int:
    """What one slot takes on one rank."""
    widths = (each.inputs + each.outputs.widest_share(tp_size) for each in adaptable_linears(model))
    return rank * sum(widths) * model.dtype.itemsize


def split_matrices(
    values: Tensor, ranks: Mapping[str, int], shapes: Mapping[str, tuple[int, int]]
) -> dict[str, tuple[Tensor, Tensor]]:
    """Views of an adapter's flat values: each layer's a, [rank, inputs], and b, [rank, outputs]."""
    sizes = [rank * width for name, rank in ranks.items() for width in reversed(shapes[name])]
    runs = iter(values.split_with_sizes(sizes))
    return {
        name: (next(runs).view(rank, -1), next(runs).view(rank, -1)) for name, rank in ranks.items()
    }


class LoraSlots:
    def __init__(self, decoder: Decoder, adapters: int, rank: int) -> None:
        model, kernels, group = decoder.spec, decoder.kernels, decoder.group
        self._shapes = {each.name: each.shape for each in adaptable_linears(model)}
        self._shares: dict[LoraStack, list[tuple[str, slice]]] = {}
        self.stacks: list[dict[str, LoraStack]] = []
        """For each layer, under the keys of its `weights()`."""
        for layer, packed in zip(model.layers, decoder.layer_weights, strict=True):
            self.stacks.append({})
            for key, weight in layer.weights().items():
                if not isinstance(weight, Product):
                    continue
                shares = [(p.name, p.outputs.share(group.rank, group.size)) for p in weight.parts]
                sizes = [share.stop - share.start for _, share in shares]
                stack = LoraStack.empty(
                    sizes, weight.parts[0].inputs, adapters, rank, model.dtype, kernels.device
                )
                kernels.lora.attach(packed[key], stack)
                self.stacks[-1][key], self._shares[stack] = stack, shares

    def size_of(self, ranks: Mapping[str, int]) -> int:
        return sum(rank * sum(self._shapes[name]) for name, rank in ranks.items())

    def put(self, slot: int, ranks: Mapping[str, int], values: Tensor) -> None:
        """In place, so that CUDA graphs find it."""
        own = split_matrices(values, ranks, self._shapes)
        for stack, shares in self._shares.items():
            parts = [
                (own[name][0], own[name][1][:, share]) if name in own else None
                for name, share in shares
            ]
            stack.put(slot, parts)
