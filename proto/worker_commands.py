"""A multiplexed stream's `Commands`, in which what several requests share is sent once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from replique.core.constraints import GrammarSpec
from replique.core.request import GenerationRequest
from replique.core.shared import is_shared
from replique.errors import OverloadedError, RepliqueError, RequestError
from replique.proto import worker_pb2 as messages
from replique.proto.grammar_conversions import (
    count_parts_and_options,
    spec_to_message,
    write_limits,
)
from replique.proto.wire_format import split_fields
from replique.proto.worker_conversions import (
    SHARED_OPTIONS,
    SHARED_TOKEN_LISTS,
    request_from_message,
    request_to_message,
    shareable_values,
)

MAX_COMMANDS_BYTES = 32 * 2**20
"""The largest message that a worker takes."""
MAX_REQUEST_BYTES = 8 * 2**20
MAX_COMMANDS = 2**16
"""Submissions, shared parts and aborts in one message."""
MAX_ENTRIES = 2**19
"""Biases, choices and parts of constraints in one message. Each takes far longer than a token."""

_MAX_COPIED_BYTES = 2 * MAX_COMMANDS_BYTES
"""Of all constraints in a message. One has half, so that it leaves room for the others."""
_BATCH_BYTES = 4 * 2**20
_BATCH_REQUESTS = 1024
_MIN_SHARED_ENTRIES = 32
_ENTRIES_PER_PART = 8
_SUBMIT, _ABORT, _SHARED = 1, 2, 3
"""Their field numbers."""


class _Part(NamedTuple):
    message: messages.GenerateRequest
    size: int
    entries: int

    @classmethod
    def of(cls, message: messages.GenerateRequest) -> "_Part":
        return cls(message, message.ByteSize(), _entries(message))


class CommandsWriter:
    """Queues submissions and aborts, and hands them out a message at a time."""

    def __init__(self) -> None:
        self._submissions: dict[str, tuple[_Part, list[_Part]]] = {}
        self._aborts: list[str] = []
        self._parts: dict[tuple[str, int], tuple[Any, _Part]] = {}
        """By field and `id`. Holding the value keeps its `id` from being used again."""

    def __bool__(self) -> bool:
        return bool(self._submissions or self._aborts)

    def submit(self, request: GenerationRequest) -> None:
        """Raise a `RequestError` for what no message can hold."""
        shared = _worth_sharing(request)
        parts = [self._part(name, value) for name, value in shared.items()]
        message = request_to_message(_without(request, shared))
        if request.grammar:
            write_limits(request.grammar, message.grammar)
        own = _Part.of(message)
        if (size := own.size + sum(part.size for part in parts)) > MAX_REQUEST_BYTES:
            raise _too_large(size)
        self._submissions[request.request_id] = own, parts

    def abort(self, request_id: str) -> None:
        if self._submissions.pop(request_id, None) is None:
            self._aborts.append(request_id)

    def take(self, can_share: bool) -> messages.Commands:
        """The next message. Without `can_share`, each request has its own copy of everything."""
        commands = messages.Commands(abort=self._aborts[: MAX_COMMANDS // 2])
        del self._aborts[: MAX_COMMANDS // 2]
        self._parts.clear()
        indices: dict[int, tuple[int, _Part]] = {}
        size = entries = 0
        while self._submissions and len(commands.submit) < _BATCH_REQUESTS:
            own, parts = self._submissions[request_id := next(iter(self._submissions))]
            unsent = [part for part in parts if id(part) not in indices]
            added = own.size + sum(part.size for part in unsent)
            # A large part takes all of its requests along, or it would have to be sent again.
            limit = _BATCH_BYTES if unsent else _BATCH_BYTES + MAX_REQUEST_BYTES
            entries += own.entries + sum(part.entries for part in unsent)
            if size and (size + added > limit or entries > MAX_ENTRIES):
                break
            size += added
            del self._submissions[request_id]
            commands.submit.append(own.message)
            for part in unsent:
                if can_share:
                    indices[id(part)] = len(commands.shared), part
                    commands.shared.append(part.message)
                else:
                    commands.submit[-1].MergeFrom(part.message)
            if can_share:
                commands.submit[-1].shared.extend(indices[id(part)][0] for part in parts)
        return commands

    def _part(self, name: str, value: Any) -> _Part:
        if (known := self._parts.get((name, id(value)))) is None:
            if name == "constraint":
                fields: Any = {"grammar": spec_to_message(GrammarSpec(value))}
            else:
                fields = {"sampling": {name: value}} if name in SHARED_OPTIONS else {name: value}
            message = messages.GenerateRequest(**fields)
            known = self._parts[name, id(value)] = value, _Part.of(message)
        return known[1]


class CommandsReader:
    """Parses each request only when it is asked for, so that one too large is refused unparsed.

    Raises `DecodeError` for a message that is malformed or has too many commands.
    """

    def __init__(self, data: bytes, max_model_len: int) -> None:
        self._max_model_len = max_model_len
        self._fields: dict[int, list[memoryview]] = {_SUBMIT: [], _ABORT: [], _SHARED: []}
        for count, (number, content) in enumerate(split_fields(memoryview(data)), 1):
            if count > MAX_COMMANDS:
                raise DecodeError(f"it has more than {MAX_COMMANDS} commands")
            self._fields.get(number, []).append(content)
        self._values: dict[int, dict[str, Any] | RepliqueError] = {}
        self._limits: defaultdict[int, set[bytes]] = defaultdict(set)
        """Those that requests gave each shared constraint, by its index."""
        self._copied_bytes = self._entries = 0

    def submissions(self) -> Iterator[tuple[str, GenerationRequest | RepliqueError]]:
        """Each request's id, and the request or the reason for refusing it."""
        for data in self._fields[_SUBMIT]:
            if len(data) > MAX_REQUEST_BYTES:
                number, first = next(split_fields(data))
                yield _text(first[:1024] if number == 1 else b""), _too_large(len(data))
                continue
            message = messages.GenerateRequest.FromString(bytes(data))
            try:
                self._count_entries(message)
                shared = self._shared_values(message)
                yield message.request_id, request_from_message(message, self._max_model_len, shared)
            except RepliqueError as error:
                yield message.request_id, error

    def aborts(self) -> Iterator[str]:
        return map(_text, self._fields[_ABORT])

    def _shared_values(self, request: messages.GenerateRequest) -> dict[str, Any]:
        indices, parts, merged = request.shared, self._fields[_SHARED], {}
        if len(indices) > 16 or any(index >= len(parts) for index in indices):
            raise RequestError("shared", "must be at most 16 indices into the message's `shared`")
        if (size := sum(len(parts[index]) for index in indices)) > MAX_REQUEST_BYTES:
            raise _too_large(size)
        for index in indices:
            if index not in self._values:
                try:
                    message = messages.GenerateRequest.FromString(bytes(parts[index]))
                    self._count_entries(message)
                    self._values[index] = shareable_values(message, self._max_model_len)
                except RepliqueError as error:
                    self._values[index] = error
            if isinstance(values := self._values[index], RepliqueError):
                raise values.with_traceback(None)
            if "constraint" in values:
                self._count_spec(index, request.grammar.SerializeToString())
            merged.update(values)
        return merged

    def _count_entries(self, request: messages.GenerateRequest) -> None:
        """The request that passes the limit is still read, so that a retry makes progress."""
        is_costly = request.sampling.logit_bias or request.grammar.HasField("constraint")
        if self._entries >= MAX_ENTRIES and is_costly:
            raise OverloadedError("The message has too many biases and constraints; send it again.")
        self._entries += _entries(request)

    def _count_spec(self, index: int, limits: bytes) -> None:
        """A pod is sent a constraint again for each different token limit or budget."""
        if limits in (known := self._limits[index]):
            return
        size = len(self._fields[_SHARED][index])
        if size * (len(known) + 1) > MAX_COMMANDS_BYTES:
            raise RequestError(
                "finish_within",
                f"differs between prompts, which makes over {MAX_COMMANDS_BYTES} bytes of copies "
                "of the constraint; give all prompts one token limit, or split the request",
            )
        if known:  # The message's own size bounds the first copies.
            if self._copied_bytes + size > _MAX_COPIED_BYTES:
                raise OverloadedError("The message has too many constraints; send it again.")
            self._copied_bytes += size
        known.add(limits)


def parse_request(data: bytes) -> messages.GenerateRequest:
    """The request of a `Generate` call."""
    if len(data) > MAX_REQUEST_BYTES:
        raise _too_large(len(data))
    try:
        message = messages.GenerateRequest.FromString(data)
    except DecodeError:
        raise RequestError("", "the message is not a valid GenerateRequest") from None
    if message.shared:
        raise RequestError("shared", "is only for requests in `Commands`")
    return message


def _entries(request: messages.GenerateRequest) -> int:
    entries = len(request.sampling.logit_bias)
    if request.grammar.HasField("constraint"):
        parts, options = count_parts_and_options(request.grammar.constraint)
        entries += _ENTRIES_PER_PART * parts + options
    return entries


def _worth_sharing(request: GenerationRequest) -> dict[str, Any]:
    values = {name: getattr(request, name) for name in SHARED_TOKEN_LISTS}
    values |= {name: getattr(request.sampling, name) for name in SHARED_OPTIONS}
    shared = {
        name: value
        for name, value in values.items()
        if is_shared(value) and len(value) >= _MIN_SHARED_ENTRIES
    }
    return shared | ({"constraint": request.grammar.constraint} if request.grammar else {})


def _without(request: GenerationRequest, shared: dict[str, Any]) -> GenerationRequest:
    if not shared:
        return request
    token_lists: dict[str, Any] = {name: () for name in SHARED_TOKEN_LISTS if name in shared}
    options: dict[str, Any] = {name: None for name in SHARED_OPTIONS if name in shared}
    sampling = replace(request.sampling, **options) if options else request.sampling
    return replace(request, **token_lists, sampling=sampling, grammar=None)


def _too_large(size: int) -> RequestError:
    parts = "prompt, draft, options and constraint"
    return RequestError("", f"The {parts} take {size} bytes; the limit is {MAX_REQUEST_BYTES}.")


def _text(data: memoryview | bytes) -> str:
    return str(data, "utf-8", "replace")
