"""What the routes that generate text have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import ClassVar, NamedTuple

from pydantic import Field

from replique.api.encoding import (
    END_OF_STREAM,
    Body,
    Deferred,
    Json,
    event,
    event_in_pieces,
    gathered,
)
from replique.api.errors import describe
from replique.errors import RequestError
from replique.frontend import Completion, Delta, Frontend, Options
from replique.frontend.fields import Fields, Flag, Integer
from replique.frontend.options import MAX_CHOICES, TopCount
from replique.frontend.spans import shared_fingerprint, spans_field

MANY_SCORES = 4096
"""A reply with more logprobs is written in pieces, and off the event loop."""


@dataclass(frozen=True, slots=True)
class Context:
    """What a route knows of a request beside its body."""

    frontend: Frontend
    model: str
    reply_id: str
    report_cached_tokens: bool
    return_sampling_mask: bool = False


class Events(NamedTuple):
    """Some events of a stream, yet to be written."""

    write: Callable[[], Body]
    logprob_count: int = 0
    """With many logprobs, `write` runs on another thread while the output grows."""


class Exchange(ABC):
    """One request: the completions it needs, and their rendering as one reply or a stream."""

    completions: list[Completion]
    streams: bool
    closes_whole: ClassVar[bool] = False
    """Whether a stream's last events repeat the whole reply."""

    @abstractmethod
    def whole(self) -> Json | list[Deferred]: ...

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, deltas: Sequence[Delta]) -> Events: ...

    def closing(self) -> bytes:
        return END_OF_STREAM

    def failure(self, error: Exception) -> bytes:
        """The last event of a stream that could not be finished."""
        return event(describe(error)[1])

    def warnings(self) -> Json:
        """The reply's `warnings` field, which is left out when there are none."""
        warnings = self.completions[0].warnings
        return {"warnings": warnings} if warnings else {}


class StreamOptions(Fields):
    include_usage: Flag = False
    continuous_usage_stats: Flag = False


class ChoicesRequest(Options):
    """The fields that chat and plain completions share."""

    stream: Flag = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    best_of: Integer | None = None
    prompt_logprobs: TopCount | None = None
    return_token_ids: Flag = False
    return_tokens_as_token_ids: Flag = False

    unsupported: ClassVar[Mapping[str, str]] = {
        **Options.unsupported,
        "sampling_params": "is for /generate; here, send its fields at the top level",
        "input_ids": "is for /generate; send token ids as the prompt of /v1/completions",
    }


class ChoicesExchange(Exchange):
    """A reply made of `choices`, streamed as chunks of the same shape."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, context: Context, request: ChoicesRequest) -> None:
        if request.best_of not in (None, 1, request.n):
            raise RequestError("best_of", "is not supported; ask for n choices with logprobs")
        if request.prompt_logprobs is not None and request.stream:
            raise RequestError("prompt_logprobs", "is not available in a stream")
        self.context = context
        self.streams = request.stream
        self._request = request
        self._created = int(time.time())
        self._chunk: Json = {}
        self._streamed_tokens = 0

    @abstractmethod
    def whole_choice(self, index: int, completion: Completion) -> Json:
        """The route's own fields of a finished choice."""

    @abstractmethod
    def delta_choice(self, delta: Delta) -> Json:
        """The route's own fields of a chunk's choice."""

    def whole(self) -> Json:
        choices, envelope = [], self._envelope(self.whole_object) | self.warnings()
        for index, completion in enumerate(self.completions):
            choice = {
                "index": index,
                **self.whole_choice(index, completion),
                **self._ending(completion),
            }
            if self._request.return_token_ids:
                choice["token_ids"] = completion.token_ids
            if envelope["system_fingerprint"] is None:
                choice |= spans_field(completion)
            choices.append(choice)
        return {**envelope, "choices": choices, "usage": self._usage()}

    def opening(self) -> bytes:
        self._chunk = self._envelope(self.chunk_object)
        if self._request.stream_options.include_usage:
            self._chunk["usage"] = None
        return b""

    def events(self, deltas: Sequence[Delta]) -> Events:
        count = self.count_logprobs(deltas)
        return Events(partial(stream_events, self._chunks(deltas), count), count)

    def _chunks(self, deltas: Sequence[Delta]) -> Iterator[Json]:
        for delta in deltas:
            choice = self.delta_choice(delta)
            choice["index"] = delta.choice
            if delta.finish_reason:
                completion = self.completions[delta.choice]
                choice |= self._ending(completion)
                if len(completion.spans) > 1:
                    choice |= spans_field(completion)
            else:
                choice["finish_reason"] = None
            if self._request.return_token_ids:
                choice["token_ids"] = delta.token_ids
            self._streamed_tokens += len(delta.token_ids)
            self._chunk["system_fingerprint"] = delta.fingerprint
            yield self.chunk(choice)

    def count_logprobs(self, deltas: Sequence[Delta]) -> int:
        return sum(len(entry.top) + 1 for delta in deltas for entry in delta.logprobs)

    def closing(self) -> bytes:
        if not self._request.stream_options.include_usage:
            return END_OF_STREAM
        self._chunk["system_fingerprint"] = shared_fingerprint(self.completions)
        return event({**self._chunk, "choices": [], "usage": self._usage()}) + END_OF_STREAM

    def chunk(self, choice: Json, extra: Json | None = None) -> Json:
        chunk = {**self._chunk, "choices": [choice], **(extra or {})}
        if self._request.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage(self._streamed_tokens)
        return chunk

    def _envelope(self, kind: str) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.context.reply_id}",
            "object": kind,
            "created": self._created,
            "model": self.context.model,
            "system_fingerprint": shared_fingerprint(self.completions),
            "seed": self.completions[0].seed,
        }

    def _ending(self, completion: Completion) -> Json:
        stop = completion.stop
        asked = isinstance(stop, str) or stop in completion.sampling.stop_token_ids
        ending: Json = {
            "finish_reason": completion.finish_reason,
            "stop_reason": stop if asked else None,
        }
        if self._request.finish_within_limit:
            ending["steered"] = completion.steered
        return ending

    def _usage(self, output: int | None = None) -> Json:
        prompts = self.completions[:: self._request.n]
        prompt = sum(len(completion.prompt_ids) for completion in prompts)
        if output is None:
            output = sum(len(completion.token_ids) for completion in self.completions)
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }
        if self.completions[0].reasoning_tokens is not None:
            reasoning = sum(completion.reasoning_tokens or 0 for completion in self.completions)
            usage["completion_tokens_details"] = {"reasoning_tokens": min(reasoning, output)}
        if self.context.report_cached_tokens:
            cached = sum(completion.cached_tokens for completion in prompts)
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage


def stream_events(values: Iterable[Json], logprob_count: int) -> Body:
    if logprob_count > MANY_SCORES:
        return gathered(chain.from_iterable(map(event_in_pieces, values)))
    return b"".join(map(event, values))


def check_choice_count(field: str, choices: int) -> None:
    if not choices:
        raise RequestError(field, "must not be empty")
    if choices > MAX_CHOICES:
        raise RequestError(
            field, f"asks for {choices} choices in all; split it into requests of {MAX_CHOICES}"
        )


def check_output_wanted(options: Options) -> None:
    if options.max_tokens is not None and options.max_tokens < 1:
        raise RequestError(options.field_path("max_tokens"), "must be at least 1")
