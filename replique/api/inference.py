"""vLLM's /inference/v1/generate: token ids in and out."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from replique.api.encoding import END_OF_STREAM, Json, event
from replique.api.exchange import Context, Events, Exchange, StreamOptions, check_output_wanted
from replique.api.logprobs import floored
from replique.api.prompt_logprobs import PromptLogprobsWriter
from replique.core.request import TokenLogprobs
from replique.core.sampling_mask import mask_token_ids
from replique.errors import RequestError
from replique.frontend import Completion, Delta, LogprobOptions, Options
from replique.frontend.fields import Fields, Flag, Integer, Text, TokenIds, check_names
from replique.frontend.foreign import REFUSED
from replique.frontend.options import CacheSalt, TopCount
from replique.frontend.spans import shared_fingerprint, spans_field

_UNSUPPORTED = {
    **REFUSED,
    **dict.fromkeys(
        ("features", "content_parts", "encode_media_fragment", "return_prompt_features"),
        "images and other media are not supported",
    ),
    **dict.fromkeys(
        ("parse_context", "reasoning_parser_kwargs"), "is not supported; use /v1/chat/completions"
    ),
}


class InferenceOptions(Options):
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None

    unsupported: ClassVar[Mapping[str, str]] = {
        **Options.unsupported,
        **dict.fromkeys(
            ("extra_args", "trace_decode_token_ids", "prompt_logprob_token_ids"), "is not supported"
        ),
    }


class InferenceRequest(Fields):
    token_ids: TokenIds
    sampling_params: Any = Field(default_factory=dict)
    request_id: Annotated[Text, Field(max_length=1024)] = ""
    cache_salt: CacheSalt | None = None
    priority: Integer | None = None
    return_token_ids: Flag = False
    """Of the prompt."""
    output_mode: Literal["tokens"] = "tokens"
    stream: Flag = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def options(self) -> InferenceOptions:
        options = InferenceOptions.parse(self.sampling_params, "sampling_params")
        beside = {"cache_salt": self.cache_salt, "priority": self.priority}
        return options.model_copy(update={k: v for k, v in beside.items() if v is not None})


class InferenceExchange(Exchange):
    def __init__(self, context: Context, body: Json) -> None:
        self._request = request = InferenceRequest.parse(body)
        check_names(body, InferenceRequest.names(), _UNSUPPORTED, "")
        for name in sorted((InferenceOptions.names() - InferenceRequest.names()) & body.keys()):
            if body[name] is not None:
                raise RequestError(name, "belongs in sampling_params")
        self._options = options = request.options()
        check_output_wanted(options)
        if options.prompt_logprobs is not None and request.stream:
            raise RequestError("sampling_params.prompt_logprobs", "is not available in a stream")
        wanted = LogprobOptions(
            options.logprobs, options.prompt_logprobs, sampling_mask=context.return_sampling_mask
        )
        self.completions = context.frontend.prepare(
            [request.token_ids], options, wanted, "token_ids"
        )
        self.streams = request.stream
        self._context, self._created = context, int(time.time())
        self._prompt_writer = PromptLogprobsWriter(context.frontend)
        self._streamed_tokens = 0

    def whole(self) -> Json:
        first, fingerprint = self.completions[0], shared_fingerprint(self.completions)
        choices = [
            self._choice(index, each) | (spans_field(each) if fingerprint is None else {})
            for index, each in enumerate(self.completions)
        ]
        reply = self._envelope(fingerprint, choices) | self._prompt() | {"usage": self._usage()}
        reply["prompt_logprobs"] = None
        if (top := self._options.prompt_logprobs) is not None:
            reply["prompt_logprobs"] = self._prompt_writer.ranked(first.prompt_logprobs, top)
        return reply

    def events(self, deltas: Sequence[Delta]) -> Events:
        count = sum(self.completions[0].count_logprobs(delta.logprobs) for delta in deltas)
        return Events(partial(self._chunks, deltas), count)

    def closing(self) -> bytes:
        if not self._request.stream_options.include_usage:
            return END_OF_STREAM
        last = self._envelope(shared_fingerprint(self.completions), [])
        return event(last | {"usage": self._usage()}) + END_OF_STREAM

    def _chunks(self, deltas: Sequence[Delta]) -> bytes:
        events = []
        for delta in deltas:
            choice, completion = self._choice(delta.choice, delta), self.completions[delta.choice]
            if delta.finish_reason and len(completion.spans) > 1:
                choice |= spans_field(completion)
            chunk = self._envelope(delta.fingerprint, [choice])
            if not self._streamed_tokens:
                chunk |= self._prompt()
            self._streamed_tokens += len(delta.token_ids)
            if self._request.stream_options.continuous_usage_stats:
                chunk["usage"] = self._usage(self._streamed_tokens)
            events.append(event(chunk))
        return b"".join(events)

    def _envelope(self, fingerprint: str | None, choices: list[Json]) -> Json:
        return {
            "request_id": self._request.request_id or self._context.reply_id,
            "model": self._context.model,
            "created": self._created,
            "output_mode": "tokens",
            "system_fingerprint": fingerprint,
            "seed": self.completions[0].seed,
            "choices": choices,
        }

    def _prompt(self) -> Json:
        ids = {"prompt_token_ids": self.completions[0].prompt_ids}
        return self.warnings() | (ids if self._request.return_token_ids else {})

    def _choice(self, index: int, output: Completion | Delta) -> Json:
        completion, entries = self.completions[index], output.logprobs
        stop, sampling = completion.stop, completion.sampling
        asked = isinstance(stop, str) or stop in sampling.stop_token_ids
        logprobs = masks = None
        if self._options.logprobs is not None:
            logprobs = {"content": [partial(_position, each) for each in entries]}
        if sampling.sampling_mask:
            masks = [partial(mask_token_ids, each.mask) for each in entries]
        return {
            "index": index,
            "token_ids": output.token_ids,
            "logprobs": logprobs,
            "sampling_mask": masks,
            "finish_reason": output.finish_reason,
            "stop_reason": stop if asked and output.finish_reason else None,
        }

    def _usage(self, output: int | None = None) -> Json:
        prompt = len(self.completions[0].prompt_ids)
        if output is None:
            output = sum(len(each.token_ids) for each in self.completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }


def _position(entry: TokenLogprobs) -> Json:
    """The sampled token comes first among the likeliest."""
    chosen = _token(entry.token_id, entry.logprob, entry.rank)
    others = [
        _token(token_id, logprob, rank)
        for rank, (token_id, logprob) in enumerate(entry.top, 1)
        if token_id != entry.token_id
    ]
    return chosen | {"top_logprobs": [chosen, *others]}


def _token(token_id: int, logprob: float, rank: int | None) -> Json:
    # Clients of vLLM before 0.32 read `token`, and later ones `token_id`.
    label = f"token_id:{token_id}"
    return {"token_id": token_id, "token": label, "logprob": floored(logprob), "rank": rank}
