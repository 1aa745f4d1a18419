import random
import struct
from dataclasses import replace

import numpy as np
import pytest

from replique.core.constraints import GrammarSpec, Regex
from replique.core.request import GenerationRequest, SamplingParams, TokenEvent, TokenLogprobs
from replique.core.validation import check_token_ids
from replique.errors import (
    ContextLengthError,
    GrammarError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from replique.proto import worker_conversions as conversions
from replique.proto import worker_pb2


def over_the_wire(message):
    return type(message).FromString(message.SerializeToString())


def carried(events):
    return list(
        conversions.events_from_message(over_the_wire(conversions.events_to_message(events)))
    )


UNUSUAL = SamplingParams(
    temperature=0.0,
    top_k=7,
    top_p=0.1,
    min_p=0.3,
    seed=-(2**63),
    choice=3,
    repetition_penalty=1.1,
    frequency_penalty=-0.7,
    presence_penalty=1e-300,
    logit_bias={0: 0.0, 9: -100 / 3},
    max_tokens=0,
    min_tokens=2,
    ignore_eos=True,
    stop_token_ids=(4, 0),
    logprobs=0,
    prompt_logprobs=0,
    prompt_logprobs_start=5,
)


def test_the_unusual_request_sets_every_field_of_the_proto():
    for name in set(worker_pb2.Sampling.DESCRIPTOR.fields_by_name) - {"options"}:
        assert getattr(UNUSUAL, name) != getattr(SamplingParams(), name)


def test_an_option_without_a_field_travels_by_name(monkeypatch):
    new = {"top_k", "min_p", "max_tokens", "ignore_eos"}
    monkeypatch.setattr(conversions, "_PROTO_FIELDS", conversions._PROTO_FIELDS - new)
    message = over_the_wire(conversions.request_to_message(GenerationRequest("", [1], UNUSUAL)))
    assert set(message.sampling.options) == new
    assert repr(conversions.request_from_message(message).sampling) == repr(UNUSUAL)
    assert not conversions.request_to_message(GenerationRequest("", [1])).sampling.options


@pytest.mark.parametrize(
    "option",
    [{"newer": 1}, {"logit_bias": 1}, {"top_k": 1.5}, {"top_k": np.nan}, {"ignore_eos": 2}],
)
def test_an_option_that_the_worker_cannot_read_is_refused_by_name(option):
    with pytest.raises(RequestError) as refusal:
        conversions.request_from_message(worker_pb2.GenerateRequest(sampling={"options": option}))
    assert [refusal.value.field] == list(option)


@pytest.mark.parametrize("sampling", [SamplingParams(), UNUSUAL])
@pytest.mark.parametrize("grammar", [None, GrammarSpec(Regex("a+"), finish_within=9)])
def test_requests_arrive_as_they_were_sent(sampling, grammar):
    request = GenerationRequest("é", [0, 2**31], sampling, grammar, [3], [4, 5], "salt", -(2**63))
    message = over_the_wire(conversions.request_to_message(request))
    assert conversions.request_from_message(message) == request


def test_absent_fields_take_their_defaults():
    message = worker_pb2.GenerateRequest(prompt_ids=[1])
    assert conversions.request_from_message(message).sampling == SamplingParams()


def test_logprobs_cross_bit_for_bit():
    patterns = np.random.default_rng(0).integers(0, 2**32, 2000, dtype=np.uint32).view(np.float32)
    values = [*patterns[~np.isnan(patterns)].tolist(), 0.0, -0.0, -np.inf, -1e-45, -1 / 3]
    entries = [TokenLogprobs(1, value, ((2, value),)) for value in values]
    (event,) = carried([TokenEvent("a", [1] * len(entries), entries, entries)])
    expected = [struct.pack("dd", value, value) for value in values]
    for received in (event.logprobs, event.prompt_logprobs):
        assert [struct.pack("dd", entry.logprob, entry.top[0][1]) for entry in received] == expected


def test_bare_and_detailed_events_keep_their_order():
    rng = random.Random(0)
    kinds = [
        {"token_ids": (0,)},
        {"token_ids": (7,), "cached_tokens": 32},
        {"token_ids": (7, 8), "cached_tokens": 16},
        {"token_ids": (7,), "steered": True},
        {"token_ids": (7,), "prompt_logprobs": (TokenLogprobs(1, -0.5, rank=9),)},
        {"token_ids": (7,), "logprobs": (TokenLogprobs(7, -0.5),)},
        {"token_ids": (2,), "finish_reason": "stop"},
        {"finish_reason": "length"},
        {"fingerprint": "abc"},
    ]
    names = [str(index) for index in range(200)]
    events = [TokenEvent(name, **rng.choice(kinds)) for name in names]
    assert [replace(each, token_ids=tuple(each.token_ids)) for each in carried(events)] == events


def test_a_run_of_plain_tokens_becomes_one_event_and_never_passes_a_detailed_one():
    scored = TokenEvent("a", (3,), (TokenLogprobs(3, -0.5),))
    steps = [
        [TokenEvent("a", (1,), cached_tokens=16), TokenEvent("b", (7,))],
        [TokenEvent("a", (2,), cached_tokens=16), TokenEvent("b", (8,)), scored],
        [TokenEvent("b", (9,)), TokenEvent("a", (4,))],
    ]
    assert conversions.events_from_message(*map(conversions.events_to_message, steps)) == [
        TokenEvent("a", [1, 2], cached_tokens=16),
        TokenEvent("b", [7, 8, 9]),
        scored,
        TokenEvent("a", [4]),
    ]


@pytest.mark.parametrize(
    "error",
    [
        RequestError("a", "b"),
        ContextLengthError("g", "h"),
        GrammarError("c", "d"),
        OverloadedError("e"),
        UnavailableError("f"),
    ],
)
def test_errors_keep_their_kind_and_words(error):
    (event,) = carried([TokenEvent("a", error=error)])
    assert (type(event.error), event.error.args) == (type(error), error.args)


def test_long_token_lists_arrive_packed_and_are_still_checked():
    ids = [*range(999), 2**32 - 1]
    request = GenerationRequest("r", ids, SamplingParams(), resume_ids=ids, draft_ids=ids)
    message = conversions.request_to_message(request)
    arrived = conversions.request_from_message(message)
    assert arrived == request
    assert arrived.prompt_ids.itemsize == 4
    assert conversions.request_from_message(message, 300).draft_ids == ids[:300]
    with pytest.raises(RequestError, match="token id 4294967295 is outside"):
        check_token_ids("prompt", arrived.prompt_ids, 999)
