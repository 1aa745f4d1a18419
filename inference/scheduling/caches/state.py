"""The cache of recurrent layers: one state for each sequence, and checkpoints of it for reuse.

A state sums up a whole prefix. Unlike pages, it cannot be shared, cut back, or read by another
sequence within the step that computes it. So the prefix cache holds copies, and only where a later
request is likely to resume: near the end of a prompt or a reply, and where prompts branch.
"""

from collections.abc import Callable
from dataclasses import dataclass

from replique.core.folding import CHUNK, MAX_UNFOLDED
from replique.inference.scheduling.caches.group import CacheGroup
from replique.inference.scheduling.caches.hashes import PrefixHashes
from replique.inference.scheduling.caches.pool import BlockPool
from replique.inference.scheduling.plan import Capacity, Fold, NewBlocks, Plan
from replique.inference.scheduling.sequence import Sequence

_MARGIN = 16
"""A chat's next turn often rewrites the last tokens, so a checkpoint keeps this far back."""
_REPLY_INTERVAL = 64
"""Nobody knows where a reply will end, so its checkpoint moves along this many tokens at a time."""


@dataclass(slots=True)
class _Held:
    blocks: list[int]
    folded: int
    """The position of the stored state, once the steps planned so far have run."""
    promised: dict[int, bytes]
    """The checkpoints that its prompt is yet to leave, by position, with their hashes."""
    in_prompt: tuple[int, ...] = ()
    """The checkpoints that it resumed from or promised."""
    due: bool = False
    """Whether the stored state is to be copied before it moves on."""
    in_reply: int = 0
    """The position of its reply's newest checkpoint."""
    replaced: int = 0
    """The position of the one before, until that is discarded."""


class State(CacheGroup):
    def __init__(
        self,
        pool: BlockPool,
        capacity: Capacity,
        hashes: PrefixHashes | None,
        match_pages: Callable[[Sequence, int], int],
    ) -> None:
        self._pool, self._hashes, self._match_pages = pool, hashes, match_pages
        self._page_size, self._size = capacity.page_size, capacity.state_blocks
        self._column = capacity.pages_per_slot * capacity.page_tables
        self._held: dict[int, _Held] = {}
        self._promising: dict[int, _Held] = {}

    def match(self, sequence: Sequence, limit: int) -> int:
        ends = range(limit - limit % self._page_size, 0, -self._page_size) if self._hashes else ()
        return next((end for end in ends if self._find(sequence, end)), 0)

    def should_wait(self, sequence: Sequence, hit: int) -> bool:
        return any(
            hit < position <= sequence.reusable and self._hash(sequence, position) == promise
            for held in self._promising.values()
            for position, promise in held.promised.items()
        )

    def blocks_to_start(self, sequence: Sequence, hit: int) -> int:
        return self._size

    def start(self, sequence: Sequence, hit: int, plan: Plan) -> None:
        checkpoint = self._find(sequence, hit) if hit else []
        self._pool.touch(checkpoint)
        held = self._held[sequence.number] = _Held(self._pool.allocate_raw(self._size), hit, {})
        plan.new_blocks.append(NewBlocks(sequence.slot, self._column, held.blocks))
        if checkpoint:
            plan.copies.append((checkpoint, held.blocks))
        if self._hashes:
            branch = self._match_pages(sequence, sequence.reusable)
            ending = sequence.prompt_length - _MARGIN
            positions = (each - each % self._page_size for each in (branch, ending))
            held.promised = {each: self._hash(sequence, each) for each in positions if each > hit}
            held.in_prompt = (hit, *held.promised)
        if held.promised:
            self._promising[sequence.number] = held

    def step_limit(self, sequence: Sequence) -> int:
        """The state must stop at its next checkpoint, and keeps few inputs past where it stops."""
        checkpoint = self._next_checkpoint(sequence, self._held[sequence.number])
        return checkpoint + MAX_UNFOLDED if checkpoint < sequence.known else sequence.max_length

    def rewind(self, sequence: Sequence, position: int) -> int:
        return min(position, self._held[sequence.number].folded + MAX_UNFOLDED)

    def commit(self, sequence: Sequence, plan: Plan) -> None:
        held, piece = self._held[sequence.number], plan.pieces[-1]
        if held.due:
            self._save(sequence, held, plan)
        if held.replaced and len(sequence.tokens) >= held.in_reply + _MARGIN:
            self._pool.discard(self._find(sequence, held.replaced))
            held.replaced = 0

        final = piece.end - len(piece.draft)
        if sequence.request.grammar:  # A late mask has the last token computed again.
            final = min(final, len(sequence.tokens) - 1)
        fold_to = final - final % CHUNK
        if fold_to > held.folded:
            checkpoint = self._next_checkpoint(sequence, held)
            fold_to, held.due = min(fold_to, checkpoint), fold_to >= checkpoint
        plan.folds[piece.slot] = fold = Fold(held.folded, max(fold_to, held.folded))
        held.folded = fold.to

    def release(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence.number)
        self._promising.pop(sequence.number, None)
        if held.due and held.folded <= len(sequence.tokens):
            self._publish(held.blocks, self._hash(sequence, held.folded))
        # Pages start to age only now, and they are of no use without a checkpoint.
        for position in filter(None, (held.in_reply, *held.in_prompt)):
            self._pool.touch(self._find(sequence, position))
        self._pool.release(held.blocks)

    def _next_checkpoint(self, sequence: Sequence, held: _Held) -> int:
        """Past the sequence's end if it has none."""
        if not self._hashes:
            return sequence.max_length + 1
        if ahead := [each for each in held.promised if each > held.folded]:
            return min(ahead)
        # Of a reply that is already known, as after a preemption, only the end is worth one.
        earliest = max(sequence.prompt_length, len(sequence.tokens) - _REPLY_INTERVAL) - _MARGIN
        passed = max(held.folded, earliest)
        return passed - passed % _REPLY_INTERVAL + _REPLY_INTERVAL

    def _save(self, sequence: Sequence, held: _Held, plan: Plan) -> None:
        position, held.due = held.folded, False
        if held.promised.pop(position, None) is None:
            held.in_reply, held.replaced = position, held.in_reply
        if not held.promised:
            self._promising.pop(sequence.number, None)
        if self._pool.available >= self._size and not self._find(sequence, position):
            blocks = self._pool.allocate_raw(self._size)
            plan.copies.append((held.blocks, blocks))
            self._publish(blocks, self._hash(sequence, position))
            self._pool.release(blocks)

    def _publish(self, blocks: list[int], prefix: bytes) -> None:
        for index, block in enumerate(blocks):
            self._pool.publish(block, prefix + index.to_bytes(4))

    def _find(self, sequence: Sequence, position: int) -> list[int]:
        """A checkpoint's blocks, or none if any has been evicted."""
        prefix, blocks = self._hash(sequence, position), []
        for index in range(self._size):
            if (block := self._pool.find(prefix + index.to_bytes(4))) is None:
                return []
            blocks.append(block)
        return blocks

    def _hash(self, sequence: Sequence, position: int) -> bytes:
        assert self._hashes
        return self._hashes.of(sequence, position // self._page_size)
