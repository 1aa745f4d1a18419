"""Logprobs in the shapes that OpenAI's and vLLM's routes give them."""

from collections.abc import Sequence

from replique.api.encoding import Json
from replique.core.request import TokenLogprobs
from replique.text.detokenizer import Detokenizer
from replique.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # JSON has no -inf.


class LogprobsWriter:
    def __init__(self, tokenizer: Tokenizer, *, as_token_ids: bool = False) -> None:
        self._tokenizer = tokenizer
        self.label = "token_id:{}".format if as_token_ids else tokenizer.label

    def entries(self, entries: Sequence[TokenLogprobs], top: int | None = None) -> list[Json]:
        """Chat's list. The entries' bytes join up to the output, so a control token has none."""
        return [
            {
                **self._entry(entry.token_id, entry.logprob),
                "top_logprobs": [self._entry(*each) for each in entry.top[:top]],
            }
            for entry in entries
        ]

    def prompt_logprobs(self, entries: Sequence[TokenLogprobs], top: int) -> list[Json | None]:
        """vLLM's `prompt_logprobs`: at each position, its token and the `top` likeliest."""
        positions: list[Json | None] = [None]
        for entry in entries:
            ranks = {entry.token_id: entry.rank}
            ranks |= {token_id: rank for rank, (token_id, _) in enumerate(entry.top, 1)}
            listed = [(entry.token_id, entry.logprob), *entry.top[:top]]
            positions.append(
                {
                    str(token_id): {
                        "logprob": max(logprob, _FLOOR),
                        "rank": ranks[token_id],
                        "decoded_token": self.label(token_id),
                    }
                    for token_id, logprob in listed
                }
            )
        return positions

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = list(self._tokenizer.decode_token(token_id))
        return {"token": self.label(token_id), "logprob": max(logprob, _FLOOR), "bytes": data}


class LogprobColumns:
    """The completions route's parallel lists, for one choice, handed out piece by piece."""

    def __init__(self, writer: LogprobsWriter, tokenizer: Tokenizer, top: int) -> None:
        self._label = writer.label
        self._tokenizer = tokenizer
        self._top = top
        self._detokenizer = Detokenizer(tokenizer.decode_token)
        self._offset = 0
        self._columns = _no_columns()

    def add_prompt(self, first_id: int, entries: Sequence[TokenLogprobs], echo: str) -> None:
        """Offsets count in `echo`, which may lack a BOS token or SentencePiece's first space."""
        decode = self._tokenizer.decode_token_with_controls
        decoded = b"".join(map(decode, [first_id, *(entry.token_id for entry in entries)]))
        self._offset = -max(0, decoded.decode(errors="replace").rfind(echo))
        self._detokenizer = Detokenizer(decode)
        self._add_row(first_id, None, None)
        self.add(entries)
        offsets = self._columns["text_offset"]
        offsets[:] = [min(max(offset, 0), len(echo)) for offset in offsets]
        self._detokenizer = Detokenizer(self._tokenizer.decode_token)
        self._offset = len(echo)

    def add(self, entries: Sequence[TokenLogprobs]) -> None:
        for entry in entries:
            listed = (*entry.top[: self._top], (entry.token_id, entry.logprob))
            top: dict[str, float] = {}
            for token_id, logprob in listed:  # Two tokens may look alike; the likelier stays.
                top.setdefault(self._label(token_id), max(logprob, _FLOOR))
            self._add_row(entry.token_id, max(entry.logprob, _FLOOR), top)

    def take(self) -> Json:
        columns, self._columns = self._columns, _no_columns()
        return columns

    def _add_row(self, token_id: int, logprob: float | None, top: Json | None) -> None:
        self._columns["tokens"].append(self._label(token_id))
        self._columns["token_logprobs"].append(logprob)
        self._columns["top_logprobs"].append(top)
        self._columns["text_offset"].append(self._offset)
        self._offset += len(self._detokenizer.feed(token_id))


def _no_columns() -> Json:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
