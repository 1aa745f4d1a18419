"""A plan as flat arrays: all that a rank needs for its part of a forward pass."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replique.inference.scheduling.plan import Piece, Plan

Ints = NDArray[np.int32]

MAX_SINGLE_ROWS = 16
"""Pieces up to this long attend row by row, like decode, so that a CUDA graph can run them."""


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

    @classmethod
    def from_plan(cls, plan: Plan, tables: Tables) -> "Step":
        # Single rows come first, as `TokenLayout` has them.
        ordered = sorted(plan.pieces, key=lambda piece: piece.size > MAX_SINGLE_ROWS)
        origins: dict[int, int] = {}  # By slot: the row that position 0 would have.
        chunks: list[int] = []
        spans: list[int] = []
        row = 0
        for piece in ordered:
            origins[piece.slot] = row - piece.start
            if piece.size > MAX_SINGLE_ROWS:
                chunks += (row, piece.size, piece.slot, piece.start)
            if fold := plan.folds.get(piece.slot):
                spans += (row, piece.slot, fold.since, piece.start, piece.end, fold.to)
            row += piece.size

        sampled: list[int] = []
        scored: list[int] = []
        for piece in plan.pieces:
            origin = origins[piece.slot]
            sampled += range(origin + piece.end - piece.samples, origin + piece.end)
            if piece.scored:
                scored += range(origin + piece.scored.start - 1, origin + piece.scored.stop - 1)

        counts = [piece.size for piece in ordered]
        slots = np.repeat(_ints(list(origins)), counts)
        positions = np.arange(row, dtype=np.int32) - np.repeat(_ints([*origins.values()]), counts)
        indices, values = _table_writes(plan, tables)
        copies = [block for pair in plan.copies for blocks in pair for block in blocks]
        lists = (chunks, sampled, scored, spans, copies, plan.cleared)
        return cls(indices, values, slots, positions, *map(_ints, lists))

    @property
    def single_rows(self) -> int:
        return int(self.chunks[0]) if len(self.chunks) else len(self.slots)

    def to_bytes(self) -> bytes:
        return np.concatenate([_ints([len(part) for part in self]), *self]).tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Step":
        sizes, body = np.split(np.frombuffer(data, np.int32).copy(), [len(cls._fields)])
        return cls(*np.split(body, np.cumsum(sizes)[:-1]))


def _table_writes(plan: Plan, tables: Tables) -> tuple[Ints, Ints]:
    runs: list[tuple[int, Ints]] = []
    for admission in plan.admissions:
        runs.append((tables.token_index(admission.slot, 0), np.array(admission.tokens, np.int32)))
    for slot, column, blocks in plan.new_blocks:
        runs.append((tables.block_index(slot, column), _ints(blocks)))
    if plan.drafted:
        runs += [_draft_run(piece, tables) for piece in plan.pieces if piece.draft]
    indices = [np.arange(start, start + len(values), dtype=np.int32) for start, values in runs]
    empty = _ints([])
    return np.concatenate([empty, *indices]), np.concatenate([empty, *(run[1] for run in runs)])


def _draft_run(piece: Piece, tables: Tables) -> tuple[int, Ints]:
    return tables.token_index(piece.slot, piece.end - len(piece.draft)), _ints(list(piece.draft))


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)
