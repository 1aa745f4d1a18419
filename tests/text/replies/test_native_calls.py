"""Each family's own call format, against what its real chat template writes and jsonschema."""

import gc
import json
import logging
import random
import re
from unittest import mock

import jsonschema
import lark
import pytest

from benchmarks.ebnf_cases import PATCH
from replique.core.constraints import Ebnf, GrammarSpec
from replique.errors import RequestError
from replique.frontend import Chat
from replique.frontend.tools import Toolbox
from replique.proto.grammar_conversions import spec_from_message, spec_to_message
from replique.text.replies.grammar import PromptState
from replique.text.replies.registry import choose_format
from replique.text.replies.tools import Tool, ToolChoice
from replique.text.replies.value_types import value_types
from replique.text.template import ChatTemplate
from tests.support.families import TAGS, parts_of, template_source
from tests.support.templates import call, say, tool

TEXT = {"type": "string"}
NESTED = {"type": "array", "items": {"type": "object", "properties": {"z": {}, "a b": TEXT}}}
WRITE = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "pattern": "^[a-z/.]+$", "maxLength": 9},
        "body": TEXT,
        "mode": {"enum": ["add", "add more", 7]},
        "note": {"anyOf": [{"$ref": "#/$defs/short"}, {"type": "null"}]},
        "size": {"type": "number", "minimum": 0.5},
        "force": {"type": "boolean"},
        "rows": NESTED,
        "tags": {"type": "array", "items": {**TEXT, "maxLength": 1}, "uniqueItems": True},
    },
    "required": ["path", "body"],
    "$defs": {"short": {**TEXT, "maxLength": 5}},
}
OPEN = {"type": "object", "additionalProperties": {"type": ["string", "integer"]}}
SCHEMAS = {"write": WRITE, "write_all": {"type": "object", "properties": {}}, "set": OPEN}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
AWKWARD = '\n if a<b and "c\\n":\n\t</param> é🦉 {x} <|"\n'
CALLS = [
    ("write", {"body": AWKWARD, "size": 1.5, "path": "a/b.py", "note": None, "force": True}),
    ("write", {"path": "a", "body": "12", "note": "true", "mode": "add more", "tags": ["a", "b"]}),
    (
        "write",
        {"rows": [{"z": [1, None, {}], "a b": '}"<'}, {}], "path": "a", "body": "", "mode": 7},
    ),
    ("write_all", {}),
    ("set", {"a": 1, "ab": "1.5", "é b": "x"}),
]
MODELS = [
    *((name, "usual") for name in TAGS),
    *(("qwen3_coder", "split"), ("glm4_7", "special"), ("gemma4", "added"), ("gemma4", "split")),
]


def written_by_template(model, name, calls, content=""):
    """What the template prints for a reply with these calls, after the prompt and up to its end."""
    source, asked = ChatTemplate({"default": template_source(name)}, {}), [say("user", "Go")]
    ends = [model.tokenizer.decode([token]) for token in model.ends]
    source.special_tokens = {"bos_token": "", "eos_token": ends[0]}
    made = [call("call00001", *each) for each in calls]
    reply = say("assistant", content, tool_calls=made, reasoning_content="Hm")
    prompt = source.render(asked, TOOLS)
    whole = source.render([*asked, reply], TOOLS, add_generation_prompt=False)
    assert whole.startswith(prompt)
    return model.encode(re.split("|".join(map(re.escape, ends)), whole.removeprefix(prompt))[0])


def calls_of(completion):
    return completion and [part for part in parts_of(completion) if part[0] in SCHEMAS]


@pytest.mark.parametrize(("name", "markers"), MODELS)
def test_what_the_template_writes_passes_the_masks_and_parses_back(family, name, markers):
    model = family(name, markers)
    for calls in [[each] for each in CALLS] if name == "gptoss" else [CALLS]:
        tokens = written_by_template(model, name, calls)
        got = model.write(tokens, tools=TOOLS)
        assert calls_of(got) == calls
        assert (got.text, got.finish_reason) == ("", "tool_calls")
        cut = model.write(model.byte_by_byte(tokens), tools=TOOLS)
        assert [part.text for part in cut.parts] == [part.text for part in got.parts]
    if name != "qwen3_coder":  # It has no reasoning, so the prompt writes its first marker.
        assert calls_of(model.write(tokens, tools=TOOLS, tool_choice="required")) == calls
    assert calls_of(model.write(tokens, tools=TOOLS, json_schema=TEXT)) == calls
    assert model.write(tokens, tools=TOOLS, tool_choice="none") is None
    assert name == "gptoss" or model.write(tokens, tools=TOOLS, parallel_tool_calls=False) is None


@pytest.mark.parametrize("name", sorted(TAGS.keys() - {"gptoss", "gemma4"}))
def test_text_may_come_before_the_calls(family, name):
    model = family(name)
    got = model.write(written_by_template(model, name, CALLS[3:4], "One\n\nmoment."), tools=TOOLS)
    assert (got.text.strip(), calls_of(got)) == ("One\n\nmoment.", CALLS[3:4])
    assert name == "qwen3" or got.text == "One\n\nmoment."


@pytest.mark.parametrize("name", TAGS)
def test_arguments_that_break_the_schema_are_masked(family, name):
    model, good = family(name), {"path": "a", "body": "b"}
    for wrong in [
        {"path": "A"},
        {"path": "a" * 10},
        {"mode": "ad"},
        {"size": 0},
        {"force": "yes"},
        {"note": "longer"},
        {"other": 1},
        {"tags": ["a", "a"]},
        {"rows": [{"a b": 1}]},
    ]:
        tokens = written_by_template(model, name, [("write", good | wrong)])
        assert model.write(tokens, tools=TOOLS) is None, wrong
    assert (
        model.write(written_by_template(model, name, [("write", {"path": "a"})]), tools=TOOLS)
        is None
    )


QWEN = (
    "<tool_call>\n<function={}>\n",
    "<parameter={}>\na\n</parameter>\n",
    "</function>\n</tool_call>",
)
GLM = "</think><tool_call>{}", "<arg_key>{}</arg_key><arg_value>a</arg_value>", "</tool_call>"
GEMMA = "<|tool_call>call:{}{{", '{}:<|"|>a<|"|>,', "}<tool_call|>"


@pytest.mark.parametrize(
    ("name", "head", "entry", "tail"),
    [("qwen3_coder", *QWEN), ("glm4_7", *GLM), ("gemma4", *GEMMA)],
)
def test_keys_come_in_any_order_and_only_once(family, name, head, entry, tail):
    def passes(function, keys):
        text = head.format(function) + "".join(map(entry.format, keys.split())).rstrip(",") + tail
        return family(name).write(text, tools=TOOLS) is not None

    assert passes("write", "note body path") and passes("write", "path body")
    assert not passes("write", "path body path")
    assert passes("set", "ab a abc") and not passes("set", "ab a ab")


@pytest.mark.parametrize(("name", "markers"), MODELS)
def test_random_walks_end_in_valid_calls_within_the_limit(family, name, markers):
    generator, asked = random.Random(0), {"tools": TOOLS, "finish_within_limit": True}
    for parser, choice, slack in [
        (None, TOOLS[0], 0),
        (None, "required", 120),
        ("auto", TOOLS[0], 120),
        ("auto", TOOLS[2], 40),
    ]:
        model = family(name, markers)
        fields = {**asked, "tool_choice": choice, "separate_reasoning": bool(parser)}
        with pytest.raises(RequestError, match="at least") as refusal:
            model.start(max_tokens=1, **fields)
        limit = int(refusal.value.reason.split()[-1]) + slack
        got = model.walk(generator, max_tokens=limit, thinking_token_budget=2, **fields)
        assert (got.text, got.finish_reason) == ("", "tool_calls")
        assert choice == "required" or len(got.calls) == 1
        for function, arguments in calls_of(got):
            jsonschema.validate(arguments, SCHEMAS[function])


@pytest.mark.parametrize("name", TAGS)
def test_arguments_are_streamed_as_they_come(family, name):
    model, body = family(name), "line one\nline two" * 3
    completion, _ = model.start(tools=TOOLS)
    seen = []
    for token in written_by_template(model, name, [("write", {"body": body, "path": "a"})]):
        model.feed(completion, token)
        seen += [part.text for part in completion.calls]
    assert len(set(seen)) > len(model.encode(body)) // 2
    assert all(seen[-1].startswith(each) for each in seen)


def test_what_the_models_write_beside_the_templates_form(family):
    def calls(name, text):
        return parts_of(family(name).write(text, tools=TOOLS))

    entry = "<parameter=a>\n</parameter>\n"
    empty = calls("qwen3_coder", f"<tool_call>\n<function=set>\n{entry}</function>\n</tool_call>")
    assert empty == [("set", {"a": ""})]
    with_id = "[TOOL_CALLS]set[CALL_ID]abcdef123[ARGS]{}"
    assert calls("mistral_medium_3_5", with_id) == [("set", {})]
    message = "<|channel|>commentary to=functions.set <|constrain|>json<|message|>{}"
    between = "<|end|><|start|>assistant"
    harmony = f"<|channel|>commentary<|message|>On it.{between}{message}{between}{message}"
    assert calls("gptoss", harmony) == [("text", "On it."), ("set", {}), ("set", {})]


@pytest.mark.parametrize("parallel", [True, False])
def test_the_last_call_may_end_its_line_as_nemotrons_does(family, parallel):
    model = family("qwen3_5_think")
    tokens = written_by_template(model, "nemotron_3_nano", CALLS[3:4])
    assert model.tokenizer.decode(tokens).endswith("</tool_call>\n")
    assert calls_of(model.write(tokens, tools=TOOLS, parallel_tool_calls=parallel)) == CALLS[3:4]


def test_a_key_that_cannot_be_bare_is_quoted(family):
    text = '<|tool_call>call:f{<|"|>xml:lang<|"|>:1}<tool_call|>'
    got = family("gemma4").write(text, tools=[tool("f", **{"xml:lang": {"type": "integer"}})])
    assert parts_of(got) == [("f", {"xml:lang": 1})]


def test_a_name_that_the_format_cannot_write_is_refused(family):
    with pytest.raises(RequestError, match=r"tools: this model cannot call 'a\{b'"):
        family("gemma4").start(tools=[tool("a{b")])


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        ({"type": "STRING", "nullable": True}, "string null"),
        ({"type": "Optional[int]"}, "integer null"),
        ({"enum": ["a", 1.5]}, "string number integer"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}, {"type": ["string", "null"]}]}, "string"),
        ({"$ref": "#/properties/key"}, "object array string number integer boolean null"),
    ],
)
def test_an_arguments_types_are_read_through_references_and_unions(schema, types):
    arms = [{"properties": {"key": schema}}, {"properties": {"other": {"const": True}}}]
    whole = {"anyOf": arms, "$defs": {"a/b": {"type": ["array", "string"]}}}
    listed, _ = value_types(json.dumps(whole))
    assert listed == {"key": tuple(types.split()), "other": ("boolean",)}


@pytest.mark.parametrize(
    ("template", "named", "chosen"),
    [
        ("qwen2_5", None, "hermes"),
        ("llama3_2", None, "llama3_json"),
        ("nemotron_3_nano", None, "qwen3_coder"),
        ("glm5", "glm45", "glm47"),
        ("glm4moe", "glm", "glm45"),
        ("gemma4_v10", None, "gemma4"),
        ("mistral_large_4", "mistral", "mistral_args"),
        ("smollm2", None, "hermes"),
    ],
)
def test_a_probe_finds_the_format_of_related_models(family, caplog, template, named, chosen):
    source = ChatTemplate(
        {"default": template_source(template)}, {"bos_token": "", "eos_token": ""}
    )
    reply_format = choose_format(source, family("qwen3").tokenizer, named)
    assert (reply_format.name, caplog.messages) == (chosen, [])
    choice = Toolbox.read(TOOLS, "auto", True).choice
    spec = GrammarSpec(reply_format.grammar(choice, None, PromptState("")).constraint)
    assert spec_from_message(spec_to_message(spec)) == spec


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("lfm2_2_5_v2", None),
        ("deepseekv3", None),
        ("deepseek_r1_distill", None),
        ("qwen3_coder", "hermes"),
    ],
)
def test_calls_that_match_no_format_are_reported_at_start(family, caplog, template, named):
    source = ChatTemplate({"default": template_source(template)}, {"bos_token": ""})
    with caplog.at_level(logging.WARNING):
        assert choose_format(source, family("qwen3").tokenizer, named).name == "hermes"
    (message,) = caplog.messages
    assert "held to the hermes format" in message


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
def test_compiling_a_notation_leaves_nothing_for_the_garbage_collector(family, name):
    """A pod freezes whatever survives one collection, so a cycle would leak."""
    model = family(name)
    model.start(tools=TOOLS)
    renamed = Chat.parse({"messages": [say("user", "Go")], "tools": [tool("new"), *TOOLS]})
    spec = GrammarSpec(model.frontend.render_chat(renamed).grammar.constraint)
    gc.collect()
    gc.disable()
    try:
        model.compiler.compile(spec)
        assert gc.collect() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
def test_a_keyword_that_cannot_be_enforced_is_relaxed_or_named(family, name):
    odd = tool("f", a={"type": "str", "pattern": r"(a)\1"}, b={"type": "integer"})
    got = family(name).walk(
        random.Random(0), tools=[odd], tool_choice=odd, max_tokens=150, finish_within_limit=True
    )
    assert list(map(type, dict(sorted(parts_of(got)[-1][1].items())).values())) == [str, int]
    strict = {
        "name": "f",
        "strict": True,
        "parameters": {"properties": {"a": {"enum": []}}, "required": ["a"]},
    }
    with pytest.raises(RequestError, match=r"tools\[0\].parameters.properties.a: no JSON value"):
        family(name).start(tools=[strict])


@pytest.mark.parametrize("name", TAGS)
def test_a_tool_may_take_plain_text(family, name):
    model, patch = family(name), 'begin\n+"a" <b>\nend'
    choice = ToolChoice([Tool.with_text_input("write", None, "tools[0]")])
    with mock.patch.object(Chat, "toolbox", return_value=Toolbox([], choice, [])):
        got = model.write(written_by_template(model, name, [("write", {"input": patch})]))
    assert got.calls[0].text == patch


def offering(source, required=False):
    """Every chat has the one tool `write`, whose text follows this grammar."""
    choice = ToolChoice([Tool.with_text_input("write", Ebnf(source), "tools[0]")], required)
    return mock.patch.object(Chat, "toolbox", return_value=Toolbox([], choice, []))


def text_input(model, name, text):
    got = model.write(written_by_template(model, name, [("write", {"input": text})]))
    return got and got.calls[0].text


@pytest.mark.parametrize(("name", "markers"), MODELS)
def test_a_tools_text_follows_its_grammar(family, name, markers):
    model = family(name, markers)
    patch = '*** Begin Patch\n*** Add File: é.py\n+"a\\n" <b>\n+\n*** End Patch'
    with offering(PATCH):
        for text in (patch, patch + "\n"):
            assert text_input(model, name, text) == text
        assert text_input(model, name, patch.replace("+", "-")) is None
        assert text_input(model, name, patch[:-1]) is None
    with offering(PATCH, required=True):
        got = model.walk(random.Random(0), max_tokens=170, finish_within_limit=True)
    assert got.finish_reason == "tool_calls"
    lark.Lark(PATCH.replace("/(.*)/", "/.+/?")).parse(got.calls[0].text)


@pytest.mark.parametrize(
    ("name", "markers", "tag"),
    [
        ("qwen3_coder", "usual", "\n</parameter>"),
        ("glm4_7", "usual", "</arg_value>"),
        ("gemma4", "added", '<|"|>'),
        ("gemma4", "split", '<|"|>'),
    ],
)
def test_a_tools_text_cannot_end_before_its_grammar_does(family, name, markers, tag):
    model = family(name, markers)
    with offering('start: /.*/s "END"'):
        assert text_input(model, name, f"a{tag[:-1]} END") == f"a{tag[:-1]} END"
        assert text_input(model, name, f"a{tag} END") is None
        assert text_input(model, name, f"{tag.strip()} END") is None
