"""A plan as flat arrays: all that a rank needs for its part of a forward pass."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from replique.inference.scheduling.plan import UNSEEN, Piece, Plan
from replique.kernels.lora import NO_ADAPTER

Ints = NDArray[np.int32]

MAX_SINGLE_ROWS = 16
"""Pieces up to this long attend row by row, like decode, so that a CUDA graph can run them."""
NO_CHUNKS = np.empty((0, 4), np.int32)


@dataclass(frozen=True, slots=True)
class Tables:
    """The layout of the one int32 buffer that stays on the device: block table, then token history.

    Both have a row for each slot and a spare one for padding. Steps only send what has changed, and
    the sampler appends to the history itself, so a token need not visit the host to be fed back.
    """

    slots: int
    blocks_per_slot: int
    tokens_per_slot: int

    @property
    def history_start(self) -> int:
        return (self.slots + 1) * self.blocks_per_slot

    @property
    def size(self) -> int:
        return self.history_start + (self.slots + 1) * self.tokens_per_slot

    def block_index(self, slot: int, column: int) -> int:
        return slot * self.blocks_per_slot + column

    def token_index(self, slot: int, position: int) -> int:
        return self.history_start + slot * self.tokens_per_slot + position


class Columns(NamedTuple):
    """Some fields of a list of pieces."""

    slots: Ints
    starts: Ints
    ends: Ints
    samples: Ints

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Columns":
        return cls(
            _ints([piece.slot for piece in pieces]),
            _ints([piece.start for piece in pieces]),
            _ints([piece.end for piece in pieces]),
            _ints([piece.samples for piece in pieces]),
        )


class Step(NamedTuple):
    write_indices: Ints
    """Entries of the `Tables` buffer to set before the step."""
    write_values: Ints
    slots: Ints
    positions: Ints
    chunks: Ints
    """`TokenLayout.chunks`, flattened."""
    sampled_rows: Ints
    """Rows whose logits go to the sampler, in the plan's order."""
    scored_rows: Ints
    """Rows that predict a prompt token whose logprob is wanted, in the plan's order."""
    spans: Ints
    """`TokenLayout.spans`, flattened. A model without recurrent layers has none."""
    copies: Ints
    """`Plan.copies`, flattened."""
    cleared: Ints
    adapters: Ints
    """The slot of each row's adapter. Empty if no row has one."""

    @classmethod
    def from_plan(cls, plan: Plan, tables: Tables) -> Self:
        slots, starts, ends, samples = Columns.of(plan.pieces)
        sizes = ends - starts
        is_chunk = sizes > MAX_SINGLE_ROWS
        order = is_chunk.argsort(kind="stable")  # Single rows come first, as in `TokenLayout`.
        first_rows = np.empty_like(sizes)
        first_rows[order] = sizes[order].cumsum() - sizes[order]
        origins = first_rows - starts  # The row that each one's position 0 would have.

        scored: list[int] = []
        for piece, origin in zip(plan.pieces, origins.tolist(), strict=True):
            if piece.scored:
                scored += range(origin + piece.scored.start - 1, origin + piece.scored.stop - 1)
        spans = _ints([])
        if plan.folds:
            since = _ints([plan.folds[piece.slot].since for piece in plan.pieces])
            to = _ints([plan.folds[piece.slot].to for piece in plan.pieces])
            spans = np.array([first_rows, slots, since, starts, ends, to]).T[order].ravel()
        adapters = _ints([])
        if plan.adapters and not plan.adapters.keys().isdisjoint(own := slots.tolist()):
            adapters = _ints([plan.adapters.get(slot, NO_ADAPTER) for slot in own])
            adapters = adapters[order].repeat(sizes[order])
        return cls(
            *_table_writes(plan, tables),
            slots=slots[order].repeat(sizes[order]),
            positions=ranges(starts[order], sizes[order]),
            chunks=np.array([first_rows, sizes, slots, starts]).T[is_chunk].ravel(),
            sampled_rows=ranges(origins + ends - samples, samples),
            scored_rows=_ints(scored),
            spans=spans,
            copies=_ints([block for pair in plan.copies for blocks in pair for block in blocks]),
            cleared=_ints(plan.cleared),
            adapters=adapters,
        )

    @property
    def single_rows(self) -> int:
        return int(self.chunks[0]) if len(self.chunks) else len(self.slots)

    def to_bytes(self) -> bytes:
        return np.concatenate([_ints([len(part) for part in self]), *self]).tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        sizes, body = np.split(np.frombuffer(data, np.int32).copy(), [len(cls._fields)])
        return cls(*np.split(body, np.cumsum(sizes)[:-1]))


class DraftStep(Step):
    """A pass of the model that drafts."""

    __slots__ = ()


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Runs of consecutive numbers, one after another."""
    numbers = (starts + counts - counts.cumsum(dtype=np.int32)).repeat(counts)
    numbers += np.arange(len(numbers), dtype=np.int32)
    return numbers


def _table_writes(plan: Plan, tables: Tables) -> tuple[Ints, Ints]:
    runs: list[tuple[int, Sequence[int]]] = []
    runs += [(tables.token_index(each.slot, 0), each.tokens) for each in plan.admissions]
    runs += [(tables.block_index(slot, column), blocks) for slot, column, blocks in plan.new_blocks]
    if plan.drafted:
        runs += [_draft_run(piece, tables) for piece in plan.pieces if _has_draft_to_send(piece)]
    if not runs:
        return _ints([]), _ints([])
    values = array("i")
    for _, run in runs:
        values.extend(run)
    indices = ranges(_ints([start for start, _ in runs]), _ints([len(run) for _, run in runs]))
    return indices, np.asarray(values, np.int32)


def _has_draft_to_send(piece: Piece) -> bool:
    return bool(piece.draft) and piece.draft[0] != UNSEEN


def _draft_run(piece: Piece, tables: Tables) -> tuple[int, Sequence[int]]:
    return tables.token_index(piece.slot, piece.end - len(piece.draft)), piece.draft


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)
