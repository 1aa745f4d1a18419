"""Tokenises a long text in pieces, with a cache of words. The ids are those of the whole text.

The library takes about 2 µs for a token, and holds hundreds of bytes for each until it is done.
A byte-level tokenizer never joins a visible character to a space after it, so text is cut there.
"""

import json
import re
from collections.abc import Iterator
from functools import reduce
from operator import iadd
from typing import Any

import tokenizers

_PIECE_CHARACTERS = 2**14
_MAX_CACHED_CHARACTERS = 2**19
# Not after "~", which ends an escaping mark. The normaliser deletes that, and spaces could meet.
_CUT = re.compile(r" (?<=[\w!-}] )")
# Nor does it join a letter or digit to punctuation after it, which cuts text that has no spaces.
_PIECE_CUT = re.compile(
    _CUT.pattern + r'|(?<=[0-9A-Za-z\u3041-\u3096\u4e00-\u9fa5])[\n",.:;\u3002]'
)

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


class WordEncoder:
    """For a tokenizer that passed `can_cut`. Any thread may call it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._cache: dict[str, list[int]] = {}
        """The ids of a space and then the word."""
        self._cached_characters = 0

    def encode(self, text: str) -> list[int]:
        token_ids: list[int] = []
        for piece in _pieces(text):
            token_ids += self._encode_piece(piece)
        return token_ids

    def _encode_piece(self, piece: str) -> list[int]:
        if self._cached_characters > _MAX_CACHED_CHARACTERS:
            self._cache, self._cached_characters = {}, 0  # Another thread may be reading the old.
        cache = self._cache
        first, *words = _CUT.split(piece)
        new = set(words).difference(cache)
        characters = sum(map(len, new))
        # A word alone takes twice as long, so text that seldom repeats one goes as it is.
        if 2 * len(new) > len(words) or characters > _PIECE_CHARACTERS:
            return self._encode_each([piece])[0]
        first_ids, *new_ids = self._encode_each([first, *(" " + word for word in new)])
        cache.update(zip(new, new_ids, strict=True))
        self._cached_characters += characters
        return reduce(iadd, map(cache.__getitem__, words), first_ids)

    def _encode_each(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encodings]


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
