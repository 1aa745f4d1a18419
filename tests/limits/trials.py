"""Takes each case to its limit on a target. The test and benchmarks/limits.py both run these."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from replique.core.adapters import MAX_ADAPTERS, MAX_NAME_LENGTH, MAX_PATH_LENGTH
from replique.frontend.fields import join_path
from replique.frontend.messages import MAX_MESSAGES
from tests.limits.combinations import COMBINATIONS
from tests.limits.control_requests import (
    LOAD,
    UNLOAD,
    control_cases,
    loading,
    longest_name,
    uses_of_adapters,
)
from tests.limits.fields import POOLING_ROUTES, all_fields, generating_routes, is_valid, with_value
from tests.limits.grpc_requests import control_messages, grpc_cases
from tests.limits.http_requests import (
    encode_with,
    encoded,
    largest_size,
    shapes_for,
    whole_bodies,
    with_most_choices,
    with_most_prompts,
)
from tests.limits.search import closer_to_limit, largest_accepted
from tests.limits.target import Target
from tests.support.adapters import write_modules

_FIELDS_IN_A_TRIAL = 12
_SHORT_BYTES = 2**12
_LOCAL_BYTES = 2**16


class Request(NamedTuple):
    name: str
    size: int
    payload: Callable[[int], bytes]
    """From a size."""
    sender: Callable
    """Takes a `Target` and a payload, and returns the status."""
    needs_model: bool
    pools: bool = False


class Trial(NamedTuple):
    name: str
    run: Callable
    """Takes a function that sends a `Request` and says whether it was accepted."""


def field_trials(rng, matches=lambda name: True):
    """Each field of each route and message, in a random order.

    A route's field gets one shape of value, chosen at random from those that it accepts.
    """
    groups, trials, limits = defaultdict(list), [], {}
    for field in rng.sample(all_fields(), len(all_fields())):
        shapes = rng.sample(options := shapes_for(field), len(options))
        if matches(str(field)):
            groups[field.route, id(field.sample)].append((field, shapes))
    for fields in groups.values():
        for start in range(0, len(fields), _FIELDS_IN_A_TRIAL):
            group = fields[start : start + _FIELDS_IN_A_TRIAL]
            name = ", ".join(str(field) for field, _ in group)
            trials.append(Trial(name, partial(_over_http, group, limits)))
    for cases in grpc_cases():
        if matches(cases[0].name):
            trials.append(Trial(cases[0].name, partial(_over_grpc, cases, limits)))
    rng.shuffle(trials)
    return trials


def body_trials():
    """Each shape at the size of a whole body, which the limits on JSON may refuse."""
    return [Trial(name, partial(_whole_body, name, *rest)) for name, *rest in whole_bodies()]


def combination_trials():
    return [Trial(name, partial(_combined, name, *each)) for name, each in COMBINATIONS.items()]


def control_trials(adapters=MAX_ADAPTERS):
    """Each field of the control routes and of `Control`. Then this many adapters."""
    return [
        Trial("control: routes", _control_fields),
        Trial("control: gRPC", _control_messages),
        Trial("control: adapters", partial(_adapters, adapters)),
    ]


def _control_fields(send):
    """At the limits on names, on paths and on the body."""
    with tempfile.TemporaryDirectory() as folder:
        for name, route, payload in control_cases(Path(folder, "missing")):
            fits = largest_accepted(lambda size, each=payload: len(each(size)) <= 2**16, 2**16)
            for size in {min(fits, MAX_NAME_LENGTH), min(fits, MAX_PATH_LENGTH - 256), fits}:
                send(_control(name, size, route, payload))
        send(_control(name, 2**20, route, payload))


def _control_messages(send):
    for name, size, payload in control_messages():
        send(Request(name, size, payload, Target.control, needs_model=True))


def _adapters(count, send):
    """With the longest names and paths, all of which each change sends to the worker."""

    def post(name, route, body, build=_control):
        payload = json.dumps(body, ensure_ascii=False).encode()
        return send(build(f"adapters: {name}", 1, route, lambda _: payload))

    with tempfile.TemporaryDirectory() as folder:
        write_modules(Path(folder), {"model.layers.0.mlp.up_proj": (256, 64)})
        for number in range(count):
            assert post("loading", LOAD, loading(folder, number))
        if count == MAX_ADAPTERS:
            assert not post("one too many", LOAD, loading(folder, count))
        for name, route, body in uses_of_adapters(count):
            assert post(name, route, body | {"stream": True}, partial(_http, streamed=True))
        for number in range(count):
            assert post("unloading", UNLOAD, {"lora_name": longest_name(number)})


def _control(name, size, route, payload):
    return _http(name, size, route, payload, streamed=True)._replace(name=name)


def _whole_body(name, size, payload, send):
    send(_http(name, size(), "/detokenize", payload, streamed=False))


def _combined(name, largest, guess, build, is_sum, send):
    def payload(size, **defaults):
        return json.dumps(defaults | build(size)[1]).encode()

    route = build(1)[0]
    whole = _http(name, largest, route, payload, streamed=False)
    size = _find_limit(send, whole, guess)
    if size and is_sum:
        size = closer_to_limit(lambda size: send(whole._replace(size=size)), size, largest)
    # A pod may accept less than a gateway. Prompt logprobs are not for streams.
    if size and route in generating_routes() and "prompt_logprobs" not in build(1)[1]:
        streamed = _http(name, size, route, partial(payload, stream=True), streamed=True)
        _find_limit(send, streamed, guess)


def _over_http(group, limits, send):
    """A request for 1,024 choices takes a while, so fields with short values share theirs."""
    route, sample = group[0][0][:2]
    packs = []
    for field, shapes in group:
        name, shape, size = _alone(field, shapes, limits, send)
        if not size or route not in generating_routes():
            continue
        if len(value := encoded(shape, size)) > _SHORT_BYTES or field.path[-1] == "n":
            _multiply(name, route, sample, partial(encode_with, field.path, shape), size, send)
        else:
            _pack(packs, field, json.loads(value))
    for paths, body in packs:
        name = f"{route} {', '.join(join_path('', *path) for path in paths)}"
        _multiply(name, route, body, lambda body, _: json.dumps(body).encode(), 1, send)


def _alone(field, shapes, limits, send):
    """A name for the trial, the shape that it chose, and the largest size that is accepted."""

    def payload(shape, size):
        return encode_with(field.path, shape, field.sample, size)

    valid = (each for each in shapes if is_valid(field.route, payload(each[1], 1)))
    label, shape = next(valid, shapes[0])
    largest, sent, example = largest_size(shape), set(), json.loads(shape(1))
    request = _http(f"{field}: {label}", largest, field.route, partial(payload, shape), False)

    def accepts(size):
        """Short requests are tried in this process, which is far quicker."""
        if size < largest and len(encoded(shape, size)) < _LOCAL_BYTES:
            return is_valid(field.route, request.payload(size))
        if size < largest and field.route not in generating_routes() and isinstance(example, str):
            return False  # The limits on text to count are among the combinations.
        sent.add(size)
        return send(request._replace(size=size))

    key = field.path[-1], label
    guess = limits.get(key, MAX_MESSAGES if label == "copies" else 2**13)
    size = limits[key] = largest_accepted(accepts, largest, guess)
    if size and size not in sent:
        assert send(request._replace(size=size)), request.name
    return request.name, shape, size


def _pack(packs, field, value):
    """Add the value to the first pack that stays valid with it. A pack is paths and a body."""
    for index, (paths, body) in enumerate(packs):
        body = with_value(body, field.path, value)
        overlaps = any(path[: len(field.path)] == field.path[: len(path)] for path in paths)
        if not overlaps and is_valid(field.route, json.dumps(body).encode()):
            packs[index] = [*paths, field.path], body
            return
    packs.append(([field.path], with_value(field.sample, field.path, value)))


def _multiply(name, route, body, encode, size, send):
    """The most choices go to the real worker, and the most prompts to the one with no model."""

    def send_body(label, body, streamed):
        body = body | {"stream": True} if streamed else body
        return send(_http(name + label, size, route, partial(encode, body), streamed))

    many = with_most_choices(route, body)
    # Some options are not for streams.
    if not send_body(" × n" * bool(many), many or body, streamed=True) and many:
        send_body(" × n", many, streamed=False)
    if many := with_most_prompts(route, body):
        send_body(" × prompts", many, streamed=False)


def _http(name, size, route, payload, streamed):
    pools = route in POOLING_ROUTES
    sender = partial(Target.post, route=route, streamed=streamed, pools=pools)
    return Request(name + ", streamed" * streamed, size, payload, sender, streamed, pools)


def _over_grpc(cases, limits, send):
    """The first case finds the field's limit, and the others multiply that.

    `limits` remembers each limit, as a guess for another field of the same name.
    """
    limit = None
    for case in cases:
        sender = Target.generate
        if case.requests is not None:
            sender = partial(Target.multiplex, requests=case.requests)
        size = min(case.largest_size, limit or case.largest_size)
        request = Request(case.name, size, case.payload, sender, needs_model=True)
        key = case.name.split(".")[-1]
        limits[key] = _find_limit(send, request, limits.get(key))
        limit = limit or limits[key]


def _find_limit(send, request, guess):
    return largest_accepted(lambda size: send(request._replace(size=size)), request.size, guess)
