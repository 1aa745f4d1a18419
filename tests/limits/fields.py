"""Every field of every route, found from the request types that the routes parse.

Each route is tried with each sample body, and the types that read it are recorded. So a new field
or route needs nothing here, unless it accepts none of the samples.
"""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin
from unittest import mock

from replique.api import pooling
from replique.api.encoding import decode
from replique.api.routes import ROUTES, Api
from replique.errors import RepliqueError
from replique.frontend.fields import Fields, join_path
from tests.support.scripted import scripted_frontend
from tests.support.scripted_worker import POOLER

KINDS = frozenset({str, int, float, bool, list, dict})
POOLING_ROUTES = {
    route for route, handler in ROUTES.items() if handler.__module__ == pooling.__name__
}

_UNDECLARED = [((name,), KINDS) for name in ("model", "lora_path", "unknown")]
"""`Api` reads the first two before any route does."""
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
_FUNCTION = {"name": "f", "description": "d", "parameters": _SCHEMA}
_CALL = {"name": "f", "arguments": "{}"}
_TEXT = [{"type": "text", "text": "Hello"}]
_FORMAT = {"name": "s", "schema": _SCHEMA}
_GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "a"}
_CUSTOM_TOOL = {"type": "custom", "name": "f", "format": _GRAMMAR}
_SAMPLES = (
    {"prompt": "Hello", "max_tokens": 1},
    {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1},
    {"input": "Hello", "max_output_tokens": 1},
    {"text": "Hello", "sampling_params": {"max_new_tokens": 1, "n": 1}},
    {"input_ids": [5], "sampling_params": {"max_new_tokens": 1, "n": 1}, "return_logprob": True},
    {"tokens": [5]},
    {"token_ids": [5], "sampling_params": {"max_tokens": 1}},
    {
        "messages": [
            {"role": "user", "content": _TEXT},
            {"role": "assistant", "tool_calls": [{"id": "c", "function": _CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": "1"},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "response_format": {"type": "json_schema", "json_schema": _FORMAT},
        "logprobs": True,
        "max_tokens": 1,
    },
    {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
            {"type": "function_call", "call_id": "c", **_CALL},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [{"type": "function", **_FUNCTION}],
        "text": {"format": {"type": "json_schema", **_FORMAT}},
        "max_output_tokens": 1,
    },
    {
        "system": _TEXT,
        "messages": [
            {"role": "user", "content": _TEXT},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1"}],
            },
        ],
        "tools": [{"name": "f", "description": "d", "input_schema": _SCHEMA}],
        "max_tokens": 1,
    },
    {
        "messages": [
            {
                "role": "user",
                "content": [
                    *_TEXT,
                    {"type": "search_result", "source": "s", "content": _TEXT},
                    {"type": "document", "source": {"type": "text", "data": "Hello"}},
                ],
            },
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]},
            {"role": "user", "content": "Hello"},
        ],
        "max_tokens": 1,
    },
    {
        "input": [
            {"role": "user", "content": "Hello"},
            {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "1"},
            {"type": "reasoning", "content": [{"text": "Hm"}]},
            {"type": "agent_message", "author": "a", "content": "Hello"},
            {"type": "additional_tools", "tools": [{"type": "function", "name": "f"}]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [_CUSTOM_TOOL]}],
        "max_output_tokens": 1,
    },
)


class Field(NamedTuple):
    route: str
    sample: dict
    """A body that the route accepts."""
    path: tuple[str | int, ...]
    kinds: frozenset[type]
    """The JSON types that it may have."""

    def __str__(self):
        return f"{self.route} {join_path('', *self.path)}"


@cache
def all_fields():
    """Those that the types declare, the other values in the samples, and `_UNDECLARED`."""
    found = {}
    for route in {handler: route for route, handler in reversed(ROUTES.items())}.values():
        accepted = [(body, types) for body in _SAMPLES if (types := _types_that_read(route, body))]
        assert accepted, f"{route} accepts none of the samples; add one"
        for body, types in accepted:
            declared = [each for path, kind in types for each in _declared(kind, path)]
            for path, kinds in (*declared, *_values(body, ()), *_UNDECLARED):
                known = found.get((route, path))
                # The first sample that has the field is the best one to vary it in.
                if known is None or (get(known.sample, path) is None and get(body, path)):
                    kinds |= known.kinds if known else frozenset()
                    found[route, path] = Field(route, body, path, kinds)
    return list(found.values())


@cache
def generating_routes():
    exchanges = {route for route, handler in ROUTES.items() if isinstance(handler, type)}
    return exchanges - POOLING_ROUTES


def is_valid(route, payload):
    """Whether a gateway would accept it, for a model with SmolLM2's context."""
    try:
        _prepare(route, decode(payload))
    except RepliqueError:
        return False
    return True


def get(body, path):
    try:
        for step in path:
            body = body[step]
    except (LookupError, TypeError):
        return None
    return body


def with_value(body, path, value):
    """A copy. Objects and arrays on the way are made where they are missing."""
    if not path:
        return value
    step, rest = path[0], path[1:]
    if isinstance(step, int):
        holder = list(body) if isinstance(body, list) and body else [None]
    else:
        holder = dict(body) if isinstance(body, dict) else {}
    holder[step] = with_value(get(holder, [step]), rest, value)
    return holder


def _prepare(route, body):
    frontend = scripted_frontend()
    if route in POOLING_ROUTES:
        frontend.stream.model = replace(frontend.stream.model, pooler=POOLER)
    Api(frontend, ("smol",)).prepare(route, body)


def _types_that_read(route, body):
    """Each request type and where in the body it reads. Empty if the route refuses the body."""
    types, parse = [], Fields.parse.__func__

    def recording(kind, value, path=""):
        steps = re.findall(r"\[(\d+)\]|(\w+)", path)
        steps = tuple(int(index) if index else name for index, name in steps)
        if isinstance(get(body, steps), dict):  # Or it reads something that a route has rewritten.
            types.append((steps, kind))
        return parse(kind, value, path)

    with mock.patch.object(Fields, "parse", classmethod(recording)):
        try:
            _prepare(route, copy.deepcopy(body))
        except RepliqueError:
            return []
    return types


def _declared(kind, path):
    for name, field in kind.model_fields.items():
        first, *others = [field.alias] if field.alias else kind.aliases()[name]
        # A validator may take other types than the one that it returns, as `stop` takes a string.
        is_converted = any(hasattr(each, "func") for each in field.metadata)
        options = list(_options(field.annotation))
        kinds = frozenset().union(*map(_kinds, options))
        for alias in (first, *others):
            yield (*path, alias), KINDS if is_converted and list in kinds else kinds
        for option in options:
            inner, steps = option, (first,)
            if get_origin(option) is list:
                inner, steps = next(_options(get_args(option)[0])), (first, 0)
            if isinstance(inner, type) and issubclass(inner, Fields) and inner is not kind:
                yield from _declared(inner, (*path, *steps))


def _options(annotation):
    if get_origin(annotation) is Annotated:
        yield from _options(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for option in get_args(annotation):
            yield from _options(option)
    elif annotation is not NoneType:
        yield annotation


def _kinds(annotation):
    kind = get_origin(annotation) or annotation
    if kind is Literal:
        return {type(value) for value in get_args(annotation)} & KINDS
    if kind is Any or not isinstance(kind, type):
        return KINDS
    return {kind} & KINDS or {dict if issubclass(kind, Mapping | Fields) else list}


def _values(value, path):
    if path:
        yield path, frozenset({type(value)})
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield from _values(value[step], (*path, step))
