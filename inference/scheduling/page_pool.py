"""The KV cache's pages: who holds them, and which idle ones are still worth keeping."""

from collections import OrderedDict

PADDING_PAGE = 0
"""Never handed out. Rows that only pad a CUDA graph write here."""


class PagePool:
    """Counts holders. A page that has a key stays findable until its space is needed.

    A released page can be handed out at once, even while a launched step still uses it: steps run
    in order on one stream, so the next writer comes after the last reader.
    """

    def __init__(self, pages: int) -> None:
        self.capacity = pages - 1
        self._holders = [0] * pages
        self._blank = list(range(pages - 1, PADDING_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self, count: int) -> list[int]:
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for page in pages:
            self._holders[page] = 1
        return pages

    def find(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)

    def count_idle(self, pages: list[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a prefix outlives its continuations.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page
