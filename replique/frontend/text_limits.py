"""Refusing text before it is tokenised. A token takes 2 µs, and up to 300 bytes."""

from collections.abc import Sequence

from replique.errors import ContextLengthError, RequestError
from replique.text.tokenizer import Tokenizer

MAX_BYTES_PER_TOKEN = 16
"""Of the context. Real text has 3 to 12 bytes in a token."""
MAX_PROMPT_BYTES = 2 * 2**20
MAX_OVERLONG_BYTES = 4 * 2**20
MAX_OVERLONG_TOKENS = 2**20
"""For text that is tokenised only to be counted or truncated. A long context raises all three."""

_CHEAP_BYTES = 2**19
_CHUNK_CHARACTERS = 2**14
_TOKENS_PER_CUT = 32
"""More than cutting a text in two can add."""


def check_prompt_text(tokenizer: Tokenizer, text: str, context: int, field: str) -> None:
    """Refuse a prompt that is far too long. One that passes may still not fit."""
    size, usual = _size(text, field), MAX_BYTES_PER_TOKEN * context
    if size > max(MAX_PROMPT_BYTES, usual) or (
        size > min(_CHEAP_BYTES, usual) and _has_more_tokens(tokenizer, text, context)
    ):
        raise ContextLengthError.of(field, f"has {len(text)} characters", context, "shorten it")


def check_overlong_text(
    tokenizer: Tokenizer, texts: Sequence[str], context: int, field: str
) -> None:
    """Refuse texts that are too long even to be counted or truncated."""
    sizes = [_size(text, field) for text in texts]
    if sum(sizes) > (limit := max(MAX_OVERLONG_BYTES, MAX_BYTES_PER_TOKEN * context)):
        raise RequestError(field, f"has {sum(sizes)} bytes of text; send at most {limit}")
    limit = max(MAX_OVERLONG_TOKENS, 2 * context)
    for text, size in zip(texts, sizes, strict=True):
        if size > limit and _has_more_tokens(tokenizer, text, limit):
            raise RequestError(field, f"has a text of more than {limit} tokens; split it")


def check_text_to_truncate(tokenizer: Tokenizer, text: str, context: int, field: str) -> None:
    """A prompt that is too long to truncate is an overflow like any other."""
    _size(text, field)
    try:
        check_overlong_text(tokenizer, [text], context, field)
    except RequestError as error:
        way_out = f"it is too long to truncate: it {error.reason}"
        raise ContextLengthError.of(
            field, f"has {len(text)} characters", context, way_out
        ) from None


def _size(text: str, field: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise RequestError(field, "is not valid Unicode: it has a lone surrogate") from None


def _has_more_tokens(tokenizer: Tokenizer, text: str, limit: int) -> bool:
    """Counts in chunks, which takes little memory and stops early."""
    count = 0
    for start in range(0, len(text), _CHUNK_CHARACTERS):
        chunk = text[start : start + _CHUNK_CHARACTERS]
        count += len(tokenizer.encode_escaped(chunk)) - _TOKENS_PER_CUT
        if count > limit:
            return True
    return False
