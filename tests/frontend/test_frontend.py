import asyncio
import json
import random

import pytest

from replique.core.constraints import Choice, Ebnf, JsonSchema, Regex
from replique.core.request import WorkerInfo
from replique.errors import GrammarError, OverloadedError, RequestError, UnavailableError
from replique.frontend import Chat, Frontend, FrontendConfig, LogprobOptions, Options
from tests.support.checkpoints import write_tokenizer
from tests.support.scripted import END, ScriptedStream, scripted_frontend
from tests.support.templates import say, tool

CHAT = Chat.parse(
    {"messages": [say("user", "Go")], "tools": [tool("note", text={"type": "string"})]}
)
CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "the END"}}\n</tool_call>'


@pytest.fixture
def frontend():
    return scripted_frontend()


def run(frontend, chat=None, prompts=("Hi",), **fields):
    options = Options.parse(fields)
    if chat is None:
        completions = frontend.prepare(prompts, options, LogprobOptions(1))
    else:
        completions = frontend.prepare_chat(chat, options, LogprobOptions(1))

    async def stream():
        async with frontend.generate(completions) as generation:
            return [delta async for deltas in generation for delta in deltas]

    deltas = asyncio.run(stream())
    for choice, completion in enumerate(completions):
        own = [delta for delta in deltas if delta.choice == choice]
        assert "".join(delta.text for delta in own) == completion.text
        assert [token for delta in own for token in delta.token_ids] == completion.token_ids
        assert [delta.finish_reason for delta in own if delta.finish_reason] == [
            own[-1].finish_reason
        ]
    return completions


@pytest.mark.parametrize("chat", [None, CHAT])
def test_the_grouping_of_tokens_changes_nothing(frontend, chat):
    generator = random.Random(0)
    for fields in [
        {},
        {"stop": "END"},
        {"stop": ["鷹 th", "x"]},
        {"max_tokens": 3},
        {"stop": "l>"},
    ]:
        outcomes = []
        for groups in [
            [1],
            [1000],
            *([generator.randint(1, 5) for _ in range(9)] for _ in range(8)),
        ]:
            frontend.stream.say(f"A 🦉鷹 then {CALL}\n{CALL}", groups=groups)
            (got,) = run(frontend, chat, seed=1, **fields)
            parts = [(part.kind, part.id, part.name, part.text) for part in got.parts]
            outcomes.append((parts, got.token_ids, got.logprobs, got.finish_reason))
        assert all(outcome == outcomes[0] for outcome in outcomes)


def test_a_stop_string_ends_the_output_at_its_token_and_aborts_the_rest(frontend):
    script = frontend.stream.say("one two three four", then=None)
    (got,) = run(frontend, stop=["wo th"])
    assert (got.text, got.token_ids, got.stop, got.finish_reason) == (
        "one t",
        script[:3],
        "wo th",
        "stop",
    )
    assert frontend.stream.live == 0
    assert run(frontend, stop="wo th", include_stop_str_in_output=True)[0].text == "one two th"


@pytest.mark.parametrize("chat", [None, CHAT])
@pytest.mark.parametrize(
    ("stop", "text", "stopped"),
    [
        ("<|im_start|>", "one", True),
        ("<|im_start|>user", "one two\n", True),
        ("\n<|im_start|>", "one two", True),
        ("e<|im_end|>", "one two\nuser thre", True),
        ("<|im_start|>system", "one two\nuser three", False),
        ("im_start", "one two\nuser three", False),
        ("one two", "", True),
    ],
)
def test_a_stop_string_may_name_a_control_token(frontend, chat, stop, text, stopped):
    frontend.stream.say("one<|im_start|> two<filename>\n<|im_start|>user three")
    (got,) = run(frontend, chat, stop=stop)
    assert (got.text, got.stop) == (text, stop if stopped else END)
    (got,) = run(frontend, chat, stop=stop, include_stop_str_in_output=True)
    assert got.text == text + stop * stopped


def test_held_text_is_released_when_no_stop_string_comes(frontend):
    frontend.stream.say("one two")
    assert run(frontend, stop="two!")[0].text == "one two"


def test_stop_strings_wait_for_min_tokens(frontend):
    frontend.stream.say("a. b. c. d")
    assert run(frontend, stop=".", min_tokens=4)[0].text == "a. b. c"


def test_a_stop_token_is_not_part_of_the_text_unless_asked(frontend):
    script = frontend.stream.say("one two three")
    assert run(frontend, stop_token_ids=[script[1]])[0].text == "one"
    kept = {"stop_token_ids": [script[1]], "no_stop_trim": True}
    assert run(frontend, **kept)[0].text == "one two"
    assert run(frontend, regex="one", **kept)[0].text == "one"


def test_stop_strings_never_cut_constrained_output_or_calls(frontend):
    frontend.stream.say('{"a": "one END two"}')
    assert json.loads(run(frontend, stop="END", json_schema="{}")[0].text)
    frontend.stream.say(f"Now E{CALL}")
    (got,) = run(frontend, CHAT, stop=["END", "</tool_call>"])
    assert (got.text, got.calls[0].text) == ("Now E", '{"text": "the END"}')
    assert got.finish_reason == "tool_calls"
    (got,) = run(frontend, CHAT, stop=" E")
    assert (got.text, got.calls, got.finish_reason) == ("Now", [], "stop")


def test_output_cut_inside_a_character_is_a_prefix_of_the_whole(frontend):
    script = frontend.stream.say("a🦉鷹")
    texts = {run(frontend, max_tokens=limit)[0].text for limit in range(1, len(script) + 1)}
    assert texts == {"a", "a🦉", "a🦉鷹"}


def test_control_tokens_are_shown_only_on_request(frontend):
    frontend.stream.say("a<filename>b")
    assert run(frontend)[0].text == "ab"
    assert run(frontend, skip_special_tokens=False)[0].text == "a<filename>b"


def test_min_tokens_beside_optional_calls_runs_in_two_stages(frontend):
    script = frontend.stream.say("one two three four")
    (got,) = run(frontend, CHAT, min_tokens=2)
    first, second = frontend.stream.requests
    assert (first.sampling.max_tokens, first.sampling.logit_bias) == (2, {END: -100})
    assert (second.resume_ids, second.sampling.logit_bias) == (tuple(script[:2]), {})
    assert (got.token_ids, got.finish_reason) == ([*script, END], "stop")
    assert run(frontend, CHAT, min_tokens=2, max_tokens=2)[0].finish_reason == "length"


def test_ignore_eos_beside_optional_calls_lets_a_call_end(frontend):
    run(frontend, CHAT, ignore_eos=True)
    sampling = frontend.stream.requests[0].sampling
    assert (sampling.ignore_eos, sampling.logit_bias) == (False, {END: -100})


def test_only_random_sampling_without_a_seed_draws_one(frontend):
    seeds = {run(frontend)[0].seed for _ in range(3)}
    assert seeds == {request.sampling.seed for request in frontend.stream.requests}
    assert len(seeds) == 3
    assert run(frontend, seed=0)[0].seed == 0
    assert run(frontend, temperature=0)[0].seed is None
    assert run(frontend, top_k=1)[0].seed is None


def test_equal_prompts_in_a_batch_are_different_choices(frontend):
    completions = run(frontend, prompts=["a", "b", "a"], n=2)
    assert [each.sampling.choice for each in completions] == [0, 1, 0, 1, 2, 3]


def test_drafts_go_to_their_choices(frontend):
    run(frontend, n=2, draft_token_ids=[[5], [6, 7]])
    run(frontend, n=2, draft_token_ids=[8])
    assert [request.draft_ids for request in frontend.stream.requests] == [[5], [6, 7], [8], [8]]


def test_finish_within_limit_passes_the_output_limit(frontend):
    run(frontend, json_schema={}, finish_within_limit=True, max_tokens=9)
    run(frontend, json_schema={}, finish_within_limit=True)
    run(frontend, json_schema={}, max_tokens=9)
    limits = [request.grammar.finish_within for request in frontend.stream.requests]
    assert limits == [9, 8191, None]


def server_schema(source, field):
    return JsonSchema(source, field, listed_keys_only=True, plain_integers=True)


ORDERED = '{"properties":{"b":{"maximum":100000000000000000000001},"a":{}}}'


@pytest.mark.parametrize(
    ("fields", "constraint"),
    [
        ({"guided_json": json.loads(ORDERED)}, server_schema(ORDERED, "guided_json")),
        ({"json_schema": ORDERED}, server_schema(ORDERED, "json_schema")),
        ({"structured_outputs": {"json": {}}}, server_schema("{}", "structured_outputs.json")),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
            server_schema("{}", "response_format.json_schema.schema"),
        ),
        (
            {"response_format": {"type": "json_object"}},
            server_schema('{"type":"object"}', "response_format"),
        ),
        ({"response_format": {"type": "text"}, "regex": ""}, Regex("", "regex")),
        ({"guided_regex": "a+"}, Regex("a+", "guided_regex")),
        (
            {"structured_outputs": {"regex": "a", "json": None}},
            Regex("a", "structured_outputs.regex"),
        ),
        ({"guided_grammar": "g", "ebnf": ""}, Ebnf("g", "guided_grammar")),
        ({"ebnf": "g"}, Ebnf("g", "ebnf")),
        ({"structured_outputs": {"grammar": "g"}}, Ebnf("g", "structured_outputs.grammar")),
        ({"guided_choice": ["a", ""]}, Choice(("a", ""), "guided_choice")),
    ],
)
def test_every_alias_of_a_constraint_reaches_the_worker(frontend, fields, constraint):
    run(frontend, **fields)
    assert frontend.stream.requests[0].grammar.constraint == constraint


def test_a_workers_refusal_names_the_field_as_it_was_written(frontend):
    frontend.stream.refusal = GrammarError("finish_within", "needs 40")
    with pytest.raises(GrammarError, match=r"^max_completion_tokens: needs 40"):
        run(frontend, max_completion_tokens=5)
    frontend.stream.refusal = RequestError("prompt", "is too long for the cache")
    with pytest.raises(RequestError, match=r"^messages: is too long"):
        run(frontend, CHAT)


def test_one_refused_choice_aborts_the_others(frontend, monkeypatch):
    stream, generate = frontend.stream, frontend.stream.generate
    stream.say("Hi", then=None)

    async def refuse_the_third(request):
        if request.sampling.choice == 2:
            raise OverloadedError("full")
        async for event in generate(request):
            yield event

    monkeypatch.setattr(stream, "generate", refuse_the_third)
    with pytest.raises(OverloadedError):
        run(frontend, n=3)
    assert (len(stream.requests), stream.live) == (2, 0)


def test_choices_from_two_fingerprints_are_never_mixed(frontend, monkeypatch):
    stream, generate = frontend.stream, frontend.stream.generate

    def upgrade(request):
        stream.model = WorkerInfo(f"build {request.sampling.choice}", 49152, 8192, (END,))
        return generate(request)

    monkeypatch.setattr(stream, "generate", upgrade)
    with pytest.raises(UnavailableError, match="fingerprint"):
        run(frontend, n=2)


def test_defaults_come_from_the_generation_config(tmp_path):
    write_tokenizer(tmp_path)
    plain = Frontend(tmp_path, ScriptedStream())
    recommended = {"temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 5}
    (tmp_path / "generation_config.json").write_text(json.dumps(recommended))
    frontend = Frontend(tmp_path, ScriptedStream())

    sampling = frontend.prepare(["a"], Options())[0].sampling
    assert (sampling.temperature, sampling.top_k, sampling.max_tokens) == (0.6, 20, None)
    sampling = frontend.prepare(["a"], Options.parse({"temperature": 0, "top_k": -1}))[0].sampling
    assert (sampling.temperature, sampling.top_k) == (0, 0)
    ignoring = Frontend(tmp_path, ScriptedStream(), FrontendConfig(sampling_defaults=False))
    assert plain.fingerprint() == ignoring.fingerprint() != frontend.fingerprint()


def test_the_fingerprint_follows_all_that_shapes_a_prompt(tmp_path):
    write_tokenizer(tmp_path)
    configs = [
        FrontendConfig(),
        FrontendConfig("{{ 1 }}"),
        FrontendConfig(tool_call_parser="mistral"),
    ]
    prints = [Frontend(tmp_path, ScriptedStream(), config).fingerprint() for config in configs]
    prints.append(Frontend(tmp_path, ScriptedStream()).fingerprint("another worker"))
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace("<|endoftext|>", "<|end|>"))
    prints.append(Frontend(tmp_path, ScriptedStream()).fingerprint())
    assert len(set(prints)) == 5


def test_long_prompts_are_submitted_in_turns_and_not_after_a_refusal(frontend):
    frontend.stream.refusal = OverloadedError("The queue is full.")
    with pytest.raises(OverloadedError):
        run(frontend, prompts=[[5] * 8000] * 256, n=2)
    assert len(frontend.stream.requests) == 2 * 66  # Whole prompts, until they pass 512 Ki tokens.


def test_a_batch_holds_one_copy_of_its_schema(frontend):
    options = Options.parse({"json_schema": {"type": "null"}})
    first, second = (frontend.prepare(["Hi"], options)[0].next_request("a") for _ in range(2))
    assert first.grammar.constraint is second.grammar.constraint
