"""Seeded mutations of valid requests. Most come out bad; a few are merely odd."""

import copy
import json

from replique.proto.worker_pb2 import GenerateRequest

_SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "pattern": "^x+$", "maxLength": 3},
        "b": {"type": "array", "items": {"$ref": "#/$defs/n"}, "minItems": 1},
    },
    "required": ["a"],
    "$defs": {"n": {"anyOf": [{"type": "integer", "minimum": 0}, {"enum": ["u", None]}]}},
}
_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "1"},
    {"role": "user", "content": "Hello"},
]
_SAMPLING = {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "stop": ["end"],
    "stop_token_ids": [3],
}
_OPENAI = {**_SAMPLING, "max_tokens": 2, "seed": 1, "n": 1, "logit_bias": {"7": 1}, "stream": False}
_FORMAT = {"name": "s", "schema": _SCHEMA, "strict": True}
_FUNCTION = {"name": "f", "description": "d", "parameters": _SCHEMA}
_HTTP_BODIES = (
    (
        "/v1/chat/completions",
        {**_OPENAI, "messages": _MESSAGES, "logprobs": True, "top_logprobs": 2},
    ),
    (
        "/v1/chat/completions",
        {
            "messages": _MESSAGES[-1:],
            "max_completion_tokens": 2,
            "tools": [{"type": "function", "function": _FUNCTION}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "stream": True,
            "stream_options": {"include_usage": True},
        },
    ),
    (
        "/v1/chat/completions",
        {
            "messages": _MESSAGES[-1:],
            "max_tokens": 2,
            "response_format": {"type": "json_schema", "json_schema": _FORMAT},
            "chat_template_kwargs": {"date": "x"},
        },
    ),
    ("/v1/completions", {**_OPENAI, "prompt": [[5, 6], [7]], "echo": True, "logprobs": 1}),
    ("/v1/completions", {"prompt": "a", "max_tokens": 2, "regex": "a+", "draft_token_ids": [5]}),
    ("/v1/completions", {"prompt": "a", "max_tokens": 2, "structured_outputs": {"choice": ["a"]}}),
    (
        "/v1/responses",
        {
            "input": [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}],
            "max_output_tokens": 2,
            "tools": [{"type": "function", **_FUNCTION}],
            "text": {"format": {"type": "json_schema", **_FORMAT}},
        },
    ),
    ("/generate", {"text": "a", "sampling_params": {**_SAMPLING, "max_new_tokens": 2}}),
    ("/tokenize", {"prompt": "a", "add_special_tokens": True}),
    ("/detokenize", {"tokens": [5, 6]}),
)
_NUMBERS = (
    -1,
    0,
    2**31,
    2**32 - 1,
    2**63,
    -(2**64),
    10**400,
    1e308,
    -0.5,
    float("nan"),
    float("inf"),
)
_TEXTS = ("", "\x00", "\ud800", "(", "a{9,1}", "(?<=a)b", r"\p{No", "#", "#/$defs/n", "é" * 9000)
_JUNK = (
    *_NUMBERS,
    *_TEXTS,
    *(None, True, False, [], {}, [None], [[]], [-1], [2**40], ["a", 1], {"": None}, {"type": 1}),
    {"$ref": "#"},
    json.loads("[" * 300 + "]" * 300),
)


def http_request(rng, model):
    """A route and a body."""
    route, body = copy.deepcopy(rng.choice(_HTTP_BODIES))
    body |= {} if route == "/generate" else {"model": model}
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        holder, key = rng.choice(list(_places(body)))
        if rng.random() < 0.1:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice(_JUNK))
        if not body:
            break
    payload = json.dumps(body).encode()
    return route, _damage(rng, payload) if rng.random() < 0.15 else payload


def grpc_request(rng):
    """A serialised `GenerateRequest`."""
    message = GenerateRequest(prompt_ids=[5, 6], sampling={"max_tokens": 2})
    sampling, constraint = message.sampling, message.grammar.constraint
    integer, real = rng.choice((0, 512, 2**31, 2**32 - 1)), float(rng.choice(_NUMBERS[7:]))
    text = rng.choice(_TEXTS).encode(errors="replace").decode()
    match rng.randrange(10):
        case 0:
            rng.choice((message.prompt_ids, message.resume_ids, message.draft_ids)).append(integer)
        case 1:
            message.prompt_ids[:] = [5] * rng.choice((0, 2047, 2048, 5000))
        case 2:
            names = "temperature top_p min_p repetition_penalty frequency_penalty presence_penalty"
            setattr(sampling, rng.choice(names.split()), real)
        case 3:
            names = (
                "top_k choice max_tokens min_tokens logprobs prompt_logprobs prompt_logprobs_start"
            )
            setattr(sampling, rng.choice(names.split()), integer)
        case 4:
            sampling.logit_bias[integer] = real
            sampling.stop_token_ids.append(integer)
        case 5:
            constraint.regex.pattern = text
            message.resume_ids.extend(rng.choices(range(512), k=rng.randrange(2)))
        case 6:
            constraint.json_schema.source = json.dumps(
                _SCHEMA | {rng.choice(list(_SCHEMA)): rng.choice(_JUNK)}
            )
        case 7:
            for _ in range(rng.choice((0, 1, 40, 120))):
                constraint = constraint.repeat
            rng.choice((constraint, constraint.free_text, constraint.choice)).SetInParent()
        case 8:
            constraint.control_token = message.grammar.finish_within = integer
        case 9:
            message.request_id = text
            return _damage(rng, message.SerializeToString())
    return message.SerializeToString()


def _places(value, depth=0):
    if isinstance(value, dict | list) and depth < 12:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key], depth + 1)


def _damage(rng, payload):
    cut = rng.randrange(len(payload))
    return payload[:cut] + rng.choice((b"", rng.randbytes(3) + payload[cut:], b"\xff" * 9))
