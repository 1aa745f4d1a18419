"""Tokenising within limits. A token takes 2 µs, and up to 400 bytes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from replique.errors import ContextLengthError, RequestError
from replique.text.tokenizer import Tokenizer, TooManyTokens
from replique.text.words import MAX_BYTES_PER_TOKEN, Tally, TooMuchWordlessText

MAX_PROMPT_BYTES = 2 * 2**20
MAX_OVERLONG_BYTES = 4 * 2**20
MAX_OVERLONG_TOKENS = 2**20
"""For text that is tokenised only to be counted or truncated. A long context raises all three."""
MAX_WORDLESS_CHARACTERS = 2**19
"""In all of a request's texts. A long context raises it to 4 for each token."""

_CHEAP_BYTES = 2**19


class LimitedEncoder(NamedTuple):
    """Takes escaped texts. Its errors name `field`."""

    tokenizer: Tokenizer
    context: int
    tally: Tally | None
    """With none, text without words has no limit of its own."""
    field: str
    add_special_tokens: bool

    def prompt(self, text: str) -> list[int]:
        """Refuses one that is far too long. One that passes may still not fit."""
        size, usual = self._size(text), MAX_BYTES_PER_TOKEN * self.context
        if size > max(MAX_PROMPT_BYTES, usual):
            raise self._overflow(text, "shorten it")
        try:
            return self._encode(text, self.context if size > min(_CHEAP_BYTES, usual) else math.inf)
        except TooManyTokens:
            raise self._overflow(text, "shorten it") from None

    def overlong(self, texts: Sequence[str]) -> list[list[int]]:
        """Texts to be counted, which need not fit the context."""
        sizes = list(map(self._size, texts))
        if sum(sizes) > (limit := max(MAX_OVERLONG_BYTES, MAX_BYTES_PER_TOKEN * self.context)):
            raise RequestError(self.field, f"has {sum(sizes)} bytes of text; send at most {limit}")
        limit = max(MAX_OVERLONG_TOKENS, 2 * self.context)
        try:
            return [
                self._encode(text, limit if size > limit else math.inf)
                for text, size in zip(texts, sizes, strict=True)
            ]
        except TooManyTokens:
            reason = f"has a text of more than {limit} tokens; split it"
            raise RequestError(self.field, reason) from None

    def to_truncate(self, text: str) -> list[int]:
        """A prompt that is too long to truncate is an overflow like any other."""
        size = self._size(text)
        try:
            return self.overlong([text])[0]
        except RequestError as error:
            if size <= self.context:  # It fits, so its length is not the cause.
                raise
            raise self._overflow(text, f"it is too long to truncate: it {error.reason}") from None

    def _encode(self, text: str, max_tokens: float) -> list[int]:
        limit = max(MAX_WORDLESS_CHARACTERS, 4 * self.context) if self.tally else math.inf
        try:
            return self.tokenizer.encode_escaped(
                text,
                add_special_tokens=self.add_special_tokens,
                tally=self.tally,
                max_tokens=max_tokens,
                max_wordless=limit,
            )
        except TooMuchWordlessText:
            raise RequestError(
                self.field,
                f"takes the request past {limit} characters of text without words, such as runs "
                "of whitespace; split the request, or send token ids",
            ) from None

    def _size(self, text: str) -> int:
        try:
            return len(text.encode())
        except UnicodeEncodeError:
            reason = "is not valid Unicode: it has a lone surrogate"
            raise RequestError(self.field, reason) from None

    def _overflow(self, text: str, way_out: str) -> ContextLengthError:
        return ContextLengthError.of(
            self.field, f"has {len(text)} characters", self.context, way_out
        )
