"""The checks on JSON's text, against what Python's parser makes of it."""

import json
import random

import pytest

from replique.api.encoding import decode
from replique.errors import RequestError
from replique.frontend import json_limits
from replique.frontend.fields import join_path
from replique.frontend.json_limits import MAX_NODES, MAX_VALUES, check_json_size

PIECES = ["a", '"', "\\", "\\\\", "\\ud83d", "[", "{", "}", ",", "😀", "\n"]


def random_value(rng, depth=0):
    def text():
        return "".join(rng.choices(PIECES, k=rng.randrange(6)))

    match rng.randrange(4 if depth < 4 else 2):
        case 0:
            return text()
        case 1:
            return rng.choice([1, None, 2.5])
        case 2:
            return [random_value(rng, depth + 1) for _ in range(rng.randrange(5))]
    return {f"{n}{text()}": random_value(rng, depth + 1) for n in range(rng.randrange(5))}


def places(value, path=()):
    """The path of each value."""
    yield path, value
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[step], (*path, step))


def test_brackets_and_quotes_inside_strings_are_not_counted(monkeypatch):
    monkeypatch.setattr(json_limits, "_CHUNK_BYTES", 7)
    rng = random.Random(0)
    for _ in range(200):
        value = [random_value(rng) for _ in range(3)]
        values = [each for _, each in places(value)]
        nodes = sum(isinstance(each, str | list | dict) for each in values)
        nodes += sum(len(each) for each in values if isinstance(each, dict))
        text = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode().ljust(2 * nodes + 1)
        monkeypatch.setattr(json_limits, "MAX_NODES", nodes)
        check_json_size(text)
        monkeypatch.setattr(json_limits, "MAX_NODES", nodes - 1)
        with pytest.raises(RequestError, match=f"has {nodes} JSON arrays"):
            check_json_size(text)


def test_limits_are_reached_but_not_passed_and_grow_with_a_longer_body():
    def array(item, count):
        return b"[%b]" % b",".join([item] * count)

    for item, most in ((b"1", MAX_VALUES), (b"{}", MAX_NODES - 1)):
        check_json_size(array(item, most))
        with pytest.raises(RequestError, match="schema: has"):
            check_json_size(array(item, most + 1), "schema")
        check_json_size(array(item, most + 1).ljust(17 * 2**20))


@pytest.mark.parametrize("half", ["\ud83d", "\ude00"])
def test_a_lone_surrogate_is_named_wherever_it_is(half):
    rng = random.Random(half.encode(errors="surrogatepass"))
    for _ in range(200):
        body = {"a": "b", "c": random_value(rng), "d": random_value(rng)}
        path, text = rng.choice([each for each in places(body) if isinstance(each[1], str)])
        holder = dict(places(body))[path[:-1]]
        cut = rng.randint(0, len(text))
        holder[path[-1]] = text[:cut] + half + text[cut:]
        with pytest.raises(RequestError, match="lone surrogate") as refusal:
            decode(json.dumps(body).encode())
        assert refusal.value.field == join_path("", *path)


def test_a_lone_surrogate_in_a_key_or_after_another_fault():
    with pytest.raises(RequestError, match="A key in the body"):
        decode(rb'{"a": "b", "\ud83d": 1}')
    with pytest.raises(RequestError, match="not valid JSON"):
        decode(rb'{"a" "\ud83d"}')
