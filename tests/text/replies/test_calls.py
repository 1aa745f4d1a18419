"""Each format's grammar and parser together: what the one allows, the other reads back."""

import json
import random

import jsonschema
import numpy as np
import pytest

from replique.core.request import TokenEvent, WorkerInfo
from replique.core.vocabulary import Vocabulary
from replique.frontend import Chat, Frontend, Options
from replique.grammar_service.compiler import GrammarCompiler
from tests.support.scripted import ScriptedStream
from tests.support.templates import say, tool, write_family

TOOLS = [
    tool("get", name={"type": "string", "maxLength": 4}, deep={"enum": [[{"a": '}"\\'}], 1]}),
    tool("get_all"),
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
ANSWER = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
FORMAT = {"type": "json_schema", "json_schema": {"schema": ANSWER}}

ARGUMENTS = '{"name": "é}]\\"", "deep": [{"a": "}\\"\\\\"}]}'
GET = f'{{"name": "get", "arguments": {ARGUMENTS}}}'
GET_ALL = '{"name": "get_all", "arguments": {}}'
BARE = f"{GET}; {GET_ALL}".replace("arguments", "parameters")
BOTH = [("get", ARGUMENTS), ("get_all", "{}")]


class Family:
    def __init__(self, folder):
        vocabulary = Vocabulary.from_folder(folder)
        self.end = vocabulary.eos_token_ids[0]
        self.compiler = GrammarCompiler(vocabulary)
        self.frontend = Frontend(folder, ScriptedStream())
        self.frontend.stream.model = WorkerInfo("", len(vocabulary), 8192, (self.end,))

    def start(self, **fields):
        body = {"messages": [say("user", "Go")], "tools": TOOLS, **fields}
        (completion,) = self.frontend.prepare_chat(Chat.parse(body), Options.parse(body))
        return completion, self.compiler.compile(completion.next_request("").grammar)

    def encode(self, text):
        # After a control token, so that SentencePiece adds no space.
        control = next(iter(self.frontend.tokenizer.control_tokens))
        return self.frontend.tokenizer.encode(control + text, add_special_tokens=False)[1:]

    def write(self, text, **fields):
        """The content and calls read from `text`, or None if the grammar forbids it."""
        completion, matcher = self.start(**fields)
        for token in [*self.encode(text), self.end]:
            if not matcher.allows(token):
                return None
            matcher.advance(token)
            self.feed(completion, token)
        return completion.text, [(call.name, call.text) for call in completion.calls]

    def feed(self, completion, token):
        finish = "stop" if token == self.end else None
        completion.feed(TokenEvent("", [token], finish_reason=finish), 0)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    names = ["qwen", "llama", "mistral", "granite"]
    return {name: Family(write_family(tmp_path_factory.mktemp(name), name)) for name in names}


@pytest.mark.parametrize(
    ("name", "content", "calls"),
    [
        (
            "qwen",
            "So <tool\n",
            f"<tool_call>\n{GET}\n</tool_call>\n<tool_call>\n{GET_ALL}\n</tool_call>",
        ),
        ("llama", "", BARE),
        ("llama", "", "<|python_tag|>" + BARE),
        ("llama", "", '{"type": "function", ' + BARE[1:]),
        ("mistral", "", f"[TOOL_CALLS] [{GET}, {GET_ALL}]"),
        ("mistral", "Sure.", f"[TOOL_CALLS][{GET}, {GET_ALL}]"),
        ("granite", "", f"<|tool_call|>[{GET}, {GET_ALL}]"),
        ("granite", "Ok", f'<tool_call>[{{"arguments": {ARGUMENTS}, "name": "get"}}, {GET_ALL}]'),
    ],
)
def test_calls_are_read_as_the_model_writes_them(families, name, content, calls):
    family = families[name]
    assert family.write(content + calls) == (content, BOTH)
    assert family.write(calls, response_format=FORMAT) == ("", BOTH)
    assert family.write(content + calls, parallel_tool_calls=False) is None
    assert family.write(content + calls.replace("get_all", "get_any")) is None
    assert family.write(content + calls.replace("é", "long")) is None


@pytest.mark.parametrize("name", ["qwen", "llama", "mistral", "granite"])
def test_text_that_only_resembles_a_call_stays_text(families, name):
    for text in ["", "{", '{"na', '{"names": 1}', f"Like {GET} or <tool_cal", "a\n[TOOL"]:
        assert families[name].write(text) == (text, [])
    for answer in ['{"name": "get"}', '{"name": "a <tool_c"}']:
        assert families[name].write(answer, response_format=FORMAT) == (answer, [])
    assert families[name].write("Prose", response_format=FORMAT) is None


def test_a_marker_inside_an_answer_opens_no_call(families):
    answer = '{"name": "<tool_call>"}'
    assert families["qwen"].write(answer, response_format=FORMAT) == (answer, [])


def test_an_answer_that_could_pass_for_a_call_is_not_taken_for_one(families):
    lookalike = '{"name": "get", "parameters": {"bad": 1}}'
    anything = {"type": "json_object"}
    assert families["llama"].write(lookalike, response_format=anything) == (lookalike, [])


def test_allowed_tools_narrows_the_calls(families):
    subset = {"mode": "auto", "tools": [TOOLS[1]]}
    choice = {"type": "allowed_tools", "allowed_tools": subset}
    assert families["granite"].write(f"<tool_call>[{GET_ALL}]", tool_choice=choice)
    assert families["granite"].write(f"<tool_call>[{GET}]", tool_choice=choice) is None


@pytest.mark.parametrize("name", ["qwen", "llama", "mistral", "granite"])
@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required"},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": "required", "tools": TOOLS[:1]},
        {"tool_choice": TOOLS[0]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [[7]]}}}},
    ],
)
def test_random_walks_end_in_valid_calls(families, name, fields):
    family, generator = families[name], random.Random(0)
    for _ in range(8):
        completion, matcher = family.start(**fields)
        while not completion.finish_reason:
            allowed = np.unpackbits(matcher.mask().view(np.uint8), bitorder="little").nonzero()[0]
            token = int(generator.choice(allowed))
            if matcher.can_end() and generator.random() < 0.5:
                token = family.end
            matcher.advance(token)
            family.feed(completion, token)

        if not completion.calls:
            assert "response_format" in fields
            assert json.loads(completion.text) == [7]
            continue
        assert (completion.text, completion.finish_reason) == ("", "tool_calls")
        for call in completion.calls:
            jsonschema.validate(json.loads(call.text), SCHEMAS[call.name])
        assert len({call.id for call in completion.calls}) == len(completion.calls)
        if fields.get("tool_choice") == TOOLS[0] or "parallel_tool_calls" in fields:
            assert len(completion.calls) == 1
