"""The routes of reward and embedding models: vLLM's, OpenAI's and SGLang's."""

import base64
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from replique.api.encoding import Deferred, Json, encode, encode_numbers
from replique.api.exchange import Context, Events, Exchange, check_choice_count
from replique.api.limits import token_counter
from replique.core.pooling import MAX_POOLED_VALUES, PoolingParams, Task
from replique.errors import RequestError
from replique.frontend import Delta
from replique.frontend.pooling import (
    Input,
    PoolingOptions,
    is_conversation,
    pooled_values,
    pooler_of,
    read_inputs,
    value_count,
    whole_prompt_task,
)
from replique.frontend.sglang_encode import EncodeRequest, encode_result
from replique.frontend.spans import shared_fingerprint

MAX_BATCH_MESSAGES = 2**13
"""In a batch of conversations."""
MAX_REPEATED_SETTINGS_BYTES = 2**20
"""Of `tools` and `chat_template_kwargs`, times the conversations after the first."""

_BLOCK_VALUES = 2**14


class InputRequest(PoolingOptions):
    input: Any = None
    messages: Any = None

    def inputs(self) -> dict[str, Input]:
        if (self.input is None) == (self.messages is None):
            raise RequestError("input", "give either input or messages")
        if self.messages is None:
            return read_inputs(self.input, "input")
        inputs = read_inputs(self.messages, "messages")
        if not all(map(is_conversation, inputs.values())):
            raise RequestError("messages", "must be an array of messages, or an array of those")
        return inputs


class VectorRequest(InputRequest):
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"

    def encoded(self, values: NDArray[np.float32]) -> Any:
        if self.encoding_format == "float":
            return _deferred(values)
        return partial(_base64, values, ">f4" if self.endianness == "big" else "<f4")


class PoolingRequest(VectorRequest):
    task: Task | None = None


class _PooledExchange(Exchange):
    streams = False

    def __init__(self, context: Context) -> None:
        self._context, self._pooler = context, pooler_of(context.frontend)

    def events(self, deltas: Sequence[Delta]) -> Events:
        raise NotImplementedError("A pooled reply is never streamed.")

    def warnings(self) -> Json:
        warnings = [warning for each in self.completions for warning in each.warnings]
        return {"warnings": warnings} if warnings else {}

    def _check_sizes(self, field: str) -> None:
        count = sum(value_count(self._pooler, each) for each in self.completions)
        if count > (limit := MAX_POOLED_VALUES):
            reason = f"would give {count} values, and the limit is {limit}; split the request"
            raise RequestError(field, reason)


class _ListExchange(_PooledExchange):
    """A reply with an entry in `data` for each input."""

    id_prefix: ClassVar[str]

    def _prepare(self, request: InputRequest, params: PoolingParams) -> None:
        inputs = request.inputs()
        counter = _check_inputs(request, inputs)
        self.completions = request.prepare(self._context.frontend, inputs, params, counter)
        self._check_sizes(_field_of(inputs))
        self._created = int(time.time())

    @abstractmethod
    def entry(self, values: NDArray[np.float32]) -> Json: ...

    def whole(self) -> Json:
        data, fingerprint = [], shared_fingerprint(self.completions)
        for index, completion in enumerate(self.completions):
            data.append({"index": index, **self.entry(pooled_values(self._pooler, completion))})
            if fingerprint is None:  # The weights were updated meanwhile.
                data[-1]["system_fingerprint"] = completion.fingerprint
        tokens = sum(len(each.prompt_ids) for each in self.completions)
        usage: Json = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        if self._context.report_cached_tokens:
            cached = sum(each.cached_tokens for each in self.completions)
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return {
            "id": f"{self.id_prefix}-{self._context.reply_id}",
            "object": "list",
            "created": self._created,
            "model": self._context.model,
            "system_fingerprint": fingerprint,
            "data": data,
            "usage": usage,
            **self.warnings(),
        }


class ClassifyExchange(_ListExchange):
    id_prefix = "classify"

    def __init__(self, context: Context, body: Json) -> None:
        super().__init__(context)
        if "classify" not in self._pooler.tasks:
            other = "/pooling" if self._pooler.classifies else "/v1/embeddings"
            raise RequestError("model", f"gives no score for a whole prompt; use {other}")
        request = InputRequest.parse(body)
        self._prepare(request, request.params("classify"))

    def entry(self, values: NDArray[np.float32]) -> Json:
        labels = self._pooler.labels
        label = labels[values.argmax()] if labels else None
        return {"label": label, "probs": _deferred(values), "num_classes": len(values)}


class EmbeddingsExchange(_ListExchange):
    """As in SGLang, a classifier's embedding is its raw scores."""

    id_prefix = "embd"

    def __init__(self, context: Context, body: Json) -> None:
        super().__init__(context)
        if (task := whole_prompt_task(self._pooler)) is None:
            raise RequestError("model", "gives no vector for a whole prompt; use /pooling")
        self._request = request = VectorRequest.parse(body)
        self._prepare(request, request.params(task, raw_scores=True))

    def entry(self, values: NDArray[np.float32]) -> Json:
        return {"object": "embedding", "embedding": self._request.encoded(values)}


class PoolingExchange(_ListExchange):
    id_prefix = "pooling"

    def __init__(self, context: Context, body: Json) -> None:
        super().__init__(context)
        self._request = request = PoolingRequest.parse(body)
        self._prepare(request, request.params(request.task or self._pooler.tasks[0]))

    def entry(self, values: NDArray[np.float32]) -> Json:
        return {"object": "pooling", "data": self._request.encoded(values)}


class EncodeExchange(_PooledExchange):
    def __init__(self, context: Context, body: Json) -> None:
        super().__init__(context)
        request = EncodeRequest.parse(body)
        inputs, self._is_batch = request.inputs()
        counter = _check_inputs(request, inputs)
        self.completions = request.prepare_all(context.frontend, inputs, counter)
        self._check_sizes(_field_of(inputs))

    def whole(self) -> Any:
        """A result, or a list of them."""
        results = [encode_result(self._pooler, each, _deferred) for each in self.completions]
        return results if self._is_batch else results[0]


def classify(context: Context, body: Json) -> Exchange:
    """vLLM and SGLang give this path different fields, and each gets its own reply."""
    is_sglang = body.get("text") is not None or body.get("input_ids") is not None
    if is_sglang and (body.get("input") is not None or body.get("messages") is not None):
        raise RequestError("input", "give one of input, messages, text and input_ids")
    return (EncodeExchange if is_sglang else ClassifyExchange)(context, body)


def _check_inputs(request: PoolingOptions, inputs: Mapping[str, Input]) -> Callable[[int], None]:
    """Bounds the work of rendering and tokenising, and returns the counter of tokens."""
    field = _field_of(inputs)
    check_choice_count(field, len(inputs))
    conversations = list(filter(is_conversation, inputs.values()))
    if conversations[1:] and sum(map(len, conversations)) > MAX_BATCH_MESSAGES:
        reason = f"has more than {MAX_BATCH_MESSAGES} messages in all; split the request"
        raise RequestError(field, reason)
    if repeats := len(conversations[1:]):
        size = repeats * len(encode([request.tools, request.chat_template_kwargs]))
        if size > MAX_REPEATED_SETTINGS_BYTES:
            raise RequestError(
                field,
                f"would repeat {size} bytes of tools and chat_template_kwargs, and the limit is "
                f"{MAX_REPEATED_SETTINGS_BYTES}; send fewer conversations",
            )
    return token_counter(field, [each for each in inputs.values() if isinstance(each, str)])


def _deferred(values: NDArray[np.float32]) -> Deferred | list[Deferred]:
    if values.ndim == 1:
        return partial(encode_numbers, values)
    rows = max(_BLOCK_VALUES // values.shape[1], 1)
    return [partial(_rows, values[start : start + rows]) for start in range(0, len(values), rows)]


def _rows(values: NDArray[np.float32]) -> bytes:
    return encode_numbers(values)[1:-1]


def _base64(values: NDArray[np.float32], dtype: str) -> Iterator[bytes]:
    flat, step = values.ravel(), 3 * _BLOCK_VALUES  # Blocks of three bytes need no padding.
    yield b'"'
    for start in range(0, len(flat), step):
        yield base64.b64encode(flat[start : start + step].astype(dtype, copy=False).data)
    yield b'"'


def _field_of(inputs: Mapping[str, Input]) -> str:
    return next(iter(inputs)).partition("[")[0]
