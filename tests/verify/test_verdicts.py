"""What `verify` finds in true and in altered records."""

import asyncio
import copy
import json
import random
from contextlib import aclosing, closing

import pytest

from replique.batch.lines import Line
from replique.core.request import TokenEvent
from replique.engine.keywords import read_keywords
from replique.engine.model import LocalModel
from replique.verify.targets import LocalTarget
from replique.verify.verdicts import Finding, judge_all
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.offline import (
    CHAT,
    CITY,
    COMPLETIONS,
    LIGHT_KEYWORDS,
    RESPONSES,
    TOOL,
    user,
)

HELLO = {"messages": user("Hello"), "max_tokens": 16}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "top_p": 0.9, "top_k": 50}
LONG_TEXT = {"type": "array", "items": {"type": "string"}, "minItems": 2}
REQUESTS = {
    "greedy": (CHAT, HELLO | {"temperature": 0}),
    "sampled": (CHAT, HELLO | {"logprobs": True, "top_logprobs": 2, **PENALTIES}),
    "choices": (CHAT, HELLO | {"n": 3, "min_tokens": 4}),
    "ended": (CHAT, {"messages": user("Hello"), "logit_bias": {"2": 4}}),
    "stopped": (CHAT, {"messages": user("Hello"), "stop": ["t", "e"]}),
    "completions": (COMPLETIONS, {"prompt": ["a", "b"], "max_tokens": 8, "echo": True}),
    "full_context": (COMPLETIONS, {"prompt": [5] * 2040, "ignore_eos": True}),
    "responses": (RESPONSES, {"input": "Hello", "max_output_tokens": 16}),
    "schema": (CHAT, {"messages": user("Hello"), "guided_json": CITY}),
    "steered": (CHAT, HELLO | {"guided_json": LONG_TEXT, "finish_within_limit": True}),
    "tool": (CHAT, HELLO | {"tools": [TOOL], "tool_choice": TOOL, "max_tokens": 99}),
}


@pytest.fixture(scope="module")
def model(tiny_model):
    with closing(LocalModel(read_keywords({"model": tiny_model, **LIGHT_KEYWORDS}), 0)) as model:
        yield model


def record_of(model, url, body):
    body = body | {"return_token_ids": True}
    reply = asyncio.run(LocalTarget(model).call(url, body))
    return json.loads(json.dumps({"request": {"url": url, "body": body}, "response": reply}))


def verdicts(model, *records):
    lines = [Line(number, json.dumps(record)) for number, record in enumerate(records, 1)]
    found = []
    asyncio.run(judge_all(lines, LocalTarget(model), found.append))
    return found


def token_lists(record):
    return [each["token_ids"] for each in record["response"].get("choices", [record["response"]])]


def altered(record, path, value):
    """A copy with another value at a dotted path. A function gets the old value."""
    place = record = copy.deepcopy(record)
    *steps, last = [int(step) if step.isdigit() else step for step in path.split(".")]
    for step in steps:
        place = place[step]
    place[last] = value(place[last]) if callable(value) else value
    return record


@pytest.mark.parametrize("kind", REQUESTS)
def test_true_record_is_confirmed_and_any_changed_token_is_named(model, kind):
    record = record_of(model, *REQUESTS[kind])
    assert [each.finding for each in verdicts(model, record)] == [Finding.CONFIRMED]

    rng, forgeries, expected = random.Random(kind), [], []
    for choice, tokens in enumerate(token_lists(record)):
        for position, token in enumerate(tokens):
            forgeries.append(copy.deepcopy(record))
            other = (token + rng.randrange(1, VOCAB_SIZE)) % VOCAB_SIZE
            token_lists(forgeries[-1])[choice][position] = other
            where = f"choice {choice}: " if len(token_lists(record)) > 1 else ""
            detail = f"{where}token {position} is {other}, but the model gives {token}"
            expected.append((Finding.DIFFERS, detail))
    assert expected
    assert [(each.finding, each.detail) for each in verdicts(model, *forgeries)] == expected


@pytest.mark.parametrize("constraint", [{"ignore_eos": True}, {"guided_regex": "[a-z ]{999}"}])
def test_true_record_takes_one_forward_pass(model, constraint):
    record = record_of(model, CHAT, HELLO | PENALTIES | constraint | {"max_tokens": 200})
    before = model.worker.stats().steps
    (verdict,) = verdicts(model, record)
    assert (verdict.finding, verdict.tokens) == (Finding.CONFIRMED, 200)
    assert model.worker.stats().steps - before == 1


@pytest.mark.parametrize(
    ("path", "value", "detail"),
    [
        ("response.choices.0.token_ids", lambda ids: ids[:-1], "token 15 is missing"),
        ("response.choices.0.token_ids", lambda ids: [*ids, 5], "token 16 is 5, but the model's"),
        ("response.choices.0.token_ids", [], "token 0 is missing"),
        ("response.choices.0.token_ids.3", 10**30, f"token 3 is {10**30}"),
        ("response.choices.0.message.content", lambda text: text + "!", "choices[0].message.con"),
        ("response.choices.0.message.content", None, "choices[0].message.content is none"),
        ("response.choices.0.message.tool_calls", [TOOL], "choices[0].message.tool_calls is"),
        ("response.choices.0.finish_reason", "stop", "choices[0].finish_reason is 'stop'"),
        ("response.choices.0.logprobs.content.2.logprob", lambda x: x * (1 + 2**-23), "choices[0]"),
        ("response.choices", lambda choices: choices * 2, "it has 2 choices"),
        ("response.usage.prompt_tokens", 1, "usage.prompt_tokens is 1"),
        ("response.seed", 1, "token "),
        ("request.body.messages.0.content", "Goodbye", "token "),
    ],
)
def test_altered_record_differs(model, path, value, detail):
    record = record_of(model, CHAT, HELLO | {"logprobs": True, "ignore_eos": True})
    (verdict,) = verdicts(model, altered(record, path, value))
    assert verdict.finding is Finding.DIFFERS
    assert verdict.detail.startswith(detail)


@pytest.mark.parametrize(
    ("path", "value", "finding", "detail"),
    [
        ("response.system_fingerprint", "fp_0", Finding.OTHER_FINGERPRINT, "from fingerprint fp_0"),
        ("response.system_fingerprint", None, Finding.UNCHECKED, "system_fingerprint: is required"),
        ("response.seed", None, Finding.UNCHECKED, "response.seed: is required"),
        ("response.choices.0.token_ids", None, Finding.UNCHECKED, "return_token_ids"),
        ("response.choices", "none", Finding.UNCHECKED, "must be an array"),
        ("response", None, Finding.UNCHECKED, "response: is required"),
        ("request", None, Finding.UNCHECKED, "request: is required"),
        ("request.body.top_p", 7, Finding.UNCHECKED, "refuses its request: top_p"),
        ("version", 2, Finding.UNCHECKED, "upgrade Replique"),
    ],
)
def test_record_that_cannot_be_checked_is_not_called_false(model, path, value, finding, detail):
    record = record_of(model, CHAT, HELLO)
    spoilt, untouched = verdicts(model, altered(record, path, value), record)
    assert (spoilt.finding, untouched.finding) == (finding, Finding.CONFIRMED)
    assert detail in spoilt.detail


@pytest.mark.parametrize(
    ("url", "body"), [(CHAT, HELLO), ("/v1/messages", HELLO), REQUESTS["responses"]]
)
def test_a_reply_or_replay_that_a_pause_ended_is_no_difference(model, url, body, monkeypatch):
    whole, generate = record_of(model, url, body), model.generate

    async def abort_after_a_token(request):
        async with aclosing(generate(request)) as events:
            yield await anext(events)
            first = await anext(events)
        yield TokenEvent(request.request_id, first.token_ids[:1], finish_reason="abort")

    with monkeypatch.context() as patch:
        patch.setattr(model, "generate", abort_after_a_token)
        aborted, found = record_of(model, url, body), verdicts(model, whole)
    found += verdicts(model, aborted, whole)
    assert [each.finding for each in found] == ["unchecked", "unchecked", "confirmed"]
    assert all("a pause" in each.detail for each in found[:2])
