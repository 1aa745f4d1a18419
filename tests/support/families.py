"""Tiny models with the real chat templates that trl ships, and each family's markers."""

import json
from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from replique.core.request import TokenEvent, WorkerInfo
from replique.core.vocabulary import Vocabulary
from replique.frontend import Chat, Frontend, FrontendConfig, Options
from replique.grammar_service.compiler import GrammarCompiler
from tests.support.checkpoints import write_checkpoint
from tests.support.scripted import ScriptedStream
from tests.support.templates import say

VOCAB_SIZE = 576


class Tags(NamedTuple):
    markers: str
    are_special: bool
    """In the family's own vocabulary."""
    ends: str
    turns: str = ""


_QWEN = Tags("<think> </think> <tool_call> </tool_call>", False, "<|im_end|>")
_GLM = Tags(
    f"{_QWEN.markers} <arg_key> </arg_key> <arg_value> </arg_value>",
    False,
    "<|user|> <|observation|>",
    "[gMASK] <sop> <|system|> <|assistant|>",
)
TAGS = {
    "qwen3": _QWEN,
    "qwen3_5_think": _QWEN,
    "qwen3_coder": _QWEN,
    "glm4_7": _GLM,
    "glm4moe": _GLM,
    "gemma4": Tags(
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        True,
        "<turn|> <|tool_response>",
        "<|turn> <|think|> <|tool> <tool|> <tool_response|>",
    ),
    "gptoss": Tags(
        "<|channel|> <|message|> <|start|> <|end|> <|constrain|>", True, "<|return|> <|call|>"
    ),
    "mistral_medium_3_5": Tags(
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID]", True, "</s>", "[INST] [/INST]"
    ),
}
# Tokens that run over the edge of a marker, where the marker takes several.
_STRADDLERS = [">\n", ">\n\n", ".</", "><", "]{", '>{"']


def template_source(name):
    path = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return path.read_text(encoding="utf-8")


def write_family(folder, name, markers="usual", **config):
    """`markers` is "usual", "special" (control tokens), "added" (one token of text) or "split"."""
    tags = TAGS[name]
    write_checkpoint(folder, vocab_size=VOCAB_SIZE, **config)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(f"{tags.ends} {tags.turns}".split())
    if markers == "special" or (markers == "usual" and tags.are_special):
        tokenizer.add_special_tokens(tags.markers.split())
    else:
        tokenizer.add_tokens(_STRADDLERS if markers == "split" else tags.markers.split())
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = tags.ends.split()
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|endoftext|>",
            "eos_token": ends[0],
        },
        "generation_config.json": {"eos_token_id": list(map(tokenizer.token_to_id, ends))},
    }
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(template_source(name), encoding="utf-8")
    return folder


class Family:
    """A folder's frontend and masks, with a script or a random walk in place of the model."""

    def __init__(self, folder, **config):
        vocabulary = Vocabulary.from_folder(folder)
        self.ends = vocabulary.eos_token_ids
        self.compiler = GrammarCompiler(vocabulary)
        self.frontend = Frontend(folder, ScriptedStream(), FrontendConfig(**config))
        self.frontend.stream.model = WorkerInfo("", len(vocabulary), 2**15, self.ends)
        self.tokenizer = self.frontend.tokenizer
        self._bytes = {text: token for token, text in enumerate(vocabulary.tokens)}

    def start(self, **fields):
        """A completion, and its matcher if it has a constraint."""
        body = {"messages": [say("user", "Go")], **fields}
        (completion,) = self.frontend.prepare_chat(Chat.parse(body), Options.parse(body))
        grammar = completion.next_request("").grammar
        return completion, grammar and self.compiler.compile(grammar)

    def prompt(self, **fields):
        return self.tokenizer.decode(self.start(**fields)[0].prompt_ids)

    def encode(self, text):
        # After a control token, so that SentencePiece adds no space.
        control = next(iter(self.tokenizer.control_tokens))
        return self.tokenizer.encode(control + text, add_special_tokens=False)[1:]

    def byte_by_byte(self, tokens):
        return [
            piece
            for token in tokens
            for piece in [self._bytes[bytes([byte])] for byte in self.tokenizer.decode_token(token)]
            or [token]
        ]

    def write(self, output, **fields):
        """The completion of text or tokens and then an end token. None if the masks forbid it."""
        completion, matcher = self.start(**fields)
        for token in [*(self.encode(output) if isinstance(output, str) else output), self.ends[0]]:
            if matcher is not None:
                if not matcher.mask()[token >> 5] >> (token & 31) & 1:
                    return None
                matcher.advance(token)
            self.feed(completion, token)
            if completion.finish_reason:
                break
        return completion

    def walk(self, generator, **fields):
        """The completion of a random walk through the masks, which favours the long tokens."""
        completion, matcher = self.start(**fields)
        while not completion.finish_reason:
            assert len(completion.token_ids) < fields.get("max_tokens", 2**15)
            allowed = np.unpackbits(matcher.mask().view(np.uint8), bitorder="little").nonzero()[0]
            added = allowed[allowed >= 512]
            token = int(
                generator.choice(added if len(added) and generator.random() < 0.1 else allowed)
            )
            if matcher.can_end() and generator.random() < 0.5:
                token = self.ends[0]
            matcher.advance(token)
            self.feed(completion, token)
        return completion

    def feed(self, completion, token):
        finish = "stop" if token in self.ends else None
        return completion.feed(TokenEvent("", [token], finish_reason=finish), 0)


def parts_of(completion):
    """Each part as (kind, text), or for a call as (name, arguments)."""
    return completion and [
        (part.name, json.loads(part.text)) if part.kind == "call" else (part.kind, part.text)
        for part in completion.parts
    ]
