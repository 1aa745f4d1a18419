"""Logprobs in the shapes that OpenAI's and vLLM's routes give them."""

from collections.abc import Sequence
from functools import cache, partial

from replique.api.encoding import Deferred, Json
from replique.core.request import TokenLogprobs
from replique.text.detokenizer import Detokenizer
from replique.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # JSON has no -inf.


class LogprobsWriter:
    def __init__(self, tokenizer: Tokenizer, *, as_token_ids: bool = False) -> None:
        self._tokenizer = tokenizer
        self.label = label = cache("token_id:{}".format if as_token_ids else tokenizer.label)
        self._key_and_label = cache(lambda token_id: (str(token_id), label(token_id)))

    def entries(self, entries: Sequence[TokenLogprobs]) -> list[Deferred]:
        """Chat's list. The entries' bytes join up to the output, so a control token has none."""
        return [partial(self._with_alternatives, entry) for entry in entries]

    def prompt_logprobs(self, entries: Sequence[TokenLogprobs], top: int) -> list[Deferred | None]:
        """vLLM's `prompt_logprobs`: at each position, its token and the `top` likeliest."""
        return [None, *(partial(self._ranked, entry, top) for entry in entries)]

    def by_label(self, entry: TokenLogprobs, top: int) -> Json:
        """The completions route's `top_logprobs`. Two tokens may look alike; the likelier stays."""
        labelled: dict[str, float] = {}
        for token_id, logprob in (*entry.top[:top], (entry.token_id, entry.logprob)):
            labelled.setdefault(self.label(token_id), max(logprob, _FLOOR))
        return labelled

    def _with_alternatives(self, entry: TokenLogprobs) -> Json:
        top = [self._entry(*each) for each in entry.top]
        return {**self._entry(entry.token_id, entry.logprob), "top_logprobs": top}

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = list(self._tokenizer.decode_token(token_id))
        return {"token": self.label(token_id), "logprob": max(logprob, _FLOOR), "bytes": data}

    def _ranked(self, entry: TokenLogprobs, top: int) -> Json:
        """The token itself comes first. This runs for up to 8 Mi logprobs, so it saves calls."""
        own_id, names = entry.token_id, self._key_and_label
        own_key, own_label = names(own_id)
        own = {"logprob": floored(entry.logprob), "rank": entry.rank, "decoded_token": own_label}
        ranked = {own_key: own}
        for rank, (token_id, logprob) in enumerate(entry.top, 1):
            if rank <= top:
                key, label = names(token_id)
                logprob = _FLOOR if logprob < _FLOOR else logprob
                ranked[key] = {"logprob": logprob, "rank": rank, "decoded_token": label}
            elif token_id == own_id:
                own["rank"] = rank
        return ranked


class LogprobColumns:
    """The completions route's parallel lists, for one choice, handed out piece by piece."""

    def __init__(self, writer: LogprobsWriter, tokenizer: Tokenizer, top: int) -> None:
        self._writer = writer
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
            top = partial(self._writer.by_label, entry, self._top)
            self._add_row(entry.token_id, max(entry.logprob, _FLOOR), top)

    def take(self) -> Json:
        columns, self._columns = self._columns, _no_columns()
        return columns

    def _add_row(self, token_id: int, logprob: float | None, top: Deferred | None) -> None:
        self._columns["tokens"].append(self._writer.label(token_id))
        self._columns["token_logprobs"].append(logprob)
        self._columns["top_logprobs"].append(top)
        self._columns["text_offset"].append(self._offset)
        self._offset += len(self._detokenizer.feed(token_id))


def floored(logprob: float) -> float:
    return max(logprob, _FLOOR)


def _no_columns() -> Json:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
