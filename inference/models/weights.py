"""How a layer states its weights.

Loading, random weights, memory estimates and tensor-parallel checks all read these declarations.
Names are transformers' own; a family's `TensorNames` maps other names onto them.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from replique.inference.models.files import Index
from replique.inference.models.rotary import Rotary
from replique.kernels.experts import Routing
from replique.kernels.linear import Epilogue
from replique.kernels.norm import NormSpec


@dataclass(frozen=True, slots=True)
class Random:
    """What `--load-format dummy` draws: `(mean + noise) * gain`, with uniform noise."""

    deviation: float
    mean: float = 0.0
    gain: float = 1.0


class Sharding(Enum):
    """How ranks divide a weight's outputs. Inputs are never divided, so no sum crosses ranks."""

    EVEN = auto()
    REPLICATED = auto()
    """Evenly, or with one unit on several ranks if they outnumber the units: for KV heads."""
    UNEVEN = auto()
    """The last rank may have fewer: for the vocabulary."""
    NONE = auto()
    """Every rank has all, where a weight is too small to be worth a gather."""


@dataclass(frozen=True, slots=True)
class Split:
    """A weight's outputs, and how ranks divide them."""

    size: int
    unit: int = 1
    """Outputs that stay together, such as a head's."""
    sharding: Sharding = Sharding.EVEN
    start: int = 0
    """Where they begin, in a tensor that holds other outputs too."""

    def fits(self, ranks: int) -> bool:
        units = self.size // self.unit
        if self.sharding is Sharding.REPLICATED:
            return units % ranks == 0 or ranks % units == 0
        return self.sharding is not Sharding.EVEN or units % ranks == 0

    def share(self, rank: int, ranks: int) -> slice:
        if self.sharding is Sharding.NONE:
            return slice(self.start, self.start + self.size)
        units = self.size // self.unit
        each = -(-units // ranks)
        first = rank * units // ranks if self.sharding is Sharding.REPLICATED else rank * each
        stop = min(units, first + each)
        return slice(self.start + first * self.unit, self.start + stop * self.unit)

    def widest_share(self, ranks: int) -> int:
        return self.share(0, ranks).stop - self.start


@dataclass(frozen=True, slots=True)
class StackedIn:
    """A tensor of all a layer's experts, which a checkpoint may have in place of one for each."""

    name: str
    shape: tuple[int, int, int]
    """Experts, outputs and inputs."""
    expert: int
    first_row: int = 0
    row_step: int = 1
    transposed: bool = False
    """Whether, as plain floats, it has its inputs before its outputs."""

    def index(self, rows: slice) -> tuple[int, slice]:
        """Where some of a layer's outputs are. The stack of biases has them in the same place."""
        start, stop = (self.first_row + self.row_step * each for each in (rows.start, rows.stop))
        return self.expert, slice(start, stop, self.row_step)

    def transposed_place(self, rows: slice) -> tuple[str, tuple[int, ...], Index]:
        """As `Linear.stored_in`, for a stack that is `transposed`. So is the part that it gives."""
        (experts, outputs, inputs), (expert, columns) = self.shape, self.index(rows)
        return self.name, (experts, inputs, outputs), (expert, slice(None), columns)


@dataclass(frozen=True, slots=True)
class Linear:
    """One `nn.Linear` of the checkpoint."""

    name: str
    outputs: Split
    inputs: int
    random: Random
    bias: bool = False
    quantizable: bool = True
    """False for those that quantisers leave alone. A checkpoint's own tensors overrule it."""
    stacked_in: StackedIn | None = None
    stored_outputs: int = 0
    """Of the whole layer, if `outputs` are only some of them."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored_outputs or self.outputs.size, self.inputs

    def stored_in(self, names: Container[str], rows: slice) -> tuple[str, tuple[int, ...], Index]:
        """The tensor of a checkpoint that has these outputs, its shape, and their place in it.

        compressed-tensors adds `_packed` to that name, and packs the inputs.
        """
        stack = self.stacked_in
        is_stacked = stack and (stack.name in names or f"{stack.name}_packed" in names)
        if stack and is_stacked and not stack.transposed:
            return stack.name, stack.shape, stack.index(rows)
        return f"{self.name}.weight", self.shape, (rows,)

    def bias_stored_in(self, rows: slice) -> tuple[str, tuple[int, ...], Index]:
        if stack := self.stacked_in:
            return f"{stack.name}_bias", stack.shape[:2], stack.index(rows)
        return f"{self.name}.bias", self.shape[:1], (rows,)


@dataclass(frozen=True, slots=True)
class Product:
    """Linear layers that read one input, and run as one matrix product."""

    parts: tuple[Linear, ...]
    epilogue: Epilogue


@dataclass(frozen=True, slots=True)
class ExpertProducts:
    experts: tuple[Product, ...]
    routing: Routing


@dataclass(frozen=True, slots=True)
class Norm:
    name: str
    spec: NormSpec
    random: Random = Random(0.1, mean=1)


@dataclass(frozen=True, slots=True)
class Parameter:
    """A small tensor, held in fp32. A rank has its share of each section of the first axis.

    Once loaded, that axis comes last: a convolution is [taps, channels].
    """

    name: str
    shape: tuple[int, ...]
    sections: tuple[Split, ...]
    random: Random


@dataclass(frozen=True, slots=True)
class Table:
    """An embedding, of which each rank holds some columns, and the LM head that may share it."""

    name: str
    vocab_size: int
    width: Split
    random: Random
    head: Product
    tied: bool


@dataclass(frozen=True, slots=True)
class Embedding:
    """One that no head shares. Each rank holds some columns."""

    name: str
    vocab_size: int
    width: Split
    random: Random


@dataclass(frozen=True, slots=True)
class CacheScales:
    """What one byte of an FP8 cache is multiplied by: fp32 [2], for keys and for values."""

    name: str
    """Of the attention module."""


Declared: TypeAlias = (
    Product | ExpertProducts | Norm | Parameter | Table | Embedding | Rotary | CacheScales
)


def linears(weight: Declared) -> Iterator[Linear]:
    match weight:
        case Product():
            yield from weight.parts
        case ExpertProducts():
            for expert in weight.experts:
                yield from expert.parts


def tensor_shapes(weight: Declared) -> dict[str, tuple[int, ...]]:
    """The tensors of floats that it can be read from: experts both stacked and one by one."""
    shapes: dict[str, tuple[int, ...]] = {}
    match weight:
        case Norm():
            shapes[f"{weight.name}.weight"] = (weight.spec.width,)
        case Parameter():
            shapes[weight.name] = weight.shape
        case Table():
            shapes[f"{weight.name}.weight"] = (weight.vocab_size, weight.width.size)
            shapes |= tensor_shapes(weight.head)
        case Embedding():
            shapes[f"{weight.name}.weight"] = (weight.vocab_size, weight.width.size)
    for linear in linears(weight):
        stack, rows = linear.stacked_in, slice(0, 0)
        if stack and stack.transposed:
            _, shapes[stack.name], _ = stack.transposed_place(rows)
        else:
            shapes[f"{linear.name}.weight"] = linear.shape
            if stack:
                shapes[stack.name] = stack.shape
        if linear.bias:
            name, shape, _ = linear.bias_stored_in(rows)
            shapes[name] = shape
    return shapes


def splits(weight: Declared) -> set[Split]:
    match weight:
        case Table() | Embedding():
            return {weight.width}
        case Parameter():
            return set(weight.sections)
    return {each.outputs for each in linears(weight)}


def row_width(weight: Declared) -> int:
    """The most values that one token has on either side of the weight."""
    match weight:
        case Product():
            outputs = sum(part.outputs.size for part in weight.parts)
            return max(
                weight.parts[0].inputs, outputs // 2 if weight.epilogue.activation else outputs
            )
        case ExpertProducts():
            return weight.routing.top_k * row_width(weight.experts[0])
    return 0
