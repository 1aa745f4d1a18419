"""What one step computes and what it gives back, as plain data."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from replique.core.request import GenerationRequest, TokenLogprobs
from replique.inference.masks.source import SessionMasks
from replique.inference.pooling import Rows

UNSEEN = -1
"""In a draft, a token that a model has left in the device's history and the host has not read."""


class PageGroup(NamedTuple):
    """The attention layers that have one window and one size of page."""

    window: int = 0
    """How many positions a query sees. 0 means all."""
    page_bytes: int = 1
    """Of one layer."""
    tables: int = 1
    """Layers that share a block share a page table, so a page takes this many blocks."""


@dataclass(frozen=True, slots=True)
class Capacity:
    """What the device has room for."""

    blocks: int
    """In the cache's pool. A block holds one page of keys and values, for one table's layers."""
    page_size: int
    sequences: int
    step_tokens: int
    step_drafts: int
    """Drafted tokens in a step. Each costs a row of logits."""
    pages_per_slot: int = 0
    """The columns of one page table. A slot's block table has these tables, then its state."""
    state_blocks: int = 0
    """What one sequence's recurrent state takes of the pool."""
    page_groups: tuple[PageGroup, ...] = (PageGroup(),)
    """Those without a window come first."""
    adapters: int = 0

    @property
    def page_tables(self) -> int:
        return sum(group.tables for group in self.page_groups)

    def tables_of(self, group: int) -> range:
        first = sum(each.tables for each in self.page_groups[:group])
        return range(first, first + self.page_groups[group].tables)


class Piece(NamedTuple):
    """Consecutive positions of one sequence. Drafted tokens come last."""

    number: int
    """The sequence's."""
    request: GenerationRequest
    slot: int
    start: int
    end: int
    samples: int = 0
    """How many of its last positions predict a token that is sampled: none, or 1 + the draft."""
    draft: tuple[int, ...] = ()
    scored: range = range(0)
    """Prompt positions whose logprobs it yields."""

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def first_sampled(self) -> int:
        """The position of the first token that it samples."""
        return self.end + 1 - self.samples


class Admission(NamedTuple):
    """A sequence that takes a slot: a row of the device's tables."""

    slot: int
    request: GenerationRequest
    tokens: "array[int]"
    stop_ids: frozenset[int]


class NewBlocks(NamedTuple):
    """Entries of a slot's block table, from one column on."""

    slot: int
    column: int
    blocks: list[int]


class Fold(NamedTuple):
    """The position of a slot's recurrent state before a step, and after it."""

    since: int
    to: int


class AdapterContent(Protocol):
    """An adapter's weights on the host."""

    @property
    def digest(self) -> str: ...


@dataclass(slots=True)
class Plan:
    pieces: list[Piece] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    new_blocks: list[NewBlocks] = field(default_factory=list)
    drafted: int = 0
    """How many drafted tokens the pieces hold."""
    folds: dict[int, Fold] = field(default_factory=dict)
    """By slot."""
    copies: list[tuple[list[int], list[int]]] = field(default_factory=list)
    """States to copy before the step, in this order: from some blocks to others."""
    cleared: list[int] = field(default_factory=list)
    """New pages to zero after the copies, because they last held a state or other-sized pages."""
    adapter_loads: list[tuple[int, AdapterContent]] = field(default_factory=list)
    """Adapters to put in the device's slots for them, before the step."""
    adapters: dict[int, int] = field(default_factory=dict)
    """The slot of a sequence's adapter, by its own slot."""


@dataclass(slots=True)
class Sampled:
    """A step's results on the host, by sequence number."""

    tokens: dict[int, list[int]] = field(default_factory=dict)
    """A sequence whose mask came too late has none."""
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    masks: dict[int, SessionMasks] = field(default_factory=dict)
    """The masks that constrained sequences were sampled under."""
    outputs: dict[int, Rows] = field(default_factory=dict)
    """A pooling model's, in place of prompt logprobs."""
