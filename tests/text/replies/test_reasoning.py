"""Reasoning, from the prompt through the masks to the parts, on real chat templates."""

import json
import random

import jsonschema
import pytest

from replique.errors import RequestError, StartupError
from replique.frontend import Frontend, FrontendConfig, Options
from tests.support.checkpoints import write_tokenizer
from tests.support.families import VOCAB_SIZE, Family, parts_of, write_family
from tests.support.scripted import ScriptedStream
from tests.support.templates import call, say, tool

TOOLS = [tool("add", a={"type": "integer"})]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
ANSWER = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'

# What each model writes around its reasoning. A start that is empty is in the prompt.
AROUND = {
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "qwen3_5_think": ("", "\n</think>\n\n"),
    "glm4_7": ("", "</think>"),
    "glm4moe": ("\n<think>", "</think>\n"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "gptoss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
    "mistral_medium_3_5": ("[THINK]", "[/THINK]"),
}
MODELS = [
    *((name, "usual") for name in AROUND),
    *(("qwen3", "split"), ("qwen3_5_think", "special"), ("gemma4", "split"), ("gptoss", "split")),
]


@pytest.mark.parametrize(("name", "markers"), MODELS)
def test_reasoning_is_told_from_the_answer_however_it_is_cut(family, name, markers):
    model, (start, end) = family(name, markers), AROUND[name]
    thought = 'Is it {"a": <b>\n\né</thin 🦉.'
    for answer, fields in [
        ("So <b>", {}),
        ("So", {"tools": TOOLS}),
        ('{"a": "x"}', ANSWER),
        ('{"a": "x"}', {**ANSWER, "tools": TOOLS}),
        ("\n a", {"regex": r"\s+a"}),
        (" (a)", {"ebnf": 'root ::= " "? "(" root ")" | "a"'}),
    ]:
        tokens = model.encode(start + thought + end + answer)
        for output in (tokens, model.byte_by_byte(tokens)):
            got = model.write(output, **fields)
            assert parts_of(got) == [("reasoning", thought), ("text", answer)]
    assert model.write(start + thought + end + "So", **ANSWER) is None
    assert model.write(start + thought, **ANSWER) is None
    assert parts_of(model.write(start + thought, tools=TOOLS)) == [("reasoning", thought)]


def test_a_model_may_answer_without_thinking_unless_the_prompt_has_opened_it(family):
    assert parts_of(family("qwen3").write('{"a": ""}', **ANSWER)) == [("text", '{"a": ""}')]
    late = "\nSo <think>a</think>"
    assert parts_of(family("qwen3").write(late)) == [("text", late)]
    assert family("qwen3_5_think").write('{"a": ""}', **ANSWER) is None


@pytest.mark.parametrize("markers", ["usual", "special", "split"])
def test_calls_and_stop_strings_start_after_the_reasoning(family, markers):
    model = family("qwen3", markers)
    thought = "END <tool_call>\nnot JSON"
    shown = thought.replace("<tool_call>", "") if markers == "special" else thought
    for choice in ("auto", "required", TOOLS[0]):
        asked = {"tools": TOOLS, "tool_choice": choice, "stop": "END"}
        got = model.write(f"<think>{thought}</think>\n\n{CALL}", **asked)
        assert parts_of(got) == [("reasoning", shown), ("add", {"a": 1})]
        assert model.write(f"<think>a</think>{CALL.replace('1', 'x')}", **asked) is None
    got = model.write("<think>END</think>a END b", stop="END")
    assert (parts_of(got), got.stop) == ([("reasoning", "END"), ("text", "a ")], "END")


@pytest.mark.parametrize(("name", "markers"), MODELS)
def test_the_budget_closes_the_reasoning_at_that_count(family, name, markers):
    model, (start, end) = family(name, markers), AROUND[name]
    (half_a_character,) = model.byte_by_byte(model.encode("é"))[:1]
    for budget, fields in [(0, {}), (1, ANSWER), (7, {}), (7, {"tools": TOOLS})]:
        completion, matcher = model.start(thinking_token_budget=budget, **fields)
        opening = model.encode(start.rstrip() if name == "qwen3" else start)
        thoughts = [half_a_character, *model.encode("x") * 9][:budget][::-1]
        for token in opening + thoughts:
            matcher.advance(token)
            model.feed(completion, token)
        closing = matcher.forced_tokens(30)
        assert model.tokenizer.decode(closing) == end.strip().partition("<|channel|>")[0]
        for token in closing:
            assert [each for each in range(len(model.tokenizer)) if matcher.allows(each)] == [token]
            matcher.advance(token)
            model.feed(completion, token)
        assert completion.reasoning_tokens == budget
        assert completion.reasoning == "x" * (budget - 1)


@pytest.mark.parametrize("markers", ["usual", "special", "split"])
def test_reasoning_tokens_are_those_between_the_markers(family, markers):
    model = family("qwen3", markers)
    thoughts = model.encode("Let me see é")
    output = [*model.encode("<think>"), *thoughts, *model.encode("</think>\n\nDone")]
    assert model.write(output).reasoning_tokens == len(thoughts)
    hidden = model.write(output, include_reasoning=False)
    assert (parts_of(hidden), hidden.reasoning_tokens) == ([("text", "Done")], len(thoughts))


@pytest.mark.parametrize(("name", "markers"), MODELS)
def test_a_limit_leaves_room_for_the_answer(family, name, markers):
    model, (start, _), generator = family(name, markers), AROUND[name], random.Random(0)
    asked = {**ANSWER, "finish_within_limit": True}
    with pytest.raises(RequestError, match="at least") as refusal:
        model.start(max_tokens=3, **asked)
    least = int(refusal.value.reason.split()[-1])
    for limit in (least, least + 1, least + 40):
        got = model.walk(generator, max_tokens=limit, **asked)
        jsonschema.validate(json.loads(got.text), SCHEMA)

    for budget, thoughts in [(None, range(75, 100)), (10**6, range(75, 100)), (100, [100])]:
        _, matcher = model.start(max_tokens=least + 100, thinking_token_budget=budget, **asked)
        for token in model.encode(start.rstrip() if name == "qwen3" else start):
            matcher.advance(token)
        (x,), count = model.encode("x"), 0
        while matcher.allows(x):
            matcher.advance(x)
            count += 1
        assert count in thoughts
        assert matcher.steered() == (budget != 100)


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["plain", "tools on offer"])
def test_a_limit_leaves_room_for_free_text_too(family, name, tools):
    model, (start, _), generator = family(name), AROUND[name], random.Random(0)
    asked = {"tools": tools, "finish_within_limit": True, "max_tokens": 200}
    completion, matcher = model.start(**asked)
    opening, liked = model.encode(start), model.encode("x<|channel|>final")
    while not completion.finish_reason:  # A model that would write "x" for ever.
        wanted = [opening.pop(0)] if opening else [*liked, *range(VOCAB_SIZE)]
        token = next(filter(matcher.allows, wanted))
        matcher.advance(token)
        model.feed(completion, token)
    assert (completion.finish_reason, len(completion.token_ids)) == ("stop", 200)
    assert 2 * len(completion.text) < len(completion.reasoning) < 6 * len(completion.text)
    for _, arguments in parts_of(model.walk(generator, **asked)):
        assert isinstance(arguments, str) or type(arguments["a"]) is int


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"reasoning_effort": "none"}, "finish_within_limit: needs"),
        ({"separate_reasoning": False}, "finish_within_limit: needs"),
        ({"min_tokens": 9}, "min_tokens: "),
        ({"ignore_eos": True}, "ignore_eos: "),
    ],
)
def test_free_text_is_steered_only_after_reasoning_that_is_told_apart(family, fields, refusal):
    with pytest.raises(RequestError, match=refusal):
        family("qwen3").start(finish_within_limit=True, **fields)


def test_without_a_parser_plain_thinking_stays_in_the_text(family):
    model = family("qwen3", reasoning_parser=None)
    thinking = "<think>\n<tool_call>?\n</think>\n\n"
    got = model.write(thinking + "So")
    assert (parts_of(got), got.reasoning_tokens) == ([("text", thinking + "So")], None)
    assert model.start()[1] is None
    assert model.write(thinking, stop="</think>").text == "<think>\n<tool_call>?\n"
    got = model.write(thinking + CALL, tools=TOOLS)
    assert parts_of(got) == [("text", thinking), ("add", {"a": 1})]
    for option in ({"include_reasoning": True}, {"thinking_token_budget": 99}):
        assert model.write(thinking + "So", **option).text == "So"


def test_without_a_parser_a_constrained_reply_begins_at_once(family):
    model = family("qwen3", reasoning_parser=None)
    assert model.write('<think></think>{"a": ""}', **ANSWER) is None
    assert model.prompt(tools=TOOLS, tool_choice="required").endswith('"add", "arguments":')
    opened = family("qwen3_5_think", reasoning_parser=None)
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert opened.prompt(**ANSWER) == opened.prompt(**off) != opened.prompt()
    assert opened.write('{"a": ""}', **ANSWER).text == '{"a": ""}'


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "smollm3"])
def test_new_families_always_get_parts(family, model_type):
    model = family("qwen3_5_think", reasoning_parser=None, model_type=model_type)
    assert parts_of(model.write("a</think>b")) == [("reasoning", "a"), ("text", "b")]
    assert model.write("a</think>b", separate_reasoning=False).text == "a</think>b"
    plain = family("qwen3_5_think", reasoning_parser=None)
    assert model.frontend.fingerprint() != plain.frontend.fingerprint()


def test_a_continued_message_may_be_inside_its_reasoning(family):
    def continued(name, begun, output):
        messages = [say("user", "<think> Go"), say("assistant", begun)]
        return parts_of(family(name).write(output, messages=messages, continue_final_message=True))

    assert continued("qwen3", "<think>So", "a</think>b") == [("reasoning", "a"), ("text", "b")]
    assert continued("qwen3", "So", "<think>a") == [("text", "<think>a")]
    assert continued("gptoss", "So", " to=a") == [("text", " to=a")]


def test_reasoning_effort_sets_the_templates_own_switch(family):
    def prompt(name, effort=None, **variables):
        return family(name).prompt(reasoning_effort=effort, chat_template_kwargs=variables)

    for name in ("qwen3", "glm4_7", "gemma4"):
        on, off = prompt(name, enable_thinking=True), prompt(name, enable_thinking=False)
        assert prompt(name, "low") == on != off == prompt(name, "none")
        assert prompt(name, "high", enable_thinking=False) == off
    assert "Reasoning: high" in prompt("gptoss", "high")
    assert prompt("gptoss", "none").endswith("analysis<|message|><|end|><|start|>assistant")

    mistral = family("mistral_medium_3_5")
    assert mistral.prompt(reasoning_effort="medium") == mistral.prompt(reasoning_effort="high")
    (warning,) = mistral.start(reasoning_effort="medium")[0].warnings
    assert warning.startswith("reasoning_effort: ")


def test_an_effort_of_none_closes_reasoning_that_has_no_switch(tmp_path):
    folder = write_family(tmp_path, "qwen3")
    model = Family(folder, chat_template="{{ messages[0].content }}<think>\n\n")
    assert model.prompt(reasoning_effort="none") == "Go<think>\n\n</think>\n\n"


@pytest.mark.parametrize("name", AROUND)
def test_reasoning_in_the_history_reaches_the_prompt(family, name):
    calls = [call("a", "add", "{}"), call("b", "add", "{}")]
    results = [say("tool", "2", tool_call_id=each) for each in "ab"]
    for sent in (
        say("assistant", "said_once", reasoning="thought_once"),
        say("assistant", None, reasoning_content="thought_once"),
        say("assistant", [{"type": "thinking", "thinking": "thought_once"}]),
    ):
        messages = [say("user", "Go"), {**sent, "tool_calls": calls}, *results]
        prompt = family(name).prompt(messages=messages, tools=TOOLS)
        assert prompt.count("thought_once") == 1
        assert prompt.count("said_once") == (sent["content"] == "said_once")


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.parametrize("reasoning", [None, "Hm"])
def test_text_beside_a_call_leaves_the_next_reply_open(family, name, reasoning):
    def prompt(text):
        reply = say("assistant", text, reasoning=reasoning, tool_calls=[call("a", "add", "{}")])
        messages = [say("user", "Go"), reply, say("tool", "the_result", tool_call_id="a")]
        return family(name).prompt(messages=messages, tools=TOOLS).split("the_result")

    (before, after), (_, after_no_text) = prompt("I will add."), prompt("")
    assert "I will add." in before
    assert after == after_no_text


def test_a_template_that_reads_no_reasoning_gets_the_last_turns_in_the_text(family):
    model = family("qwen3_coder", reasoning_parser="qwen3")
    turn = [say("user", "Go"), say("assistant", "So", reasoning="Hm")]
    assert "<think>\nHm\n</think>\n\nSo" in model.prompt(messages=turn)
    assert "Hm" not in model.prompt(messages=[*turn, say("user", "More")])


def test_parsers_go_by_the_names_of_vllm_and_sglang(tmp_path):
    write_tokenizer(tmp_path)

    def frontend(name):
        return Frontend(tmp_path, ScriptedStream(), FrontendConfig(reasoning_parser=name))

    for names in (["qwen3", "deepseek_r1", "deepseek-r1"], ["openai_gptoss", "gpt-oss"]):
        (fingerprint,) = {frontend(name).fingerprint() for name in names}
        assert fingerprint != frontend(None).fingerprint()
    with pytest.raises(StartupError, match=r"--reasoning-parser qwen33; use one of auto, "):
        frontend("qwen33")


def test_a_budget_that_cannot_apply_is_never_ignored_silently(family):
    model = family("qwen3_coder")
    (warning,) = model.start(thinking_token_budget=5)[0].warnings
    assert warning.startswith("thinking_token_budget: ")
    with pytest.raises(RequestError, match="thinking_token_budget: needs a chat"):
        model.frontend.prepare(["Go"], Options.parse({"thinking_token_budget": 5}))
