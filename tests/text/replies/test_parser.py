"""The parts of a reply, however it is cut into tokens."""

import json
import random

import pytest

from replique.core.constraints import GrammarSpec, Regex
from replique.core.vocabulary import Vocabulary
from replique.grammar_service.compiler import GrammarCompiler
from replique.text.replies.grammar import PromptState
from replique.text.replies.hermes import Hermes
from replique.text.replies.parser import ReplyParser
from replique.text.replies.parts import PartsBuilder
from replique.text.replies.tools import Tool, ToolChoice
from replique.text.tokenizer import Tokenizer
from tests.support.templates import write_family


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("qwen"), "qwen")


def grammar_of(tokenizer, *tools):
    return Hermes(tokenizer).grammar(ToolChoice(tools), None, PromptState(""))


def call(name, text, ensure_ascii=False):
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_a_tool_that_takes_text_gets_it_decoded(folder, ensure_ascii):
    tokenizer, generator = Tokenizer(folder), random.Random(0)
    patch = Tool.with_text_input("patch", None, "tools[0]")
    grammar = grammar_of(tokenizer, patch, patch._replace(name="json", takes_text=False))
    for _ in range(20):
        text = "".join(generator.choices('"\\u\n{}é🦉 ', k=generator.randrange(12)))
        parser, reply = ReplyParser(grammar.parse, tokenizer, False), PartsBuilder(str)
        written = f"So {call('patch', text, ensure_ascii)}\n{call('json', text)}"
        for token in tokenizer.encode(written, add_special_tokens=False):
            for chunk in parser.feed(token):
                reply.add(*chunk)
        assert [(part.kind, part.position, part.name, part.text) for part in reply.parts] == [
            ("text", 0, "", "So "),
            ("call", 0, "patch", text),
            ("call", 1, "json", json.dumps({"input": text}, ensure_ascii=False)),
        ]


def test_a_text_input_is_held_to_its_pattern(folder):
    tokenizer, compiler = Tokenizer(folder), GrammarCompiler(Vocabulary.from_folder(folder))
    grammar = grammar_of(tokenizer, Tool.with_text_input("run", Regex("a\n|b"), "tools[0]"))

    def passes(text):
        matcher = compiler.compile(GrammarSpec(grammar.constraint))
        tokens = tokenizer.encode(call("run", text), add_special_tokens=False)
        return all(matcher.allows(token) and not matcher.advance(token) for token in tokens)

    assert [passes(text) for text in ("a\n", "b", "a", "ab")] == [True, True, False, False]
