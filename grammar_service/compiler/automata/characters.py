"""Character sets as inversion lists, and the equivalence classes (minterms) of several sets."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache

import numpy as np
import regex

from replique.grammar_service.compiler.tokens.groups import EDGES
from replique.grammar_service.compiler.work import Refusal

Characters = tuple[int, ...]
"""Ascending code points at which membership flips, beginning outside the set."""

_PAST_UNICODE = 0x110000
_SURROGATES = (0xD800, 0xE000)
EVERYTHING: Characters = (0, _PAST_UNICODE)


def span(first: int, last: int) -> Characters:
    return first, last + 1


def of(text: str) -> Characters:
    return union(span(ord(character), ord(character)) for character in text)


def ranges(characters: Characters) -> Iterable[tuple[int, int]]:
    return zip(characters[::2], characters[1::2], strict=True)


def contains(characters: Characters, code: int) -> bool:
    return bisect_right(characters, code) % 2 == 1


def union(sets: Iterable[Characters]) -> Characters:
    flips: list[int] = []
    for start, stop in sorted(pair for characters in sets for pair in ranges(characters)):
        if flips and start <= flips[-1]:
            flips[-1] = max(flips[-1], stop)
        else:
            flips += start, stop
    return tuple(flips)


def complement(characters: Characters) -> Characters:
    return tuple(sorted(set(characters).symmetric_difference(EVERYTHING)))


def intersection(first: Characters, second: Characters) -> Characters:
    if first:
        place = bisect_right(second, first[0])
        if place % 2 and first[-1] <= second[place]:
            return first
    return complement(union([complement(first), complement(second)]))


@lru_cache(maxsize=128)
def matching(expression: str) -> Characters:
    """The characters that an escape such as `\\w` or `\\p{Han}` stands for."""
    engine = regex if expression.startswith("\\p") else re
    try:
        runs = engine.finditer(f"{expression}+", _all_characters())
    except (regex.error, OverflowError):
        runs = iter(())
    if not (edges := tuple(edge for run in runs for edge in run.span())):
        raise Refusal(f"{expression} is not a Unicode property")
    return edges


@lru_cache(maxsize=256)
def ignoring_case(characters: Characters, ascii_only: bool) -> Characters:
    cased = _cased_characters()
    edges = [bisect_left(cased, code, key=ord) for code in characters]
    members = "".join([cased[start:stop] for start, stop in ranges(tuple(edges))])
    if not members:
        return characters
    flags = re.IGNORECASE | (re.ASCII if ascii_only else re.UNICODE)
    return union([characters, of("".join(re.findall(f"[{members}]", cased, flags)))])


def encodable_with(available: frozenset[int]) -> Characters:
    """The characters whose UTF-8 holds only `available` bytes."""
    codes = np.arange(_PAST_UNICODE, dtype=np.int32)
    known = np.isin(np.arange(256), list(available))
    encodable = np.zeros(_PAST_UNICODE + 1, np.bool_)
    lengths = (0, 0x80, 0), (0x80, 0x800, 0xC0), (0x800, 0x10000, 0xE0), (0x10000, len(codes), 0xF0)
    for continuations, (start, stop, lead) in enumerate(lengths):
        block = codes[start:stop]
        encodable[start:stop] = known[lead | block >> 6 * continuations]
        for index in range(continuations):
            encodable[start:stop] &= known[0x80 | block >> 6 * index & 0x3F]
    encodable[slice(*_SURROGATES)] = False
    return tuple(np.flatnonzero(np.diff(encodable, prepend=False)).tolist())


@cache
def _all_characters() -> str:
    return np.arange(_PAST_UNICODE, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def _cased_characters() -> str:
    letters = regex.findall(r"\p{Cased}", _all_characters())
    return "".join(letter for letter in letters if letter.lower() != letter.upper())


class Partition:
    """Unicode cut into intervals. Intervals that belong to the same `sets` form one class."""

    def __init__(self, sets: Sequence[Characters]) -> None:
        flips: defaultdict[int, int] = defaultdict(int, dict.fromkeys(range(0x81), 0))
        for index, characters in enumerate(sets):
            for edge in characters:
                flips[edge] ^= 1 << index
        self.starts = sorted(flips)
        self.classes = []
        numbers = {0: 0}
        signature = 0
        for start in self.starts:
            signature ^= flips[start]
            self.classes.append(numbers.setdefault(signature, len(numbers)))
        self.signatures = list(numbers)
        """For each class, the sets that hold it, as bits. Class 0 is in none."""
        self.arrays = np.array(self.starts, np.int32), np.array(self.classes, np.int32)

    @cached_property
    def singles(self) -> dict[int, int]:
        """The classes that hold one character, and that character."""
        counts = Counter(self.classes)
        pairs = zip(self.starts, self.starts[1:], self.classes, strict=False)
        return {found: start for start, stop, found in pairs if counts[found] == stop - start == 1}

    @cached_property
    def groups(self) -> list[int]:
        """For each class, the character groups of the trie that it overlaps, as bits."""
        starts, classes = self.arrays
        edges = np.union1d(starts, EDGES)[:-1]
        found = classes[np.searchsorted(starts, edges, side="right") - 1]
        pairs = np.unique(found << 7 | np.searchsorted(EDGES, edges, side="right") - 1)
        groups = [0] * len(self.signatures)
        for pair in pairs.tolist():
            groups[pair >> 7] |= 1 << (pair & 127)
        return groups

    def members(self) -> list[Characters]:
        """The characters of each class."""
        intervals: list[list[Characters]] = [[] for _ in self.signatures]
        for start, stop, found in zip(self.starts, self.starts[1:], self.classes, strict=False):
            intervals[found].append((start, stop))
        return [union(each) for each in intervals]
