"""Chained hashes that name a sequence's prefixes, for the prefix cache."""

from hashlib import blake2s, sha256

from replique.inference.scheduling.sequence import Sequence


class PrefixHashes:
    """Names a prefix of whole pages by a hash of the request's salt and of all its tokens."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self._chains: dict[int, list[bytes]] = {}

    def of(self, sequence: Sequence, pages: int) -> bytes:
        chain = self._chains.get(sequence.number)
        if chain is None:
            # Another hash function than the pages', so that no salt can pose as a page's hash.
            salt = sequence.request.cache_salt.encode(errors="surrogatepass")
            chain = self._chains[sequence.number] = [blake2s(salt).digest()]
        while len(chain) <= pages:
            end = len(chain) * self.page_size
            page = sequence.tokens[end - self.page_size : end]
            chain.append(sha256(chain[-1] + page.tobytes()).digest())
        return chain[pages]

    def forget(self, sequence: Sequence) -> None:
        self._chains.pop(sequence.number, None)
