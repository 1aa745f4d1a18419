"""Chained hashes that name a sequence's prefixes, for the prefix cache."""

from hashlib import blake2s, sha256

from replique.inference.scheduling.sequence import Sequence


class PrefixHashes:
    """Names a prefix of whole pages by a hash of the request's salt, adapter and tokens."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self._chains: dict[int, list[bytes]] = {}

    def of(self, sequence: Sequence, pages: int) -> bytes:
        return self._chain(sequence, pages)[pages]

    def of_pages(self, sequence: Sequence, first: int, end: int) -> list[bytes]:
        """For each of these pages, the name of the prefix that ends with it."""
        return self._chain(sequence, end)[first + 1 : end + 1]

    def forget(self, sequence: Sequence) -> None:
        self._chains.pop(sequence.number, None)

    def _chain(self, sequence: Sequence, pages: int) -> list[bytes]:
        chain = self._chains.get(sequence.number)
        if chain is None:
            # Another hash function than the pages', so that no salt can pose as a page's hash.
            salt = sequence.request.cache_salt.encode(errors="surrogatepass")
            adapter = sequence.adapter.digest.encode() if sequence.adapter else b""
            chain = self._chains[sequence.number] = [blake2s(salt, key=adapter).digest()]
        if len(chain) <= pages:
            size, name = self.page_size * sequence.tokens.itemsize, chain[-1]
            start, end = (len(chain) - 1) * self.page_size, pages * self.page_size
            data = sequence.tokens[start:end].tobytes()
            for offset in range(0, len(data), size):
                name = sha256(name + data[offset : offset + size]).digest()
                chain.append(name)
        return chain
