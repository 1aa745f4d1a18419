"""Conversations as clients really send them, on real chat templates."""

import re
from functools import cache

import pytest

from replique.errors import RequestError
from replique.frontend import Chat, Frontend, FrontendConfig
from replique.text.history import with_results_in_order
from replique.text.tokenizer import Tokenizer
from tests.support.checkpoints import write_tokenizer
from tests.support.families import template_source
from tests.support.scripted import ScriptedStream
from tests.support.templates import call, say, tool

TOOLS = [tool("depth", pier={"type": "string"})]
TEMPLATES = [
    *("qwen3", "qwen3_5_think", "qwen3_coder", "glm4_7", "gemma4", "gptoss", "mistral_medium_3_5"),
    # These drop text beside calls, know no tools, or want content as parts.
    *("llama3_1", "mistral", "gemma3", "llava_next", "smolvlm", "idefics3"),
]
# As Mistral 7B v0.3 and Nemo.
SYSTEM_BESIDE_LAST_USER = """
{%- for turn in messages if turn.role != 'system' %}
    {%- if turn.role == 'user' %}
        {{- tools | tojson if tools else '' }}[INST]
        {{- messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' else '' }}
        {{- turn.content }}[/INST]
    {%- elif turn.tool_calls is defined %}
        {%- if not loop.first and loop.previtem.role == 'assistant' %}
            {{- raise_exception('roles must alternate') }}
        {%- endif -%}
        [TOOL_CALLS]{{ turn.tool_calls | map(attribute='function') | list | tojson }}
    {%- else %}{{ turn.content }}{% endif %}
{%- endfor %}"""


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    tokenizer = Tokenizer(folder)

    @cache
    def frontend(template):
        source = template if "{" in template else template_source(template)
        return Frontend(folder, ScriptedStream(), FrontendConfig(source), tokenizer=tokenizer)

    def rendered(template, messages, **settings):
        return frontend(template).render_chat(Chat.parse({"messages": messages, **settings}))

    return rendered


def calls(*ids, content=None):
    made = [call(each, "depth", f'{{"pier": "pier_{each}"}}') for each in ids]
    return say("assistant", content, tool_calls=made)


def result(call_id):
    return say("tool", f"depth_{call_id}", tool_call_id=call_id)


@pytest.mark.parametrize("template", TEMPLATES)
def test_results_follow_their_calls_whatever_order_they_came_in(render, template):
    def prompt(*results):
        messages = [say("user", "Go"), calls("a", "b", "c"), *map(result, results)]
        return render(template, messages, tools=TOOLS).prompt

    assert prompt("c", "a", "b") == prompt("a", "b", "c")
    assert re.findall(r"depth_(\w)", prompt("b", "c", "a")) == ["a", "b", "c"]
    if template in ("gptoss", "llama3_1"):  # They print one call a message.
        assert re.findall(r"(?:pier|depth)_(\w)", prompt("c", "b", "a")) == list("aabbcc")


@pytest.mark.parametrize(
    ("sent", "ordered"),
    [
        ("calls:ab result:b user result:a", "calls:ab result:a result:b user"),
        ("calls:a calls:b result:b result:a", "calls:a result:a calls:b result:b"),
        ("calls:ab result:b", "calls:ba result:b"),
        ("calls:ab result:x result:a", "calls:ab result:a result:x"),
        ("calls:ab result:b result:a result:b", "calls:ab result:a result:b result:b"),
        (
            "calls:a result:a calls:ba result:a result:b",
            "calls:a result:a calls:ba result:b result:a",
        ),
        ("result:x calls:a result:a result:y", "result:x calls:a result:a result:y"),
    ],
)
def test_results_are_paired_by_id_first_and_then_by_order(sent, ordered):
    def message(word):
        kind, _, ids = word.partition(":")
        return {"calls": calls(*ids), "result": result(ids), "user": say("user", "")}[kind]

    def word(message):
        names = [re.search(r"pier_(\w)", str(each))[1] for each in message.get("tool_calls", ())]
        return (
            f"calls:{''.join(names)}"
            if names
            else message["content"].replace("depth_", "result:") or "user"
        )

    assert " ".join(map(word, with_results_in_order(list(map(message, sent.split()))))) == ordered


@pytest.mark.parametrize("template", TEMPLATES)
def test_no_text_vanishes(render, template):
    messages = [
        say("system", "text_1"),
        say("user", "text_2"),
        calls("a", content="text_3") | {"reasoning": "Hm"},
        say("tool", "text_4", tool_call_id="a"),
        say("assistant", "text_5"),
        say("user", "text_6"),
        calls("b", "c", content="text_7"),
        say("tool", "text_8", tool_call_id="b"),
        say("tool", "text_9", tool_call_id="c"),
    ]
    for length in (2, 4, 6, 9):
        rendered = render(template, messages[:length], tools=TOOLS)
        assert sorted(re.findall(r"text_(\d)", rendered.prompt)) == list("123456789"[:length])
        assert not rendered.warnings


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_call_cut_short_and_a_tool_with_only_a_name_are_printed(render, template):
    cut = say("assistant", None, tool_calls=[call("a", "depth", '{"pier": "half_a_na')])
    prompt = render(
        template, [say("user", "Go"), cut, result("a")], tools=[{"name": "bare"}]
    ).prompt
    assert "half_a_na" in prompt and "bare" in prompt


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_result_without_a_call_is_printed(render, template):
    assert "depth_x" in render(template, [say("user", "Go"), result("x")], tools=TOOLS).prompt


@pytest.mark.parametrize("key", ["name", "tool_name"])
@pytest.mark.parametrize("call_id", [None, "", "same"])
def test_results_that_no_id_tells_apart_are_paired_by_name(render, call_id, key):
    made = [call(call_id, name, "{}") for name in ("tide", "wind", "tide")]
    results = [
        say("tool", f"result_{text}", tool_call_id=call_id, **{key: name})
        for name, text in (("wind", "b"), ("tide", "a"), ("tide", "c"))
    ]
    prompt = render(
        "qwen3", [say("user", "Go"), say("assistant", None, tool_calls=made), *results]
    ).prompt
    assert re.findall(r"result_(\w)", prompt) == ["a", "b", "c"]


@pytest.mark.parametrize("template", ["gemma3", "mistral"])
def test_a_system_message_alone_is_printed(render, template):
    assert "Be brief." in render(template, [say("system", "Be brief.")]).prompt


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("start", [[], [say("system", "Be brief.")]])
@pytest.mark.parametrize("end", [[], [say("user", "Go")]])
def test_no_call_or_tool_is_left_out_silently(render, template, start, end):
    try:
        prompt, _, warnings = render(template, [*start, calls("a"), result("a"), *end], tools=TOOLS)
    except RequestError as error:
        assert error.field == "messages"
        assert not end or "refuses" in error.reason
    else:
        assert ("pier_a" in prompt and "Does depth." in prompt) != bool(warnings)
        assert end or not warnings


@pytest.mark.parametrize(
    ("template", "lost"), [("llama3_1", "a tool call"), ("mistral_medium_3_5", "the tools")]
)
def test_what_needs_a_user_message_is_refused_without_one(render, template, lost):
    with pytest.raises(RequestError, match=f"^messages: .* leaves out {lost} unless"):
        render(template, [say("system", "Be brief."), calls("a"), result("a")], tools=TOOLS)


def test_documents_that_the_template_ignores_give_a_warning(render):
    asked = {"messages": [say("user", "Go")], "documents": [{"text": "Tides"}]}
    assert render("qwen3", **asked).warnings[0].startswith("documents: ")
    assert not render("{{ documents }}{{ messages }}", **asked).warnings


def test_a_system_message_outlasts_a_tool_result(render):
    asked = [say("system", "Be brief."), say("user", "Go")]
    before = render(SYSTEM_BESIDE_LAST_USER, asked, tools=TOOLS).prompt
    after = render(SYSTEM_BESIDE_LAST_USER, [*asked, calls("a"), result("a")], tools=TOOLS).prompt
    assert "Be brief." in before
    assert after.startswith(before)


def test_text_that_cannot_be_printed_gives_a_warning(render):
    messages = [say("user", "Go"), calls("a", content="One moment."), result("a")]
    (warning,) = render(SYSTEM_BESIDE_LAST_USER, messages, tools=TOOLS).warnings
    assert warning == "messages: the chat template leaves out some assistant text"


@pytest.mark.parametrize("template", ["qwen3", "gemma4", "smolvlm"])
def test_tool_choice_none_leaves_the_prompt_as_it_is(render, template):
    messages = [say("user", "Go")]
    prompt = render(template, messages, tools=TOOLS, tool_choice="none").prompt
    assert prompt == render(template, messages, tools=TOOLS).prompt
    assert "depth" in prompt
