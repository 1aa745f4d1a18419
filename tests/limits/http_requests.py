"""Requests that fill a field with each shape of value that suits its type, at any size."""

import json
import math
import re
from functools import cache, lru_cache, partial

from replique.errors import RequestError
from replique.frontend.json_limits import check_depth, check_json_size
from replique.frontend.options import MAX_CHOICES
from replique.gateway.config import GatewayConfig
from tests.limits.fields import get, is_valid, with_value

MAX_BODY_BYTES = GatewayConfig().max_body_bytes
_PROMPT_FIELDS = {"/v1/completions": ["prompt"], "/generate": ["text", "input_ids"]}
_ROOM = 2**15
"""Bytes of a body that are left for the other fields."""
_PLACE = "<the value>"
_ITEM = "<the number>"


def _array(item, count):
    return f"[{','.join([item] * count)}]"


def _numbered(brackets, template, count):
    return brackets[0] + ",".join(map(template.__mod__, range(count))) + brackets[1]


def _text(unit):
    return lambda size: json.dumps((unit * size)[:size], ensure_ascii=False)


def _schema(size):
    return '{"type":"object","properties":%s}' % _numbered("{}", '"k%d":{"type":"integer"}', size)  # noqa: UP031


def _divided(item, parts):
    return lambda size: _array(item(max(size // parts, 1)), parts)


SHAPES = {
    str: {
        "newlines": _text("\n"),
        "punctuation": _text("a."),
        "emoji": _text("😀"),
        "control tokens": _text("<|im_start|>"),
        "JSON text": lambda size: json.dumps(f'{{"examples":{_array("[]", size)}}}'),
    },
    int: {"integer": str},
    float: {"number": lambda size: f"{size}.0"},
    bool: {"true": lambda size: "true"},
    list: {
        "token ids": lambda size: _array("300", size),
        "strings": lambda size: _numbered("[]", '"s%d"', size),
        "128 strings": _divided(_text("a."), 128),
        "arrays": lambda size: _array("[300]", size),
        "1,024 arrays": _divided(lambda size: _array("300", size), MAX_CHOICES),
        "objects": lambda size: _array("{}", size),
    },
    dict: {
        "numbered keys": lambda size: _numbered("{}", '"%d":1', size),
        "properties": _schema,
        "numbers in a schema": lambda size: f'{{"type":"object","examples":{_array("300", size)}}}',
        "nesting": lambda size: '{"items":' * size + "{}" + "}" * size,
    },
}
"""For each JSON type, functions from a size to JSON text."""


def shapes_for(field):
    """The name and function of each shape that suits the field."""
    shapes = {name: shape for kind in field.kinds for name, shape in SHAPES[kind].items()}
    if isinstance(items := get(field.sample, field.path), list):
        shapes["copies"] = _copies(json.dumps(items[-1]))
    return sorted(shapes.items()) or [("true", SHAPES[bool]["true"])]


def encode_with(path, shape, body, size):
    text = json.dumps(with_value(body, path, _PLACE)).encode()
    return text.replace(json.dumps(_PLACE).encode(), encoded(shape, size))


def with_most_choices(route, body):
    """None if the route has only one."""
    path = ("sampling_params", "n") if route == "/generate" else ("n",)
    if is_valid(route, json.dumps(with_value(body, path, 2)).encode()):
        return with_value(body, path, MAX_CHOICES)
    return None


def with_most_prompts(route, body):
    """None if the route has only one."""
    for name in _PROMPT_FIELDS.get(route, ()):
        if name in body:
            return body | {name: [body[name]] * MAX_CHOICES}
    return None


@cache
def largest_size(shape, must_parse=True):
    """To within a sixteenth: what fits in a body and, by default, in the limits on its JSON."""
    if shape(1) == shape(2**12):
        return 1
    if len(shape(2**12)) < 10:  # A number.
        return 2**63 - 1
    size = 2**12 * (MAX_BODY_BYTES - _ROOM) // len(shape(2**12).encode())
    while len(encoded(shape, size)) > MAX_BODY_BYTES - _ROOM:
        size = size * 15 // 16
    if not must_parse or _parses(shape, size):
        return size
    low, high = 1, size
    while high - low > high // 16:
        middle = (low + high) // 2 if high < 4 * low else math.isqrt(low * high)
        low, high = (middle, high) if _parses(shape, middle) else (low, middle)
    return low


def _parses(shape, size):
    text = b'{"a":[[[[[[%b,%b]]]]]]}' % (shape(size).encode(), _array("{}", 2**11).encode())
    try:
        check_json_size(text)
        check_depth(text)
    except RequestError:
        return False
    return True


@lru_cache(128)
def encoded(shape, size):
    return shape(size).encode()


@cache
def _copies(item):
    """With names and ids numbered, since they may have to differ."""
    template = re.sub(r'"(f|c)"', rf'"\1{_ITEM}"', item)
    return lambda size: f"[{','.join(template.replace(_ITEM, str(n)) for n in range(size))}]"


def whole_bodies():
    """For each shape in a field that is ignored: a name, and functions for its size and payload."""

    def payload(shape, ending, size):
        return b'{"tokens":[5],"a":%b%b}' % (encoded(shape, size), ending)

    for name, shape in (each for kind in (str, list, dict) for each in SHAPES[kind].items()):
        largest = partial(largest_size, shape)
        yield f"any field: {name}", partial(largest, False), partial(payload, shape, b"")
        broken = partial(payload, shape, rb',"b":"\ud83d"')
        yield f"a lone surrogate after {name}", largest, broken
