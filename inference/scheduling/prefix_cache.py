"""Finding pages that another sequence has already computed."""

from hashlib import blake2s, sha256

from replique.inference.scheduling.page_pool import PagePool
from replique.inference.scheduling.sequence import Sequence


class PrefixCache:
    """Names a full page by a hash of the request's salt and of every token up to the page's end."""

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self._pool = pool
        self._page_size = page_size

    def match(self, sequence: Sequence) -> list[int]:
        """The cached pages that the sequence can start from."""
        pages = []
        for index in range(sequence.reusable // self._page_size):
            page = self._pool.find(self._key(sequence, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def publish(self, sequence: Sequence) -> None:
        """Offer the pages that are full of confirmed tokens, never of drafted or unseen ones.

        It is enough that they are planned. A layer stores a whole step's keys before any row
        attends, so the `n` choices of one request share their prompt within a single step.
        """
        full = min(sequence.computed, len(sequence.tokens)) // self._page_size
        while sequence.published < full:
            index = sequence.published
            self._pool.publish(sequence.pages[index], self._key(sequence, index))
            sequence.published += 1

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys = sequence.page_keys
        while len(keys) <= index:
            start = len(keys) * self._page_size
            page = sequence.tokens[start : start + self._page_size]
            keys.append(sha256((keys[-1] if keys else _root(sequence)) + page.tobytes()).digest())
        return keys[index]


def _root(sequence: Sequence) -> bytes:
    # Hashed with another function than the pages are, so that no salt can pose as a page's key.
    salt = sequence.request.cache_salt.encode(errors="surrogatepass")
    return blake2s(salt).digest()
