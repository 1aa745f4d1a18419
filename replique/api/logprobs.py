"""Logprobs in the shapes that OpenAI's and vLLM's routes give them."""

from collections.abc import Sequence
from functools import cache, partial

from replique.api.encoding import Deferred, Json
from replique.api.prompt_logprobs import FLOOR
from replique.core.request import TokenLogprobs
from replique.text.detokenizer import Detokenizer
from replique.text.tokenizer import Tokenizer


class LogprobsWriter:
    def __init__(self, tokenizer: Tokenizer, *, as_token_ids: bool = False) -> None:
        self._tokenizer = tokenizer
        self.label = cache("token_id:{}".format if as_token_ids else tokenizer.label)

    def entries(self, entries: Sequence[TokenLogprobs]) -> list[Deferred]:
        """Chat's list. The entries' bytes join up to the output, so a control token has none."""
        return [partial(self._with_alternatives, entry) for entry in entries]

    def by_label(self, entry: TokenLogprobs, top: int) -> Json:
        """The completions route's `top_logprobs`. Two tokens may look alike; the likelier stays."""
        labelled: dict[str, float] = {}
        for token_id, logprob in (*entry.top[:top], (entry.token_id, entry.logprob)):
            labelled.setdefault(self.label(token_id), max(logprob, FLOOR))
        return labelled

    def _with_alternatives(self, entry: TokenLogprobs) -> Json:
        top = [self._entry(*each) for each in entry.top]
        return {**self._entry(entry.token_id, entry.logprob), "top_logprobs": top}

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = list(self._tokenizer.decode_token(token_id))
        return {"token": self.label(token_id), "logprob": max(logprob, FLOOR), "bytes": data}


class LogprobColumns:
    """The completions route's parallel lists, for one choice, handed out piece by piece."""

    def __init__(self, writer: LogprobsWriter, tokenizer: Tokenizer, top: int) -> None:
        self._writer = writer
        self._top = top
        self._detokenizer = Detokenizer(tokenizer.decode_token)
        self._offset = 0
        self._columns = _no_columns()

    def start_with(self, prompt_columns: Json, echo: str) -> None:
        self._columns, self._offset = prompt_columns, len(echo)

    def add(self, entries: Sequence[TokenLogprobs]) -> None:
        columns, writer = self._columns, self._writer
        for entry in entries:
            columns["tokens"].append(writer.label(entry.token_id))
            columns["token_logprobs"].append(max(entry.logprob, FLOOR))
            columns["top_logprobs"].append(partial(writer.by_label, entry, self._top))
            columns["text_offset"].append(self._offset)
            self._offset += len(self._detokenizer.feed(entry.token_id))

    def take(self) -> Json:
        columns, self._columns = self._columns, _no_columns()
        return columns


def floored(logprob: float) -> float:
    return max(logprob, FLOOR)


def _no_columns() -> Json:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
