"""Tokenises text word by word, each distinct word once. The ids are those of the whole text.

The library takes about 2 µs for a token, and holds hundreds of bytes for each until it is done.
A byte-level tokenizer never joins a visible character to a space after it, nor a letter or digit to
punctuation after it, so text is cut there.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, count, pairwise
from operator import iadd
from typing import Any

import tokenizers

_PIECE_CHARACTERS = 2**14
_MAX_CACHED_CHARACTERS = 2**19
_WORDS_ALWAYS_LEARNED = 2**13
_FEW_CHARACTERS = 2**12

MAX_BYTES_PER_TOKEN = 16
"""Real text has 3 to 12 bytes in a token."""

# Not "~", which ends an escaping mark. The normaliser deletes that, and spaces could meet.
_VISIBLE = r"\w!-}"
_LETTER = r"0-9A-Za-z\u3041-\u3096\u4e00-\u9fa5"
_STOPS = r'\n",.:;\u3001\u3002\uff01\uff0c\uff1f'
_OPERATORS = r"_()\]{}=/\-`*>+&?!#"
_OPENERS = r"<\["
_OPENED = rf"[{_OPENERS}][^ {_STOPS}]*+"
"""It may hold an added token, such as `<|im_end|>`, and is not cut at `_OPERATORS`."""
_PIECE_CUT = re.compile(rf"(?<=[{_VISIBLE}]) |(?<=[{_LETTER}])[{_STOPS}]")

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SPLIT_PATTERNS = {
    "llama3": rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen2": rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen3_5": rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}
"""Pre-tokenizers' regexes in which no match crosses a cut, or depends on what lies past one."""


def can_cut(backend: tokenizers.Tokenizer) -> bool:
    """Whether every step is known to treat the two sides of a cut apart."""
    steps = _steps(backend.pre_tokenizer, "pretokenizers")
    return (
        all(step["type"] == "NFC" for step in _steps(backend.normalizer, "normalizers"))
        and not any(
            token.rstrip or token.single_word or _PIECE_CUT.search(token.content)
            for token in backend.get_added_tokens_decoder().values()
        )
        and any(map(_splits_words, steps))
        and all(map(_keeps_cuts, steps))
        and all(step["type"] != "ByteLevel" for step in steps[:-1])  # It rewrites the spaces.
    )


class TooMuchWordlessText(Exception):
    pass


@dataclass(slots=True)
class Tally:
    """What one request has tokenised so far."""

    characters: int = 0
    new_words: int = 0
    wordless: int = 0
    """Characters that take time and give few tokens, such as runs of newlines."""

    def add_wordless(self, characters: int, limit: float) -> None:
        self.wordless += characters
        if self.wordless > limit:
            raise TooMuchWordlessText


class WordEncoder:
    """For a tokenizer that passed `can_cut`. Any thread may call it."""

    def __init__(self, backend: tokenizers.Tokenizer, token_lengths: Sequence[int]) -> None:
        """`token_lengths` are in bytes."""
        self._backend, self._token_lengths = backend, token_lengths
        marks = _marks(backend)
        self._words_of = _word_pattern(marks).findall
        # Between two of these there is a cut. They have no escaping mark, and are all ASCII.
        self._is_joinable = re.compile(rf"(?=[ {marks}])[\n -;=-Z\]_-~]*[0-9A-Za-z]").fullmatch
        self._cache: dict[str, list[int]] = {}
        self._cached_characters = 0

    def encode(
        self, text: str, tally: Tally, enough: float = math.inf, max_wordless: float = math.inf
    ) -> list[int]:
        """It stops early once it has more than `enough` tokens."""
        token_ids: list[int] = []
        for piece in _pieces(text):
            size = len(piece.encode())
            if len(piece) > 2 * _PIECE_CHARACTERS:  # It has no cut, so the library holds it whole.
                tally.add_wordless(max(len(piece), size // 2), max_wordless)
                token_ids += self._encode_each([piece])[0]
            else:
                token_ids += (ids := self._encode_piece(piece, tally))
                tally.add_wordless(max(0, size - MAX_BYTES_PER_TOKEN * len(ids)), max_wordless)
            if len(token_ids) > enough:
                break
        return token_ids

    def _encode_piece(self, piece: str, tally: Tally) -> list[int]:
        # A word alone takes twice as long, so a short request goes as it is. So does text that
        # seldom repeats a word.
        tally.characters += len(piece)
        if tally.characters < _FEW_CHARACTERS:
            return self._encode_each([piece])[0]
        if self._cached_characters > _MAX_CACHED_CHARACTERS:
            self._cache, self._cached_characters = {}, 0  # Another thread may be reading the old.
        words, cache = self._words_of(piece), self._cache
        new = set(words).difference(cache)
        if 4 * len(new) > len(words) and min(tally.new_words, len(cache)) > _WORDS_ALWAYS_LEARNED:
            return self._encode_each([piece])[0]
        tally.new_words += len(new)
        self._cached_characters += sum(map(len, new))
        cache.update(self._encode_words(new))
        return reduce(iadd, map(cache.__getitem__, words), [])

    def _encode_words(self, words: set[str]) -> dict[str, list[int]]:
        found = self._encode_joined(list(filter(self._is_joinable, words)))
        if rest := list(words.difference(found)):
            found.update(zip(rest, self._encode_each(rest), strict=True))
        return found

    def _encode_joined(self, words: list[str]) -> dict[str, list[int]]:
        """In half the time. Empty if the tokens lack some bytes, which hides the cuts."""
        if not words:
            return {}
        [token_ids] = self._encode_each([text := "".join(words)])
        ends = list(accumulate(map(self._token_lengths.__getitem__, token_ids), initial=0))
        if ends[-1] != len(text):
            return {}
        tokens_before = dict(zip(ends, count()))
        cuts = map(tokens_before.__getitem__, accumulate(map(len, words), initial=0))
        return {word: token_ids[a:b] for word, (a, b) in zip(words, pairwise(cuts), strict=True)}

    def _encode_each(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encodings]


def _marks(backend: tokenizers.Tokenizer) -> str:
    """The punctuation that is cut from a letter before it, as a regex's class."""
    marks = _STOPS + _OPERATORS + _OPENERS
    for token in backend.get_added_tokens_decoder().values():
        is_cut = re.search(rf"[{_LETTER}][{marks}]", token.content)
        if is_cut and not re.fullmatch(_OPENED, token.content):
            return _STOPS
    return marks


def _word_pattern(marks: str) -> re.Pattern[str]:
    """Matches from one cut to the next."""
    plain = marks.removesuffix(_OPENERS)
    joined = rf"(?<![{_VISIBLE}]) ++|(?<![{_LETTER}])(?:{_OPENED}|[{plain}]++)"
    word = rf"(?:{_OPENED}|.)[^ {marks}]*+(?:(?:{joined})[^ {marks}]*+)*+"
    return re.compile(rf"(?s) [A-Za-z]++(?=[ \n,.])|{word}")  # The first is only a short cut.


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while cut := _PIECE_CUT.search(text, start + _PIECE_CHARACTERS):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return state.get(key, [state])


def _splits_words(step: dict[str, Any]) -> bool:
    if step["type"] == "Split":
        is_known = step["pattern"].get("Regex") in SPLIT_PATTERNS.values()
        return is_known and step["behavior"] == "Isolated" and not step["invert"]
    return step["type"] == "ByteLevel" and step["use_regex"]


def _keeps_cuts(step: dict[str, Any]) -> bool:
    if step["type"] == "ByteLevel":
        return not step["add_prefix_space"]
    return step["type"] == "Digits" or _splits_words(step)
