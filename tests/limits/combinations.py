"""Fields that cost most together, and constraints that a pod accepts."""

from collections.abc import Callable
from typing import NamedTuple

from replique.frontend.options import MAX_CHOICES
from tests.limits.target import LONG_CONTEXT

_TOKENS = LONG_CONTEXT - 64


class Combination(NamedTuple):
    largest_size: int
    likely_size: int | None
    """A guess at the largest that is accepted, which only saves time."""
    request: Callable[[int], tuple[str, dict]]
    """From a size to a route and a body."""


def _completion(**fields):
    return "/v1/completions", {"prompt": "Hello", "max_tokens": 1, "n": MAX_CHOICES, **fields}


def _chat(content="Hello", **fields):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "n": MAX_CHOICES}
    return "/v1/chat/completions", body | fields


def _generation(**fields):
    options = {"max_new_tokens": 1, "n": MAX_CHOICES}
    return "/generate", {"input_ids": [5], "sampling_params": options, **fields}


def _response(**fields):
    return "/v1/responses", {"input": "Hello", "max_output_tokens": 1, **fields}


def _own_stops(size, stop):
    options = (
        {"max_new_tokens": 1, "stop": [f"{prompt} {n}{stop}" for n in range(128)]}
        for prompt in range(size)
    )
    return _generation(input_ids=[[5]] * size, sampling_params=list(options))


def _shared_choices(size):
    options = {"max_new_tokens": 1, "guided_choice": [f"s{n}" for n in range(size)]}
    return _generation(input_ids=[[5]] * MAX_CHOICES, sampling_params=options)


def _functions(size, **fields):
    return [{"type": "function", "name": f"f{n}", **fields} for n in range(size)]


def _namespace(number, tools):
    return {"type": "namespace", "name": f"n{number}", "tools": tools}


def _allowed_namespaces(size):
    allowed = [{"type": "namespace", "name": "n0"}] * size
    choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
    return _response(tools=[_namespace(0, _functions(size))], tool_choice=choice)


def _unknown_names(size):
    """Each is compared with the known ones, in case it is a typo."""
    tools = _functions(512, **{f"unknown{n}": 1 for n in range(48)})
    items = [{"type": "additional_tools", "tools": tools}] * size
    return _response(input=[*items, {"role": "user", "content": "Hello"}])


def _schema(size):
    return {"type": "object", "properties": {f"k{n}": {"type": "integer"} for n in range(size)}}


def _own_limits(size):
    """Prompts of different lengths leave their outputs different amounts of room."""
    prompts = [[300] * length for length in range(1, MAX_CHOICES + 1)]
    schema = {"type": "integer", "description": "a" * size}
    fields = {"json_schema": schema, "finish_within_limit": True, "max_tokens": None}
    return _completion(prompt=prompts, n=1, **fields)


def _rules(size):
    return "".join(f'r{n}: "a" r{n + 1} | "b"\n' for n in range(size)) + f'r{size}: "c"\nstart: r0'


def _count(text):
    return "/v1/messages/count_tokens", {"messages": [{"role": "user", "content": text}]}


def _pooling(inputs, **fields):
    return "/pooling", {"input": inputs, **fields}


_PROSE = "It was a dark night. "
_TURN = {"role": "user", "content": "Hello there. " * 8}
_ROWS = {
    "rid × n": (2**22, 2**10, lambda size: _generation(rid="a" * size)),
    "logit_bias × n": (
        2**15,
        None,
        lambda size: _completion(logit_bias=dict.fromkeys(range(size), 1)),
    ),
    "prompt × n": (_TOKENS, None, lambda size: _completion(prompt=[300] * size)),
    "prompt × prompts": (2**11, None, lambda size: _completion(prompt=[[300] * size] * 1024, n=1)),
    "prompt of newlines": (7_000_000, 507_904, lambda size: _completion(prompt="\n" * size, n=1)),
    "messages of punctuation × n": (2**20, 63_488, lambda size: _chat("a." * size)),
    "tokenising: prose for /tokenize": (
        199_000,
        None,
        lambda size: ("/tokenize", {"prompt": _PROSE * size}),
    ),
    "tokenising: punctuation to count": (2**21 - 99, 507_904, lambda size: _count("a." * size)),
    "tokenising: prose × prompts": (
        680,
        None,
        lambda size: _completion(prompt=[_PROSE * size] * MAX_CHOICES, n=1),
    ),
    "tokenising: input × truncation": (
        2**15,
        None,
        lambda size: _response(input=[_TURN] * size, truncation="auto"),
    ),
    "prompt × echo × n": (2**20, 63_488, lambda size: _completion(prompt=" " * size, echo=True)),
    "prompt × return_token_ids × n": (
        _TOKENS,
        2**13,
        lambda size: _completion(prompt=[30000] * size, return_token_ids=True),
    ),
    "input_ids × return_prompt_token_ids × n": (
        _TOKENS,
        2**13,
        lambda size: _generation(input_ids=[30000] * size, return_prompt_token_ids=True),
    ),
    "messages × return_prompt_token_ids × n": (
        _TOKENS,
        2**13,
        lambda size: _chat(" information" * size, return_prompt_token_ids=True),
    ),
    "max_tokens × logprobs × n": (
        LONG_CONTEXT // 2,
        32,
        lambda size: _completion(max_tokens=size, logprobs=128, ignore_eos=True),
    ),
    "logprobs: prompt × prompt_logprobs": (
        8000,  # An eighth of the limit, since the cost is in proportion to the reply.
        None,
        lambda size: _completion(prompt=[300] * size, prompt_logprobs=128, n=1),
    ),
    "short stops × prompts": (MAX_CHOICES, 256, lambda size: _own_stops(size, "")),
    "long stops × prompts": (64, 2, lambda size: _own_stops(size, "<|im_end|>a." * 80)),
    "tools × tool_choice": (512, None, _allowed_namespaces),
    "tools × unknown names": (16, None, _unknown_names),
    "tools × n": (512, None, lambda size: _chat(tools=_functions(size, parameters=_schema(4)))),
    "choices × n": (
        2**18,
        2**16,
        lambda size: _completion(guided_choice=[f"s{n}" for n in range(size)]),
    ),
    "choices × prompts": (250_000, 2**17, _shared_choices),
    "logprob_start_len": (3_000_000, 1, lambda size: _generation(logprob_start_len=[1] * size)),
    "schema × n": (2**16, 2**11, lambda size: _completion(json_schema=_schema(size))),
    "schema × finish_within_limit × prompts": (2**20, 31_744, _own_limits),
    "pooling: values × prompts": (2**11, 2**10, lambda size: _pooling([[5]] * size)),
    "pooling: values × tokens": (
        2**11,
        2**10,
        lambda size: _pooling([5] * size, task="token_embed"),
    ),
    "pooling: messages × conversations": (64, 32, lambda size: _pooling([[_TURN] * size] * 1024)),
    "pooling: variables × conversations": (
        2**16,
        None,
        lambda size: _pooling([[_TURN]] * 1024, chat_template_kwargs={"a": [[]] * size}),
    ),
    "regex × n": (2**16, 2**11, lambda size: _completion(regex="(a|bc)" * size)),
    "grammar × n": (2**16, 2**10, lambda size: _completion(guided_grammar=_rules(size))),
}
COMBINATIONS = {name: Combination(*row) for name, row in _ROWS.items()}
