"""From a conversation to a prompt and the constraint on its reply."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from replique.errors import RequestError, Setting, StartupError
from replique.frontend.effort import EffortVariables
from replique.frontend.fields import Fields, Flag, Text
from replique.frontend.json_limits import check_json_texts
from replique.frontend.messages import MAX_MESSAGES, ChatMessage
from replique.frontend.tools import MAX_TOOLS, Toolbox
from replique.text.conversation import ConversationAdapter
from replique.text.omissions import Omissions
from replique.text.replies.base import ReplyFormat
from replique.text.replies.grammar import Answer, PromptState, ReasoningMode, ReplyGrammar
from replique.text.template import ChatTemplate, Message, TemplateRefusal
from replique.text.tokenizer import Tokenizer

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "strftime_now")
_COMMON_MARKERS = "<tool_response></tool_response><think></think>"
"""Models that have these tokens were trained on them, even where the template prints none."""
_UNTRUSTED = ("user", "tool")
_END_OF_PREFILL = "^40962217~"


class ChatSettings(Fields):
    """Everything beside the messages that shapes a chat's prompt."""

    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: Flag = True
    add_generation_prompt: Flag | None = None
    continue_final_message: Flag = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    documents: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    reasoning_effort: Text | None = None
    include_reasoning: Flag | None = None
    separate_reasoning: Flag | None = None


class Chat(ChatSettings):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)

    def toolbox(self) -> Toolbox:
        return Toolbox.read(self.tools, self.tool_choice, self.parallel_tool_calls)


class RenderedChat(NamedTuple):
    prompt: str
    """For `Tokenizer.encode_escaped`."""
    grammar: ReplyGrammar
    warnings: list[str]


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        reply_format: ReplyFormat,
        today: date | None,
        separates_reasoning: bool,
        default_variables: Mapping[str, Any],
    ) -> None:
        """`separates_reasoning` is for the requests that say nothing of reasoning."""
        self._escape = tokenizer.escape
        self._template = template
        self._adapter = ConversationAdapter(template, reply_format)
        self._format = reply_format
        self._effort = EffortVariables(template)
        self._today = today
        for name in sorted(default_variables.keys() & {*_RESERVED_VARIABLES, "template_date"}):
            raise StartupError(
                Setting("--default-chat-template-kwargs"), f" cannot set {name}; the server does."
            )
        self._default_variables = dict(default_variables)
        self._escape_markers = tokenizer.escaper(self._own_text())
        self._separates_reasoning = separates_reasoning

    def render(
        self,
        chat: Chat,
        answer: Answer | None,
        budget: int | None,
        field: str,
        finish_within_limit: bool,
    ) -> RenderedChat:
        """`budget` is the request's `thinking_token_budget`."""
        check_json_texts((text for each in chat.messages for text in each.argument_texts()), field)
        toolbox = chat.toolbox()
        prompt = self._prompt(chat, toolbox, field)
        has_budget = budget not in (None, -1)
        state = PromptState(
            prompt,
            begun=self._escape(chat.messages[-1].content) if chat.continue_final_message else "",
            reasoning=self._reasoning_mode(chat, budget),
            wants_reasoning=chat.reasoning_effort != "none",
            closes_reasoning=has_budget or finish_within_limit,
        )
        if has_budget and self._format.reasoning is None:
            toolbox.warnings.append("thinking_token_budget: this model is not known to think")
        grammar = self._format.grammar(toolbox.choice, answer, state)
        return RenderedChat(prompt + grammar.prefill, grammar, toolbox.warnings)

    def _own_text(self) -> str:
        """Text that holds every marker of the template and the reply format."""
        texts = [*self._template.sources.values(), *self._format.call_markers, _COMMON_MARKERS]
        texts.append(self._format.write_calls([{"name": "a", "arguments": {"b": ""}}] * 2))
        texts += self._format.reasoning.texts if self._format.reasoning else ()
        # Some templates put a marker together, as in '<|' + role + '|>'.
        turns = [{"role": role, "content": ""} for role in ("system", "user", "assistant", "user")]
        for messages in (turns[:2], turns[1:], [*turns[1:3], {"role": "tool", "content": ""}]):
            with suppress(TemplateRefusal):
                texts.append(self._template.render(messages))
        return "\0".join(texts)

    def _escape_messages(self, messages: list[Message]) -> list[Message]:
        # A system prompt may describe markers, and the model's own turns hold real ones.
        users = iter(self._escape_markers([m for m in messages if m["role"] in _UNTRUSTED]))
        others = iter(self._escape([m for m in messages if m["role"] not in _UNTRUSTED]))
        return [next(users if each["role"] in _UNTRUSTED else others) for each in messages]

    def _reasoning_mode(self, chat: Chat, budget: int | None) -> ReasoningMode:
        if chat.include_reasoning is False:
            return "hidden"
        separates = chat.separate_reasoning
        if separates is None:
            separates = self._separates_reasoning or chat.include_reasoning or budget is not None
        return "separate" if separates else "inline"

    def _prompt(self, chat: Chat, toolbox: Toolbox, field: str) -> str:
        opens_reply = not chat.continue_final_message and chat.add_generation_prompt is not False
        # Escaping comes first, since the adapter's own text may hold real control tokens.
        messages, tools, omitted = self._adapter.adapt(
            self._escape_messages([message.for_template() for message in chat.messages]),
            self._escape(toolbox.definitions),
            opens_reply,
        )
        toolbox.warnings.extend(_omission_warnings(messages, omitted, field))
        if chat.documents and "documents" not in "".join(self._template.sources.values()):
            toolbox.warnings.append(
                "documents: the chat template prints none; put them in a message"
            )
        if chat.continue_final_message:
            if chat.add_generation_prompt:
                raise RequestError(
                    "continue_final_message", "cannot be combined with add_generation_prompt"
                )
            messages[-1]["content"] += f"{_END_OF_PREFILL} "
        kwargs = chat.chat_template_kwargs
        effort = self._effort.of(chat.reasoning_effort, kwargs, toolbox.warnings)
        try:
            prompt = self._template.render(
                messages,
                tools,
                add_generation_prompt=opens_reply,
                today=_date(kwargs) or self._today,
                variables=self._escape(self._default_variables | _variables(chat, effort)),
            )
        except TemplateRefusal as error:
            raise RequestError(field, f"the model's chat template refuses them: {error}") from None
        return _up_to_end_of_prefill(prompt) if chat.continue_final_message else prompt


def _omission_warnings(messages: list[Message], omitted: Omissions, field: str) -> list[str]:
    """Some templates print the tools in a user's message, or take the first message for one."""
    lost = ["the tools"] * omitted.tools + ["a tool call"] * omitted.calls
    if lost and all(message["role"] != "user" for message in messages):
        reason = f"the chat template leaves out {lost[0]} unless there is a user message; add one"
        raise RequestError(field, reason)
    roles = dict.fromkeys(messages[index]["role"] for index in sorted(omitted.texts))
    lost += [f"some {role} text" for role in roles]
    return [f"{field}: the chat template leaves out {each}" for each in lost]


def _up_to_end_of_prefill(prompt: str) -> str:
    prompt, found, rest = prompt.rpartition(_END_OF_PREFILL)
    if not found:
        raise RequestError("continue_final_message", "the template drops the last message")
    # If the space after the mark is gone, the template trims messages, so trim this one too.
    return prompt if rest.startswith(" ") else prompt.rstrip()


def _variables(chat: Chat, effort: dict[str, Any]) -> dict[str, Any]:
    for name in _RESERVED_VARIABLES:
        if name in chat.chat_template_kwargs:
            raise RequestError(f"chat_template_kwargs.{name}", "is set by the server")
    documents = {"documents": chat.documents} if chat.documents else {}
    return documents | effort | chat.chat_template_kwargs


def _date(variables: Mapping[str, Any]) -> date | None:
    given = variables.get("template_date")
    try:
        return None if given is None else date.fromisoformat(given)
    except (TypeError, ValueError):
        raise RequestError(
            "chat_template_kwargs.template_date", "must be a date such as 2025-01-31"
        ) from None
