"""The cache's blocks of memory: reference counts, and LRU eviction of the idle ones."""

from collections import OrderedDict
from itertools import repeat, takewhile

PADDING_BLOCK = 0
"""Never handed out. Rows that only pad a CUDA graph write here."""
_ZEROS, _RAW = 0, -1


class BlockPool:
    """A block that has a key stays findable until its space is needed.

    A released block can be handed out at once, even while a launched step still uses it: steps run
    in order on one stream, so the next writer comes after the last reader.
    """

    def __init__(self, blocks: int) -> None:
        self.capacity = blocks - 1
        self._references = [0] * blocks
        self._free = list(range(blocks - 1, PADDING_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}
        self._contents = [_ZEROS] * blocks  # Or the size in bytes of the pages that each last held.

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        for block in blocks:
            self._references[block] = 1
        return blocks

    def allocate_raw(self, count: int) -> list[int]:
        """For states. Attention might read their bytes as NaN, so the blocks are marked raw."""
        blocks = self.allocate(count)
        for block in blocks:
            self._contents[block] = _RAW
        return blocks

    def use_as_pages(self, blocks: list[int], page_bytes: int) -> list[int]:
        """Returns those that the caller must zero, as they are raw or had pages of another size.

        Attention needs stale values to be finite. Keys need not be, and could now lie among them.
        """
        unlike = [block for block in blocks if self._contents[block] not in (_ZEROS, page_bytes)]
        for block in blocks:
            self._contents[block] = page_bytes
        return unlike

    def find(self, key: bytes) -> int | None:
        return self._block_by_key.get(key)

    def find_run(self, keys: list[bytes]) -> list[int]:
        """The blocks of these keys, up to the first that is missing."""
        return list(takewhile(bool, map(self._block_by_key.get, keys, repeat(PADDING_BLOCK))))

    def count_idle(self, blocks: list[int]) -> int:
        return sum(map(self._idle.__contains__, blocks))

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._idle.pop(block, None)

    def publish(self, block: int, key: bytes) -> None:
        """An idle block with the same key gives way, or its eviction would hide this one."""
        older = self._block_by_key.get(key, PADDING_BLOCK)
        if older in self._idle:
            self.discard([older])
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def release(self, blocks: list[int]) -> None:
        # Last block first, so that a prefix outlives its continuations.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._key_by_block:
                self._idle[block] = None
            else:
                self._free.append(block)

    def touch(self, blocks: list[int]) -> None:
        """Count them as just used."""
        self.share(blocks)
        self.release(blocks)

    def discard(self, blocks: list[int]) -> None:
        """Free idle blocks that are no longer worth keeping, ahead of the others."""
        for block in blocks:
            self._idle.move_to_end(block, last=False)
            self._free.append(self._evict())

    def forget_idle(self) -> None:
        while self._idle:
            self._free.append(self._evict())

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_by_key[self._key_by_block.pop(block)]
        return block
