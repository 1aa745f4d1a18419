"""Requests and token events to and from their protobuf messages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from replique.core.adapters import UnknownAdapterError
from replique.core.alternatives import alternatives
from replique.core.logprob_table import LogprobTable
from replique.core.options import INT32_MAX
from replique.core.request import (
    SAMPLING_FIELDS,
    FinishReason,
    GenerationRequest,
    SamplingParams,
    TokenEvent,
    TokenLogprobs,
    WorkerInfo,
)
from replique.core.shared import FEWEST_PACKED_IDS, SharedArray, SharedDict, SharedList, SharedTuple
from replique.core.validation import check_entry_count
from replique.errors import (
    ContextLengthError,
    GrammarError,
    OverloadedError,
    RepliqueError,
    RequestError,
    UnavailableError,
    encodable,
)
from replique.proto import worker_pb2 as messages
from replique.proto.control_conversions import control_from_message
from replique.proto.grammar_conversions import spec_from_message, spec_to_message, with_limits
from replique.proto.pooling_conversions import (
    pooler_from_status,
    pooling_from_request,
    pooling_to_message,
)

MAX_REQUEST_ID_LENGTH = 512
SHARED_TOKEN_LISTS = ("prompt_ids", "draft_ids")
SHARED_OPTIONS = [name for name, (_, rule) in SAMPLING_FIELDS.items() if rule.max_entries]
READS_TABLES = "replique-reads", "logprob-table-parts"
"""The metadata of a stream whose caller takes a prompt's logprobs as a `LogprobTable`."""

_DETAILED = -1
_TABLE_TYPES = {
    "token_ids": "<u4",
    "logprobs": "<f4",
    "ranks": "<u4",
    "top_token_ids": "<u4",
    "top_logprobs": "<f4",
}
_POOLED_BYTES_PER_TOKEN = 256
"""About what a buffered token's event takes."""
_ALTERNATIVE_BYTES = 128
"""About the memory that one alternative takes."""
_DEFAULTS = SamplingParams()
_PROTO_FIELDS = frozenset(messages.Sampling.DESCRIPTOR.fields_by_name)
_NUMBERS: dict[Any, type] = {float: float, int: int, int | None: int, bool: bool}
_FINISH_CODES: dict[FinishReason | None, messages.TokenEvent.FinishReason] = {
    None: messages.TokenEvent.FINISH_REASON_UNSPECIFIED,
    "stop": messages.TokenEvent.FINISH_REASON_STOP,
    "length": messages.TokenEvent.FINISH_REASON_LENGTH,
    "abort": messages.TokenEvent.FINISH_REASON_ABORT,
}
_FINISH_REASONS = {code: reason for reason, code in _FINISH_CODES.items()}


def request_to_message(request: GenerationRequest) -> messages.GenerateRequest:
    """The request must have passed `validate`, which keeps its numbers within their fields."""
    message = messages.GenerateRequest(
        request_id=request.request_id,
        prompt_ids=request.prompt_ids,
        sampling=_sampling_to_message(request.sampling),
        grammar=spec_to_message(request.grammar) if request.grammar else None,
        resume_ids=request.resume_ids,
        draft_ids=request.draft_ids,
        priority=request.priority,
        pooling=pooling_to_message(request.pooling),
        adapter=request.adapter,
    )
    try:
        message.cache_salt = request.cache_salt
    except ValueError:
        raise RequestError("cache_salt", "is not valid Unicode") from None
    return message


def request_from_message(
    message: messages.GenerateRequest,
    max_model_len: int = INT32_MAX,
    shared: Mapping[str, Any] | None = None,
) -> GenerationRequest:
    """`shared` has the `shareable_values` of the parts that the message refers to."""
    if len(message.request_id) > MAX_REQUEST_ID_LENGTH:
        raise RequestError("request_id", f"may have {MAX_REQUEST_ID_LENGTH} characters at most")
    values = {**shareable_values(message, max_model_len), **(shared or {})}
    grammar = None
    if "constraint" in values:
        grammar = with_limits(values["constraint"], message.grammar)
    elif message.HasField("grammar"):
        grammar = spec_from_message(message.grammar)  # Raises, for a missing constraint.
    options = {name: values[name] for name in SHARED_OPTIONS if name in values}
    numbers = _numbers_from_message(message.sampling)
    if pooling := pooling_from_request(message):
        numbers.setdefault("max_tokens", 0)
    return GenerationRequest(
        request_id=message.request_id,
        prompt_ids=values.get("prompt_ids", []),
        sampling=SamplingParams(**numbers, **options),
        grammar=grammar,
        resume_ids=_token_ids(message.resume_ids, max_model_len),
        draft_ids=values.get("draft_ids", []),
        cache_salt=message.cache_salt,
        priority=message.priority,
        pooling=pooling,
        adapter=message.adapter,
    )


def shareable_values(message: messages.GenerateRequest, max_model_len: int) -> dict[str, Any]:
    """Those that the message has, by name. They are the ones that can be large."""
    values: dict[str, Any] = {}
    if message.prompt_ids:
        values["prompt_ids"] = _token_ids(message.prompt_ids, max_model_len)
    if message.draft_ids:
        values["draft_ids"] = _packed(message.draft_ids, max_model_len)
    if message.grammar.HasField("constraint"):
        values["constraint"] = spec_from_message(message.grammar).constraint
    for name in SHARED_OPTIONS:
        if entries := getattr(message.sampling, name):
            check_entry_count(name, entries, SAMPLING_FIELDS[name].rule)
            is_map = isinstance(entries, Mapping)
            values[name] = SharedDict(sorted(entries.items())) if is_map else SharedTuple(entries)
    return values


def event_to_message(event: TokenEvent, as_table: bool = False) -> messages.TokenEvent:
    message = messages.TokenEvent(
        token_ids=event.token_ids,
        finish_reason=_FINISH_CODES[event.finish_reason],
        error=_error_to_message(event.error) if event.error else None,
        fingerprint=event.fingerprint,
        cached_tokens=event.cached_tokens,
        steered=event.steered,
        warnings=event.warnings,
        queue_seconds=event.queue_seconds,
        pooled=event.pooled,
    )
    message.logprobs.extend(map(_logprobs_to_message, event.logprobs))
    if as_table and event.prompt_logprobs:
        table = LogprobTable.of(event.prompt_logprobs)
        for name, dtype in _TABLE_TYPES.items():
            column = getattr(table, name).astype(dtype, copy=False)
            setattr(message.prompt_logprob_table, name, column.tobytes())
    else:
        message.prompt_logprobs.extend(map(_logprobs_to_message, event.prompt_logprobs))
    return message


def event_from_message(request_id: str, message: messages.TokenEvent) -> TokenEvent:
    return TokenEvent(
        request_id,
        token_ids=tuple(message.token_ids),
        logprobs=_logprobs_from_messages(message.logprobs),
        prompt_logprobs=_prompt_logprobs_from_message(message),
        finish_reason=_FINISH_REASONS[message.finish_reason],
        error=_error_from_message(message.error) if message.HasField("error") else None,
        fingerprint=message.fingerprint,
        cached_tokens=message.cached_tokens,
        steered=message.steered,
        warnings=tuple(message.warnings),
        queue_seconds=message.queue_seconds,
        pooled=message.pooled,
    )


def events_to_message(events: Sequence[TokenEvent], as_table: bool = False) -> messages.Events:
    token_ids, details = [], []
    for event in events:
        if len(event.token_ids) != 1 or (
            event.logprobs
            or event.finish_reason
            or event.steered
            or event.queue_seconds
            or event.prompt_logprobs
            or event.error
            or event.fingerprint
        ):
            token_ids.append(_DETAILED)
            details.append(event_to_message(event, as_table))
        else:
            token_ids.append(event.token_ids[0])
    return messages.Events(
        request_ids=[event.request_id for event in events],
        token_ids=token_ids,
        cached_tokens=[event.cached_tokens for event in events],
        details=details,
    )


def events_from_message(*batch: messages.Events) -> list[TokenEvent]:
    """A request's run of plain tokens becomes one event, even across messages.

    `EventQueue` would merge them too, but making an event for each takes three times as long.
    """
    events = []
    runs: dict[str, list[int]] = {}
    for message in batch:
        details = iter(message.details)
        columns = message.request_ids[:], message.token_ids[:], message.cached_tokens[:]
        for request_id, token_id, cached_tokens in zip(*columns, strict=True):
            if token_id == _DETAILED:
                runs.pop(request_id, None)
                events.append(event_from_message(request_id, next(details)))
            elif run := runs.get(request_id):
                run.append(token_id)
            else:
                run = runs[request_id] = [token_id]
                events.append(TokenEvent(request_id, run, cached_tokens=cached_tokens))
    return events


def info_from_message(status: messages.WorkerStatus) -> WorkerInfo:
    return WorkerInfo(
        status.fingerprint,
        status.vocab_size,
        status.max_model_len,
        tuple(status.eos_token_ids),
        pooler_from_status(status),
        dtype=status.dtype,
        tp_size=status.tp_size or 1,
        control=control_from_message(status.control),
        max_lora_rank=status.max_lora_rank,
        max_loras=status.max_loras,
    )


def _sampling_to_message(sampling: SamplingParams) -> messages.Sampling:
    fields, options = {}, {}
    for name in SAMPLING_FIELDS:
        value = getattr(sampling, name)
        if name in _PROTO_FIELDS:
            fields[name] = value
        elif value != getattr(_DEFAULTS, name):
            options[name] = float(value)
    return messages.Sampling(**fields, options=options)


def _numbers_from_message(message: messages.Sampling) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field, value in message.ListFields():  # Absent fields are not listed.
        if field.name == "options":
            values |= {name: _read_option(name, number) for name, number in value.items()}
        elif field.name not in SHARED_OPTIONS:
            values[field.name] = value
    return values


def _token_ids(ids: Any, max_model_len: int) -> Sequence[int]:
    """A list too long to be valid is not copied. `validate` refuses it by its length."""
    return ids if len(ids) > max_model_len else _packed(ids, max_model_len)


def _packed(ids: Any, limit: int) -> Sequence[int]:
    if len(ids) < FEWEST_PACKED_IDS:
        return SharedList(ids[:limit])
    return SharedArray("I", np.asarray(ids, np.uint32)[:limit].tobytes())


def _read_option(name: str, number: float) -> Any:
    kind = _NUMBERS.get(SAMPLING_FIELDS[name].type) if name in SAMPLING_FIELDS else None
    if kind is None:
        raise RequestError(name[:100], "is not a numeric option that this worker knows")
    if kind is not float and not (number.is_integer() and kind(number) == number):
        raise RequestError(name, f"must be of type {kind.__name__}, got {number}")
    return kind(number)


def _logprobs_to_message(entry: TokenLogprobs) -> messages.TokenLogprobs:
    return messages.TokenLogprobs(
        token_id=entry.token_id,
        logprob=entry.logprob,
        top_token_ids=[token_id for token_id, _ in entry.top],
        top_logprobs=[logprob for _, logprob in entry.top],
        rank=entry.rank,
        mask=entry.mask,
    )


def _logprobs_from_messages(entries: Iterable[messages.TokenLogprobs]) -> tuple[TokenLogprobs, ...]:
    return tuple(
        TokenLogprobs(
            entry.token_id,
            entry.logprob,
            alternatives(entry.top_token_ids[:], entry.top_logprobs[:]),
            entry.rank or None,
            entry.mask,
        )
        for entry in entries
    )


def _prompt_logprobs_from_message(message: messages.TokenEvent) -> Sequence[TokenLogprobs]:
    if not message.HasField("prompt_logprob_table"):
        return _logprobs_from_messages(message.prompt_logprobs)
    token_ids, logprobs, ranks, top_ids, top_logprobs = (
        np.frombuffer(getattr(message.prompt_logprob_table, name), dtype)
        for name, dtype in _TABLE_TYPES.items()
    )
    shape = len(token_ids), len(top_ids) // len(token_ids)
    return LogprobTable(
        token_ids, logprobs, ranks, top_ids.reshape(shape), top_logprobs.reshape(shape)
    )


def _error_to_message(error: RepliqueError) -> messages.Error:
    match error:
        case GrammarError():
            kind, field, reason = messages.Error.KIND_INVALID_GRAMMAR, error.field, error.reason
        case RequestError():
            kind, field, reason = messages.Error.KIND_INVALID_REQUEST, error.field, error.reason
        case OverloadedError():
            kind, field, reason = messages.Error.KIND_OVERLOADED, "", str(error)
        case _:
            kind, field, reason = messages.Error.KIND_UNAVAILABLE, "", str(error)
    return messages.Error(
        kind=kind, field=encodable(field), reason=encodable(reason), code=error.code
    )


def _error_from_message(message: messages.Error) -> RepliqueError:
    match message.kind:
        case messages.Error.KIND_INVALID_GRAMMAR:
            return GrammarError(message.field, message.reason)
        case messages.Error.KIND_INVALID_REQUEST if message.code == ContextLengthError.code:
            return ContextLengthError(message.field, message.reason)
        case messages.Error.KIND_INVALID_REQUEST if message.code == UnknownAdapterError.code:
            return UnknownAdapterError(message.field, message.reason)
        case messages.Error.KIND_INVALID_REQUEST:
            return RequestError(message.field, message.reason)
        case messages.Error.KIND_OVERLOADED:
            return OverloadedError(message.reason)
    return UnavailableError(message.reason)


def event_weight(event: TokenEvent) -> int:
    """An event's size in tokens and alternatives, by which buffers are bounded."""
    weight = max(len(event.token_ids), 1) + len(event.pooled) // _POOLED_BYTES_PER_TOKEN
    for entry in event.logprobs:
        weight += len(entry.top) + len(entry.mask) // _ALTERNATIVE_BYTES
    return weight
