"""/v1/completions"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import concat
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, PlainValidator

from replique.api.encoding import Json
from replique.api.exchange import (
    ChoicesExchange,
    ChoicesRequest,
    Context,
    check_choice_count,
)
from replique.api.limits import check_repeated, token_counter
from replique.api.logprobs import LogprobColumns, LogprobsWriter
from replique.api.prompt_logprobs import PromptLogprobsWriter
from replique.core.request import TokenLogprobs
from replique.frontend import Completion, Delta, LogprobOptions
from replique.frontend.fields import Flag, prompt_id_lists
from replique.frontend.frontend import Prompt
from replique.frontend.options import TopCount


def _prompts(value: Any) -> Sequence[Prompt]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return value
    try:
        return prompt_id_lists(value)
    except ValueError:
        raise ValueError("must be a string, an array of token ids, or an array of either") from None


def _count(value: Any) -> Any:
    # Clients written for chat send a flag.
    return {True: 0, False: None}[value] if isinstance(value, bool) else value


class CompletionsRequest(ChoicesRequest):
    prompt: Annotated[Sequence[Prompt], PlainValidator(_prompts)]
    echo: Flag = False
    logprobs: Annotated[TopCount | None, BeforeValidator(_count)] = None

    unsupported: ClassVar[Mapping[str, str]] = {
        **ChoicesRequest.unsupported,
        "suffix": "is not supported; write the model's fill-in-the-middle tokens in the prompt",
        "tools": "are for /v1/chat/completions",
        "top_logprobs": "is for /v1/chat/completions; here, logprobs is the count",
    }


class CompletionsExchange(ChoicesExchange):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, context: Context, body: Json) -> None:
        self.request = request = CompletionsRequest.parse(body)
        # Its ids are packed now, and their lists need not stay in memory beside the echoes.
        del body["prompt"]
        super().__init__(context, request)
        check_choice_count("prompt", len(request.prompt) * request.n)
        if request.echo and not request.truncate_prompt_tokens:  # Before the cost of tokenising.
            check_repeated(
                "echo", ((each, request.n) for each in request.prompt if isinstance(each, str))
            )
        wanted = [request.prompt_logprobs, request.logprobs if request.echo else None]
        prompt_top = max((count for count in wanted if count is not None), default=None)
        self.completions = context.frontend.prepare(
            request.prompt,
            request,
            LogprobOptions(request.logprobs, prompt_top),
            count_tokens=token_counter("prompt", request.prompt),
        )
        self._writer = LogprobsWriter(
            context.frontend.tokenizer, as_token_ids=request.return_tokens_as_token_ids
        )
        self._prompt_writer = PromptLogprobsWriter(
            context.frontend, request.return_tokens_as_token_ids
        )
        self._echoes: list[str] = []
        check_repeated("echo" if request.echo else "return_token_ids", self._repeated())
        self._begun: dict[int, LogprobColumns | None] = {}

    def whole_choice(self, index: int, completion: Completion) -> Json:
        choice = self._choice(index, completion.text, completion.logprobs)
        if (top := self.request.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = self._prompt_writer.ranked(completion.prompt_logprobs, top)
        return choice

    def delta_choice(self, delta: Delta) -> Json:
        return self._choice(delta.choice, delta.text, delta.logprobs)

    def count_logprobs(self, deltas: Sequence[Delta]) -> int:
        beginning = {delta.choice for delta in deltas if delta.choice not in self._begun}
        echoed = sum(self.completions[index].prompt_logprob_count for index in beginning)
        return super().count_logprobs(deltas) + echoed

    def _choice(self, index: int, text: str, entries: Sequence[TokenLogprobs]) -> Json:
        """The next piece of a choice. The first also has what is reported of the prompt."""
        choice: Json = {"text": text, "logprobs": None}
        if index not in self._begun:
            completion, echo = self.completions[index], self._echoes[index // self.request.n]
            if echo:  # Deferred, or all choices' copies would be in memory together.
                choice["text"] = partial(concat, echo, text)
            if self.request.return_token_ids:
                choice["prompt_token_ids"] = completion.prompt_ids
            self._begun[index] = self._columns(completion, echo)
        if columns := self._begun[index]:
            columns.add(entries)
            choice["logprobs"] = columns.take()
        return choice

    def _columns(self, completion: Completion, echo: str) -> LogprobColumns | None:
        if self.request.logprobs is None:
            return None
        columns = LogprobColumns(
            self._writer, self.context.frontend.tokenizer, self.request.logprobs
        )
        if self.request.echo:
            first_id, scored = completion.prompt_ids[0], completion.prompt_logprobs
            top = self.request.logprobs
            columns.start_with(self._prompt_writer.columns(first_id, scored, top, echo), echo)
        return columns

    def _repeated(self) -> Iterator[tuple[Any, int]]:
        """Fills `_echoes` one at a time, since a short prompt of token ids can be a long text."""
        for index, completion in enumerate(self.completions[:: self.request.n]):
            self._echoes.append(self._echo(index))
            yield self._echoes[-1], self.request.n
            if self.request.return_token_ids:
                yield completion.prompt_ids, self.request.n

    def _echo(self, index: int) -> str:
        if not self.request.echo:
            return ""
        prompt = self.request.prompt[index]
        if isinstance(prompt, str) and not self.request.truncate_prompt_tokens:
            return prompt
        prompt_ids = self.completions[index * self.request.n].prompt_ids
        return self.context.frontend.tokenizer.decode(prompt_ids)
