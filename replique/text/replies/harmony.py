"""Harmony, gpt-oss's format. A reply is a run of messages, each on a channel:

<|channel|>analysis<|message|>REASONING<|end|><|start|>assistant
<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}<|call|>

An answer is on the channel `final`. A call may also name its recipient before its channel.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from replique.core.constraints import Choice, Concat, Constraint, Either, JsonSchema, Regex, Repeat
from replique.text.replies.base import ReplyFormat
from replique.text.replies.grammar import Answer, PromptState, ReplyGrammar
from replique.text.replies.markers import either, literal
from replique.text.replies.parser import Reading, Scanner, parse_text
from replique.text.replies.reasoning import Reasoning, ReasoningMarkers
from replique.text.replies.tagged_calls import check_names
from replique.text.replies.tools import Tool, ToolChoice, start_call
from replique.text.tokenizer import Tokenizer

_CHANNEL, _MESSAGE, _START = "<|channel|>", "<|message|>", "<|start|>assistant"
_NEXT_MESSAGE = f"<|end|>{_START}"
_RECIPIENT = " to=functions."
_COMMENTARY, _CONSTRAIN = f"{_CHANNEL}commentary", "<|constrain|>"
_NAME_ENDS = (" ", "<")
_ANY_TEXT = Regex("(?s).*", "tools")

ANALYSIS = ReasoningMarkers(f"{_CHANNEL}analysis{_MESSAGE}", _NEXT_MESSAGE)


class _Analysis(Reasoning):
    leads = ("",)

    def _is_over(self, state: PromptState) -> bool:
        return not state.wants_reasoning  # Every prompt ends as the end marker does.

    def _separator(self, rest: ReplyGrammar) -> Constraint:
        # Only a budget constrains a plain reply, and a second analysis would escape it.
        is_plain = rest.constraint is None
        return Concat(tuple(self._markers.constraints(f"{_CHANNEL}final{_MESSAGE}" * is_plain)))


class Harmony(ReplyFormat):
    name = "harmony"
    call_markers = (_RECIPIENT,)

    def __init__(self, tokenizer: Tokenizer, reasoning: ReasoningMarkers | None = None) -> None:
        super().__init__(tokenizer)
        self.reasoning = self._analysis = _Analysis(self._markers, ANALYSIS)

    @classmethod
    def write_calls(cls, calls: Iterable[Mapping[str, Any]]) -> str:
        return _START.join(
            f"{_RECIPIENT}{call['name']}{_CHANNEL}commentary json{_MESSAGE}"
            f"{json.dumps(call['arguments'], ensure_ascii=False)}<|call|>"
            for call in calls
        )

    def grammar(
        self, tools: ToolChoice, answer: Answer | None, prompt_state: PromptState
    ) -> ReplyGrammar:
        state, is_free = prompt_state, answer is None and not tools.required
        if state.reasoning == "inline":  # Channels cannot stay in the text.
            wanted = state.wants_reasoning and is_free
            state = replace(state, reasoning="separate", wants_reasoning=wanted)
        prefill = ""
        if state.begun or state.prompt.endswith(_MESSAGE):
            if not tools.required:
                return replace(ReplyGrammar.plain(answer), reasoning=state.reasoning)
            state, prefill = replace(state, begun="", wants_reasoning=False), _NEXT_MESSAGE
        elif is_free and not state.wants_reasoning:
            prefill = ANALYSIS.start + ANALYSIS.end
        grammar = super().grammar(tools, answer, state)
        return replace(grammar, prefill=prefill + grammar.prefill)

    def _after_reasoning(
        self, tools: ToolChoice, answer: Answer | None, may_prefill: bool
    ) -> ReplyGrammar:
        check_names(tools.allowed, _NAME_ENDS)
        grammar = super()._after_reasoning(tools, answer, may_prefill)
        return replace(grammar, keeps_leading_space=True)

    def _text(self, answer: Answer | None) -> ReplyGrammar:
        constraint = answer and self._final(answer)
        return ReplyGrammar(constraint, partial(self._parse, tools=()), answer is None)

    def _text_without_calls(self) -> ReplyGrammar:
        return replace(self._text(_ANY_TEXT), allows_free_text=True)

    def _calls(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        return ReplyGrammar(self._all_calls(tools, parallel), partial(self._parse, tools=tools))

    def _prefilled_calls(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        if len(tools) > 1:
            return self._calls(tools, parallel)
        before, after = _COMMENTARY + _RECIPIENT, f" {_CONSTRAIN}json{_MESSAGE}"
        name, scanned = tools[0].name, self._markers.scanned

        def parse(scanner: Scanner) -> Reading[None]:
            scanner.unread(scanned(before) + name + scanned(after))
            return self._parse(scanner, tools)

        constraint = Concat((tools[0].json_arguments, *self._after_first_call(tools, parallel)))
        return ReplyGrammar(constraint, parse, prefill=before + self._escape(name) + after)

    def _calls_or_text(self, tools: Sequence[Tool], parallel: bool) -> ReplyGrammar:
        last = Either((self._all_calls(tools, parallel), self._final(_ANY_TEXT)))
        header = self._markers.constraints(_COMMENTARY + _MESSAGE)
        preamble = Concat((*header, self._markers.free_text(_NEXT_MESSAGE, last)))
        parse = partial(self._parse, tools=tools)
        return ReplyGrammar(Either((last, preamble)), parse, allows_free_text=True)

    def _calls_or_answer(
        self, tools: Sequence[Tool], parallel: bool, answer: JsonSchema | Choice
    ) -> ReplyGrammar:
        constraint = Either((self._all_calls(tools, parallel), self._final(answer)))
        return ReplyGrammar(constraint, partial(self._parse, tools=tools))

    def _final(self, text: Constraint) -> Constraint:
        channel = self._markers.constraints(f"{_CHANNEL}final")
        return Concat((*channel, *self._up_to_content(), text))

    def _all_calls(self, tools: Sequence[Tool], parallel: bool) -> Constraint:
        return Concat((self._call(tools), *self._after_first_call(tools, parallel)))

    def _after_first_call(self, tools: Sequence[Tool], parallel: bool) -> list[Constraint]:
        # Where <|call|> is an end token, as in gpt-oss, only <|end|> can lead to another call.
        between = self._markers.any_of([_NEXT_MESSAGE, f"<|call|>{_START}"])
        more = [Repeat(Concat((between, self._call(tools))))] if parallel else []
        return [*more, self._markers.optional("<|call|>")]

    def _call(self, tools: Sequence[Tool]) -> Constraint:
        name = Choice(("commentary", "analysis"), "tools")
        channel = Either((literal(""), Concat((*self._markers.constraints(_CHANNEL), name))))
        named = (
            Concat((literal(tool.name), channel, *self._up_to_content(), tool.json_arguments))
            for tool in tools
        )
        return Concat((channel, literal(_RECIPIENT), either(named)))

    def _up_to_content(self) -> list[Constraint]:
        """An optional content type, such as ` <|constrain|>json`, and the end of the header."""
        space, kind = Choice(("", " "), "tools"), Choice(("", "json"), "tools")
        constrain = Either((literal(""), *self._markers.constraints(_CONSTRAIN)))
        return [space, constrain, kind, *self._markers.constraints(_MESSAGE)]

    def _parse(self, scanner: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        scanned = self._markers.scanned
        while (yield from scanner.peek(scanned(_CHANNEL), " to=")):
            header = yield from scanner.read_before(scanned(_MESSAGE))
            yield from scanner.accept(scanned(_MESSAGE))
            if tools and _RECIPIENT in header:
                name = header.partition(_RECIPIENT)[2]
                for ending in (*_NAME_ENDS, scanned(_CHANNEL), scanned(_CONSTRAIN)):
                    name = name.partition(ending)[0]
                yield from scanner.copy_json(start_call(scanner, name, tools))
                yield from scanner.skip_past(scanned(_START))
            elif "final" in header:
                break
            elif "analysis" in header:
                yield from self._analysis.copy(scanner)
            else:
                yield from scanner.copy_until([scanned("<|end|>")], scanner.write_text)
                yield from scanner.skip_past(scanned(_START))
        yield from parse_text(scanner)
