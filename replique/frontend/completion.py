"""One choice of one prompt: what to ask a worker for, and what has come back so far."""

import hashlib
from array import array
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Literal, NamedTuple, Self

from replique.core.request import GenerationRequest, SamplingParams, TokenEvent, TokenLogprobs
from replique.core.sampling_mask import mask_size
from replique.core.shared import once
from replique.errors import RequestError, UnavailableError
from replique.frontend.options import Options
from replique.frontend.reader import OutputReader
from replique.text.replies.parts import Kind, Part, PartDelta

Finish = Literal["stop", "length", "tool_calls", "abort"]


class Span(NamedTuple):
    """Output tokens that one fingerprint made, up to the next span's."""

    start: int
    fingerprint: str


class Delta(NamedTuple):
    """What one event added to a completion."""

    choice: int
    """The completion's index among those generated together."""
    parts: Sequence[PartDelta]
    """In order, with at most one entry for each part."""
    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprobs]
    finish_reason: Finish | None
    fingerprint: str
    """The one that made its tokens."""

    @property
    def text(self) -> str:
        return "".join([each.text for each in self.parts if each.part.kind == "text"])


class Completion:
    def __init__(
        self,
        stages: Sequence[GenerationRequest],
        reader: OutputReader,
        options: Options,
        seed: int | None,
        prompt_field: str,
        warnings: list[str],
    ) -> None:
        """`stages` are run in turn, each resuming where the last one reached its limit."""
        self._stages = list(stages)
        self._reader = reader
        self._prompt_field = prompt_field
        self.options = options
        self.sampling = stages[-1].sampling
        self.prompt_ids = stages[-1].prompt_ids
        self.seed = seed
        """None if none was given and none is needed."""
        self.warnings = warnings
        """What was not done as the request asked, each as "field: reason". Choices share it."""

        self.request_id = ""
        self.rid = ""
        """The id that the caller gave it, in SGLang's shape."""
        self.fingerprint = ""
        """The one that makes its next token. An update of the weights changes it."""
        self.spans: tuple[Span, ...] = ()
        self.token_ids: list[int] = []
        """Up to the token that ended the output, which is included."""
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: Sequence[TokenLogprobs] = ()
        self.parts = reader.reply.parts
        self.finish_reason: Finish | None = None
        self.stop: str | int | None = None
        """The stop string or the token that ended the output."""
        self.reasoning_tokens = reader.reasoning_tokens
        """None unless reasoning is told apart from the text."""
        self.cached_tokens = 0
        self.queue_seconds = 0.0
        self.steered = False
        self.pooled = b""
        """A pooling request's result. `pooled_values` reads it."""

    @property
    def text(self) -> str:
        return self._joined("text")

    @property
    def reasoning(self) -> str:
        return self._joined("reasoning")

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    @property
    def prompt_logprob_count(self) -> int:
        """How many logprobs of the prompt were asked for, alternatives included."""
        top, start = self.sampling.prompt_logprobs, self.sampling.prompt_logprobs_start
        return 0 if top is None else max(len(self.prompt_ids) - start, 0) * (top + 1)

    @property
    def output_logprob_count(self) -> int:
        """The same for the output so far."""
        return self.count_logprobs(self.logprobs)

    def count_logprobs(self, entries: Sequence[TokenLogprobs]) -> int:
        """Alternatives count, and so do the tokens of sampling masks."""
        masked = sum(mask_size(each.mask) for each in entries) if self.sampling.sampling_mask else 0
        return len(entries) * ((self.sampling.logprobs or 0) + 1) + masked

    def snapshot(self) -> Self:
        """The output so far, for another thread to read while this one grows."""
        frozen = copy(self)
        frozen.parts = [part.snapshot() for part in self.parts]
        frozen.token_ids, frozen.logprobs = self.token_ids[:], self.logprobs[:]
        return frozen

    def next_request(self, request_id: str) -> GenerationRequest | None:
        """What to ask a worker for now, or None if there is nothing more to ask."""
        if self.finish_reason or not self._stages:
            return None
        self.request_id = request_id
        stage = self._stages.pop(0)
        resume_ids = (*stage.resume_ids, *self.token_ids)
        return replace(stage, request_id=request_id, resume_ids=resume_ids)

    def feed(self, event: TokenEvent, choice: int) -> Delta:
        reader, token_ids, logprobs = self._reader, event.token_ids, event.logprobs
        finish: Finish | None = event.finish_reason
        if not self.token_ids:
            self.cached_tokens, self.queue_seconds = event.cached_tokens, event.queue_seconds
            self.prompt_logprobs = event.prompt_logprobs or self.prompt_logprobs
            if finish == "abort" and self.prompt_logprob_count:
                raise UnavailableError("A pause ended the request before its prompt was scored.")
        if not self.spans or (self.spans[-1].fingerprint != self.fingerprint and token_ids):
            self.spans += (Span(len(self.token_ids), self.fingerprint),)

        ended = finish == "stop"  # The last token is a stop token, and not part of the text.
        count = reader.feed_all(token_ids[:-1] if ended else token_ids)
        if reader.stop is not None:
            token_ids, logprobs, finish = token_ids[:count], logprobs[:count], "stop"
        elif ended:
            reader.feed_end_token(token_ids[-1])
            self.stop = token_ids[-1]
        elif finish == "length" and self._stages:
            finish = None

        if finish:
            reader.finish()
            if reader.stop is not None:
                self.stop, finish = reader.stop, "stop"
            self.finish_reason = finish = (
                "tool_calls" if finish == "stop" and self.calls else finish
            )
            self.steered, self.pooled = event.steered, event.pooled
        self.reasoning_tokens = reader.reasoning_tokens
        self.token_ids += token_ids
        self.logprobs += logprobs
        parts = reader.reply.take_deltas()
        return Delta(choice, parts, token_ids, logprobs, finish, self.spans[-1].fingerprint)

    def with_caller_field(self, error: RequestError) -> RequestError:
        """A worker's error, with its field renamed to the one that the caller wrote."""
        return with_caller_field(error, self.options, self._prompt_field)

    def part_id(self, prefix: str, position: int = 0) -> str:
        return part_id(self.sampling, self.prompt_ids, prefix, position)

    def _joined(self, kind: Kind) -> str:
        return "".join([part.text for part in self.parts if part.kind == kind])


def part_id(sampling: SamplingParams, prompt_ids: Sequence[int], prefix: str, position: int) -> str:
    """An id for a tool call or message: equal for equal requests, and new in each turn."""
    digest = hashlib.sha256(_packed([sampling.seed, sampling.choice, position]))
    digest.update(once(_packed, prompt_ids))
    return f"{prefix}_{digest.hexdigest()[:24]}"


def _packed(numbers: Sequence[int]) -> bytes:
    return array("q", numbers).tobytes()


def with_caller_field(error: RequestError, options: Options, prompt_field: str) -> RequestError:
    name, dot, rest = error.field.partition(".")
    if name == "prompt":
        return error.at(prompt_field)
    if name == "finish_within":
        name = "max_tokens"
    if name == "resume_ids":
        name = "resume_token_ids"
    return error.at(options.field_path(name) + dot + rest)
