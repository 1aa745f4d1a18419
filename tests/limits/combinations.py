"""Fields that cost most together, and constraints that a pod accepts."""

import random
import string
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from replique.frontend.json_limits import MAX_VALUES
from replique.frontend.options import MAX_CHOICES
from tests.limits.target import LONG_CONTEXT
from tests.support.scripted import smol_tokenizer

_TOKENS = LONG_CONTEXT - 64
_IDS_FOR_EACH = MAX_VALUES // MAX_CHOICES - 1
_DRAWS = Counter()


class Combination(NamedTuple):
    largest_size: int
    likely_size: int | None
    """A guess at the largest that is accepted, which only saves time."""
    request: Callable[[int], tuple[str, dict]]
    """From a size to a route and a body."""
    is_sum: bool = False
    """Whether its limit is on a sum of costs, and so is at no round size."""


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


def _tokenize(prompt):
    return "/tokenize", {"prompt": prompt, "return_token_strs": True}


def _fresh_random(size):
    """Another seed each time, so that no cache has seen the text."""
    _DRAWS[size] += 1
    return random.Random(f"{size} {_DRAWS[size]}")


def _varied(alphabet, size):
    return "".join(_fresh_random(size).choices(alphabet, k=size))[:size]


def _random_ids(size):
    return _fresh_random(size).choices(range(100, len(smol_tokenizer())), k=size)


def _decoded(size):
    """Such text is a few tokens longer when it is tokenised again."""
    return smol_tokenizer().decode(_random_ids(size * 15 // 16 or 1))


def _varied_count(alphabet, size):
    return _count(_varied(alphabet, size))


def _varied_prompts(alphabet, size):
    text = _varied(alphabet, size * MAX_CHOICES)
    return _completion(prompt=[text[at : at + size] for at in range(0, len(text), size)], n=1)


def _scored(prompts, size, **fields):
    return _completion(prompt=[_random_ids(size)] * prompts, **{"n": 1} | fields)


def _scored_generation(prompts, top, size):
    fields = {"return_logprob": True, "logprob_start_len": 0, "return_text_in_logprobs": True}
    ids, options = [_random_ids(size)] * prompts, {"max_new_tokens": 1}
    return _generation(input_ids=ids, sampling_params=options, top_logprobs_num=top, **fields)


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
    "prompt × prompts": (
        _IDS_FOR_EACH,
        None,
        lambda size: _completion(prompt=[[300] * size] * 1024, n=1),
    ),
    "prompt of newlines": (7_000_000, 507_904, lambda size: _completion(prompt="\n" * size, n=1)),
    "messages of punctuation × n": (2**20, 63_488, lambda size: _chat("a." * size)),
    "prompt of random tokens × n": (_TOKENS, None, lambda size: _completion(prompt=_decoded(size))),
    "tokenising: prose for /tokenize": (199_000, 2**17, lambda size: _tokenize(_PROSE * size)),
    "tokenising: prompts for /tokenize": (2**15, None, lambda size: _tokenize([_PROSE * 6] * size)),
    "detokenising": (MAX_VALUES - 9, None, lambda size: ("/detokenize", {"tokens": [300] * size})),
    "tokenising: punctuation to count": (2**21 - 99, 507_904, lambda size: _count("a." * size)),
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
    "logprob_start_len": (
        MAX_VALUES - 9,
        1,
        lambda size: _generation(logprob_start_len=[1] * size),
    ),
    "schema × n": (2**16, 2**11, lambda size: _completion(json_schema=_schema(size))),
    "schema × finish_within_limit × prompts": (2**20, 31_744, _own_limits),
    "pooling: values × prompts": (2**11, 2**10, lambda size: _pooling([[5]] * size)),
    "pooling: values × tokens": (
        2**12,
        2**11,
        lambda size: _pooling([5] * size, task="token_embed"),
    ),
    "pooling: values × tokens in base64": (
        2**12,
        2**11,
        lambda size: _pooling([5] * size, task="token_embed", encoding_format="base64"),
    ),
    "pooling: messages × conversations": (64, 8, lambda size: _pooling([[_TURN] * size] * 1024)),
    "pooling: variables × conversations": (
        2**16,
        None,
        lambda size: _pooling([[_TURN]] * 1024, chat_template_kwargs={"a": [[]] * size}),
    ),
    "regex × n": (2**16, 2**11, lambda size: _completion(regex="(a|bc)" * size)),
    "grammar × n": (2**16, 2**10, lambda size: _completion(guided_grammar=_rules(size))),
}
_ALPHABETS = {
    "newlines": "\n",
    "one long word": "etaoinshrdlu",
    "digits": string.digits,
    "short words": "etaoinshrdlu    ",
    "few words": "ab  ",
    "rare words among common ones": [*string.ascii_lowercase, *[" the and of it "] * 3],
    "ASCII": string.printable,
    "Chinese": "".join(map(chr, range(0x4E00, 0x5A00))) + "。" * 300,
}
_SUMS = {
    "tokenising: prose × prompts": (
        680,
        None,
        lambda size: _completion(prompt=[_PROSE * size] * MAX_CHOICES, n=1),
    ),
    **{
        f"tokenising: {name} to count": (2**22 - 999, 2**20, partial(_varied_count, alphabet))
        for name, alphabet in _ALPHABETS.items()
    },
    **{
        f"tokenising: {name} × prompts": (2**14 - 99, 2**12, partial(_varied_prompts, alphabet))
        for name, alphabet in _ALPHABETS.items()
    },
    "logprobs: prompt × prompt_logprobs": (
        _TOKENS,
        63_488,
        partial(_scored, 1, prompt_logprobs=128),
    ),
    "logprobs: prompt × echo": (_TOKENS, 63_488, partial(_scored, 1, echo=True, logprobs=128)),
    "logprobs: prompt × echo, in a stream": (
        _TOKENS,
        63_488,
        partial(_scored, 1, echo=True, logprobs=128, stream=True),
    ),
    "logprobs: prompt × prompt_logprobs × n": (
        2**14,
        2**13,
        partial(_scored, 1, prompt_logprobs=0, n=MAX_CHOICES),
    ),
    "logprobs: echo × prompts": (
        _IDS_FOR_EACH,
        2**11,
        partial(_scored, MAX_CHOICES, echo=True, logprobs=1),
    ),
    "logprobs: echo × long prompts": (_TOKENS, None, partial(_scored, 16, echo=True, logprobs=0)),
    "logprobs: input_ids × top_logprobs_num": (
        _TOKENS,
        63_488,
        partial(_scored_generation, 1, 128),
    ),
    "logprobs: input_ids × prompts": (
        _IDS_FOR_EACH,
        2**11,
        partial(_scored_generation, MAX_CHOICES, 1),
    ),
}
COMBINATIONS = {name: Combination(*row, name in _SUMS) for name, row in (_ROWS | _SUMS).items()}
