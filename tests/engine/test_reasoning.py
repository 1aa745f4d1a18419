"""Reasoning and calls from a tiny model of random weights, which keeps no rule unless made to."""

import asyncio
import json
from dataclasses import replace

import jsonschema
import pytest

from replique import Engine
from replique.frontend import Chat, Options
from tests.support.families import TAGS, write_family
from tests.support.offline import CITY, LIGHT_KEYWORDS, TOOL, user

FORCED = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
NOTES = {"type": "array", "items": {"type": "string", "maxLength": 9}, "minItems": 1}
SAMPLING = {"seed": 1, "max_new_tokens": 300, "thinking_token_budget": 12}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its template opens the reasoning, and its markers are several tokens each."""
    folder = write_family(tmp_path_factory.mktemp("thinker"), "qwen3_5_think", "split")
    with Engine(model_path=folder, **LIGHT_KEYWORDS) as engine:
        yield engine


def essence(result):
    meta = {k: v for k, v in result["meta_info"].items() if k not in ("id", "cached_tokens")}
    return {**result, "meta_info": meta}


def test_a_budget_is_exact_and_changes_nothing_before_it(thinker):
    result = thinker.chat(user("Go"), SAMPLING, **FORCED)
    assert result["meta_info"]["reasoning_tokens"] == 12
    assert result["reasoning"] == result["reasoning_content"] != ""
    (call,) = result["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)

    free = {"seed": 1, "max_new_tokens": 40}
    unlimited = thinker.chat(user("Go"), free)["output_ids"]
    budgets = [free | {"thinking_token_budget": budget} for budget in (12, 40)]
    short, enough = (each["output_ids"] for each in thinker.chat([user("Go")] * 2, budgets))
    assert short[:12] == unlimited[:12] and short[12] != unlimited[12]
    assert enough == unlimited


def test_a_limit_closes_the_reasoning_before_a_free_answer(thinker):
    sampling = {"seed": 1, "max_new_tokens": 48, "finish_within_limit": True}
    result = thinker.chat(user("Go"), sampling, include_reasoning=True)
    meta = result["meta_info"]
    assert (meta["finish_reason"]["type"], meta["steered"]) == ("stop", True)
    assert result["reasoning"] and result["text"]


def test_bits_do_not_depend_on_the_batch_or_on_drafts(thinker):
    asked = {**FORCED, "return_logprob": True}
    alone = thinker.chat(user("Go"), SAMPLING, **asked)
    right = alone["output_ids"]
    thinks_on = thinker.chat(user("Go"), {**SAMPLING, "thinking_token_budget": 40}, **asked)
    drafts = [[], right, thinks_on["output_ids"], right[:5] + right[12:]]
    sampling = [{**SAMPLING, "draft_token_ids": draft} for draft in drafts]
    for result in thinker.chat([user("Go")] * len(drafts), sampling, **asked):
        assert essence(result) == essence(alone)


def test_a_reply_resumes_at_any_token_as_it_does_after_a_failover(thinker):
    model, chat = thinker._model, Chat.parse({"messages": user("Go"), **FORCED})
    options = Options.parse({**SAMPLING, "finish_within_limit": True})
    request = model.frontend.prepare_chat(chat, options)[0].next_request("")

    async def output(begun):
        events = model.generate(replace(request, request_id=str(len(begun)), resume_ids=begun))
        return [*begun, *[token async for event in events for token in event.token_ids]]

    async def check():
        whole = await output([])
        resumed = await asyncio.gather(*(output(whole[:cut]) for cut in range(10, 22)))
        assert resumed == [whole] * 12

    asyncio.run(check())


@pytest.mark.parametrize(
    "name",
    [
        "gemma4",
        *(pytest.param(name, marks=pytest.mark.slow) for name in TAGS if name != "gemma4"),
    ],
)
def test_forced_calls_are_valid_in_every_familys_format(tmp_path, name):
    schema = {**CITY, "properties": {**CITY["properties"], "notes": NOTES}}
    schema["required"] = list(schema["properties"])
    tools = [{"name": "forecast", "parameters": schema}, {"name": "rest"}]
    sampling = {**SAMPLING, "n": 4, "finish_within_limit": True}
    folder = write_family(tmp_path, name)
    with Engine(model_path=folder, reasoning_parser="auto", **LIGHT_KEYWORDS) as engine:
        for choice in (tools[0], "required"):
            results = engine.chat(user("Go"), sampling, tools=tools, tool_choice=choice)
            for result in results:
                assert result["meta_info"]["finish_reason"]["type"] == "stop"
                for call in (each["function"] for each in result["tool_calls"]):
                    expected = schema if call["name"] == "forecast" else {"const": {}}
                    jsonschema.validate(json.loads(call["arguments"]), expected)
        alone = engine.chat(user("Go"), {**sampling, "n": 1}, tools=tools, tool_choice=choice)
    assert essence(alone) == essence(results[0])
