"""Writes a prompt's logprobs as JSON, a block of rows at a time and with no object for any one.

A small request can ask for millions, which take the model little time.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replique.api.encoding import Deferred, Json, encode, encode_numbers
from replique.core.logprob_table import LogprobTable
from replique.core.request import TokenLogprobs
from replique.frontend import Frontend
from replique.text.detokenizer import Detokenizer
from replique.text.tokenizer import Tokenizer

FLOOR = -9999.0  # JSON has no -inf.

_BLOCK_LOGPROBS = 2**14
_Texts = NDArray[np.object_]


class _Vocabulary(NamedTuple):
    """Indexed by token id."""

    labels: _Texts
    """As JSON."""
    first_with_label: NDArray[np.uint32]
    numbers: _Texts
    """Up to the largest rank, and then null."""
    data: _Texts
    characters: NDArray[np.int64]
    """In its `data`, or 0 if that has part of one."""


class PromptLogprobsWriter:
    """Each method gives the items of an array. An item that is `Deferred` stands for many."""

    def __init__(self, frontend: Frontend, as_token_ids: bool = False) -> None:
        size = frontend.stream.info().vocab_size
        self._vocabulary = partial(_vocabulary, frontend.tokenizer, size, as_token_ids)

    def ranked(self, entries: Sequence[TokenLogprobs], top: int) -> list[Deferred | None]:
        """vLLM's `prompt_logprobs`: at each position, its token and the `top` likeliest."""
        return [None, *_blocks(partial(self._ranked, top), entries)]

    def columns(self, first_id: int, entries: Sequence[TokenLogprobs], top: int, echo: str) -> Json:
        """The completions route's parallel lists. The first token has no logprob."""
        table = LogprobTable.of(entries)
        token_ids = np.append(np.uint32(first_id), table.token_ids)
        return {
            "tokens": [partial(self._labels, token_ids)],
            "token_logprobs": [None, *_blocks(_floored, table)],
            "top_logprobs": [None, *_blocks(partial(self._by_label, top), table)],
            "text_offset": [partial(self._offsets, token_ids, echo)],
        }

    def triples(self, entries: Sequence[TokenLogprobs], has_text: bool) -> list[Any]:
        """SGLang's `input_token_logprobs`."""
        return _blocks(partial(self._triples, has_text), entries)

    def top_triples(self, entries: Sequence[TokenLogprobs], has_text: bool) -> list[Any]:
        """SGLang's `input_top_logprobs`."""
        return _blocks(partial(self._top_triples, has_text), entries)

    def _labels(self, token_ids: NDArray[np.uint32]) -> bytes:
        return b",".join(self._vocabulary().labels[token_ids].tolist())

    def _offsets(self, token_ids: NDArray[np.uint32], echo: str) -> bytes:
        """They count in `echo`, which may lack a BOS token or SentencePiece's first space."""
        vocabulary = self._vocabulary()
        lengths = vocabulary.characters[token_ids]
        # A token of whole characters leaves nothing pending, so only the others need decoding.
        (split,) = (lengths * np.append(1, lengths[:-1]) == 0).nonzero()
        feed = Detokenizer(vocabulary.data.__getitem__).feed
        lengths[split] = [len(feed(token_id)) for token_id in token_ids[split].tolist()]
        decoded = b"".join(vocabulary.data[token_ids].tolist()).decode(errors="replace")
        offsets = lengths.cumsum() - lengths - max(0, decoded.rfind(echo))
        return encode(offsets.clip(0, len(echo)).tolist())[1:-1]

    def _by_label(self, top: int, table: LogprobTable) -> bytes:
        """Two tokens may look alike; the likelier stays."""
        vocabulary = self._vocabulary()
        token_ids = np.column_stack([table.top_token_ids[:, :top], table.token_ids])
        logprobs = np.column_stack([table.top_logprobs[:, :top], table.logprobs])
        labels = vocabulary.first_with_label[token_ids]
        kept = np.ones(labels.shape, bool)
        if np.array_equal(labels, token_ids):  # Then only the token itself can come twice.
            kept[(labels[:, :-1] == labels[:, -1:]).nonzero()[0], -1] = False
        else:
            order = labels.argsort(axis=1, kind="stable")
            labels = np.take_along_axis(labels, order, axis=1)
            np.put_along_axis(kept, order[:, 1:], labels[:, 1:] != labels[:, :-1], axis=1)
        values = np.maximum(logprobs[kept], FLOOR)
        return _rows(b"{}", kept, b"%b:%f", values, vocabulary.labels[token_ids[kept]])

    def _ranked(self, top: int, table: LogprobTable) -> bytes:
        """The token itself comes first."""
        labels, _, numbers, *_ = self._vocabulary()
        token_ids = np.column_stack([table.token_ids, table.top_token_ids[:, :top]])
        logprobs = np.column_stack([table.logprobs, table.top_logprobs[:, :top]])
        ranks = np.tile(np.arange(token_ids.shape[1]), (len(table), 1))
        ranks[:, 0] = table.ranks
        rows, places = (table.top_token_ids == table.token_ids[:, None]).nonzero()
        ranks[rows, 0] = places + 1
        ranks[ranks == 0] = -1
        kept = token_ids != token_ids[:, :1]
        kept[:, 0] = True
        token_ids = token_ids[kept]
        texts = numbers[token_ids], numbers[ranks[kept]], labels[token_ids]
        cell = b'"%b":{"logprob":%f,"rank":%b,"decoded_token":%b}'
        return _rows(b"{}", kept, cell, np.maximum(logprobs[kept], FLOOR), *texts)

    def _triples(self, has_text: bool, table: LogprobTable) -> bytes:
        texts = self._ids_and_labels(table.token_ids, has_text)
        return _rows(b"[]", np.ones((len(table), 1), bool), b"%f,%b,%b", table.logprobs, *texts)

    def _top_triples(self, has_text: bool, table: LogprobTable) -> bytes:
        texts = self._ids_and_labels(table.top_token_ids.ravel(), has_text)
        kept = np.ones(table.top_token_ids.shape, bool)
        return _rows(b"[]", kept, b"[%f,%b,%b]", table.top_logprobs.ravel(), *texts)

    def _ids_and_labels(self, token_ids: NDArray[np.uint32], has_text: bool) -> list[_Texts]:
        labels, _, numbers, *_ = self._vocabulary()
        nulls = numbers[-1:].repeat(len(token_ids))
        return [numbers[token_ids], labels[token_ids] if has_text else nulls]


def _blocks(write: Callable[[LogprobTable], bytes], entries: Sequence[TokenLogprobs]) -> list[Any]:
    table = LogprobTable.of(entries)
    rows = _BLOCK_LOGPROBS // (table.top_token_ids.shape[1] + 1)
    return [partial(write, table[start : start + rows]) for start in range(0, len(table), rows)]


def _floored(table: LogprobTable) -> bytes:
    return encode_numbers(np.maximum(table.logprobs, FLOOR))[1:-1]


def _rows(
    brackets: bytes,
    kept: NDArray[np.bool_],
    cell: bytes,
    logprobs: NDArray[np.floating[Any]],
    *texts: _Texts,
) -> bytes:
    """A `cell` for each place that is kept, as every row's first is.

    Its `%f` is taken from `logprobs`, and each `%b` from one of `texts`.
    """
    before, after = (b"%b" + cell).split(b"%f")
    template = before + encode_numbers(logprobs)[1:-1].replace(b",", after + before) + after
    opening, closing = brackets[:1], brackets[1:]
    separators = np.array([closing + b"," + opening] + [b","] * (kept.shape[1] - 1), object)
    separators = separators[kept.nonzero()[1]]
    separators[0] = opening
    return (template + closing) % tuple(np.column_stack([separators, *texts]).ravel().tolist())


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Tokenizer, size: int, as_token_ids: bool) -> _Vocabulary:
    label: Callable[[int], str] = "token_id:{}".format if as_token_ids else tokenizer.label
    # Copied, since each of orjson's results holds a kilobyte or more.
    labels = [bytes(memoryview(encode(label(token_id)))) for token_id in range(size)]
    data = list(map(tokenizer.decode_token_with_controls, range(size)))
    firsts: dict[bytes, int] = {}
    return _Vocabulary(
        np.array(labels, object),
        np.array([firsts.setdefault(each, at) for at, each in enumerate(labels)], np.uint32),
        np.array([*(b"%d" % number for number in range(size + 1)), b"null"], object),
        np.array(data, object),
        np.array(list(map(_whole_characters, data))),
    )


def _whole_characters(data: bytes) -> int:
    try:
        return len(data.decode())
    except UnicodeDecodeError:
        return 0
