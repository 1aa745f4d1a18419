"""A /v1/messages request asks the workers for just what the equal chat does."""

from dataclasses import replace

import pytest

from replique.api.routes import Api
from replique.errors import RequestError
from tests.support.scripted import scripted_frontend, smol_tokenizer
from tests.support.templates import call, say, tool

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
HI = say("user", "Hi")
ADD, MUL = tool("add", a={"type": "integer"}), tool("mul", b={"type": "integer"})
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def offer(chat_tool, **fields):
    function = dict(chat_tool["function"])
    return {"input_schema": function.pop("parameters"), **function, **fields}


def text(words):
    return {"type": "text", "text": words, **CACHED}


def use(call_id, name, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def change(kind, **changed):
    return say("system", [{"type": f"tool_{kind}", "tool": changed}])


def prepared(route, body):
    exchange = Api(scripted_frontend()).prepare(route, {"messages": [HI], "seed": 1, **body})
    return exchange.completions[0].next_request("")


def comparable(request):
    """Without the paths in its grammar, which are each API's own."""
    grammar = repr(request.grammar).replace("function.parameters", "input_schema")
    prompt = smol_tokenizer().decode(request.prompt_ids)
    return prompt, replace(request, grammar=None), grammar


SEARCH = [say("assistant", [use("s", "add")])]
CHAT_SEARCH = [say("assistant", "", tool_calls=[call("s", "add", "{}")])]
PASSAGE = {"type": "content", "content": [text("b")]}
OURS = {"top_k": 3, "min_p": 0.1, "logit_bias": {"5": 2}, "cache_salt": "s", "priority": 2}
FORCED = {"max_tokens": 40, "finish_within_limit": True}
EQUAL = {
    "system": (
        {"system": [text("x-anthropic-billing-header: cc_version=1;"), text("A"), text("B")]},
        {"messages": [say("system", "A\nB"), HI]},
    ),
    "later system": (
        {
            "messages": [
                HI,
                say("system", "Gone", clear_at="next_user_message"),
                say("assistant", "Yes"),
                HI,
                say("system", "Kept", clear_at="next_user_message"),
            ]
        },
        {"messages": [HI, say("assistant", "Yes"), HI, say("system", "Kept")]},
    ),
    "one turn of two messages": ({"messages": [HI, HI]}, {"messages": [say("user", "Hi\nHi")]}),
    "prefill": (
        {"messages": [HI, say("assistant", "It is")]},
        {"messages": [HI, say("assistant", "It is")], "continue_final_message": True},
    ),
    "tool loop": (
        {
            "tools": [offer(ADD, **CACHED, eager_input_streaming=True)],
            "messages": [
                HI,
                say("assistant", [{"type": "redacted_thinking"}, use("p", "add", a=1), text("So")]),
                say("assistant", [use("q", "add", a=2)]),
                say(
                    "user", [result("p", "1"), text("On"), result("q", [text("2")], is_error=True)]
                ),
            ],
        },
        {
            "tools": [ADD],
            "messages": [
                HI,
                say(
                    "assistant",
                    "So",
                    tool_calls=[call("x", "add", '{"a": 1}'), call("y", "add", '{"a": 2}')],
                ),
                say("tool", "1", tool_call_id="x"),
                say("tool", "Error: 2", tool_call_id="y"),
                say("user", "On"),
            ],
        },
    ),
    "documents": (
        {
            "messages": [
                say(
                    "user",
                    [
                        {"type": "document", "title": "T", "source": {"type": "text", "data": "a"}},
                        {"type": "document", "context": "C", "source": PASSAGE},
                        {"type": "search_result", "title": "S", "source": "u", "content": "c"},
                    ],
                )
            ]
        },
        {"messages": [say("user", "T\na\nC\nb\nS\nu\nc")]},
    ),
    "any": (
        {
            "tools": [offer(ADD), offer(MUL)],
            "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        },
        {"tools": [ADD, MUL], "tool_choice": "required", "parallel_tool_calls": False},
    ),
    "named": (
        {"tools": [offer(MUL, defer_loading=True)], "tool_choice": {"type": "tool", "name": "mul"}}
        | FORCED,
        {"tools": [MUL], "tool_choice": MUL} | FORCED,
    ),
    "none": (
        {"tools": [offer(ADD)], "tool_choice": {"type": "none"}},
        {"tools": [ADD], "tool_choice": "none"},
    ),
    "examples": (
        {"tools": [offer(ADD, description="Adds.", input_examples=[{"a": 1}])]},
        {"tools": [{"function": ADD["function"] | {"description": 'Adds.\nExample: {"a": 1}'}}]},
    ),
    "deferred": ({"tools": [offer(ADD), offer(MUL, defer_loading=True)]}, {"tools": [ADD]}),
    "deferred behind a hosted search": (
        {"tools": [offer(MUL, defer_loading=True), {"type": "tool_search_tool_bm25_20251119"}]},
        {"tools": [MUL]},
    ),
    "loaded by a search": (
        {
            "tools": [offer(ADD), offer(MUL, defer_loading=True)],
            "messages": [
                *SEARCH,
                say("user", [result("s", [{"type": "tool_reference", "tool_name": "mul"}])]),
            ],
        },
        {
            "tools": [ADD, MUL],
            "messages": [*CHAT_SEARCH, say("tool", "The tool mul can now be called.")],
        },
    ),
    "our options": (OURS, OURS),
}


@pytest.mark.parametrize(("messages", "chat"), EQUAL.values(), ids=EQUAL)
def test_it_is_the_same_request_as_the_chat(messages, chat):
    assert comparable(prepared(MESSAGES, messages)) == comparable(prepared(CHAT, chat))


def test_system_messages_add_and_remove_tools():
    changes = [
        change("addition", type="tool_definition", definition=offer(MUL)),
        change("removal", type="tool_reference", name="add"),
    ]
    request = prepared(MESSAGES, {"tools": [offer(ADD)], "messages": [HI, *changes]})
    assert request.prompt_ids == prepared(CHAT, {"tools": [MUL]}).prompt_ids


@pytest.mark.parametrize("field", ["output_config.format", "output_format"])
def test_the_output_format_is_the_constraint(field):
    form = {"type": "json_schema", "schema": {"type": "null"}}
    body = {field: form} if field == "output_format" else {"output_config": {"format": form}}
    constraint = prepared(MESSAGES, body).grammar.constraint
    assert (constraint.source, constraint.field) == ('{"type":"null"}', f"{field}.schema")


def blocks(*content, role="user"):
    return {"messages": [say(role, list(content))]}


FIRST = "messages[0].content[0]"
HOSTED = {"tools": [{"type": "web_search_20250305", "name": "web"}]}
PDF = {"type": "document", "source": {"type": "base64", "data": ""}}
REFUSALS = [
    ({"messages": []}, "messages", "1 or more"),
    (blocks(role="assistant"), "messages", "content"),
    (
        {"messages": [HI, say("assistant", [{"type": "thinking", "thinking": "Hm"}])]},
        "messages[1].content",
        "only thinking",
    ),
    ({"messages": [say("tool", "a")]}, "messages[0].role", "must be"),
    ({"messages": CHAT_SEARCH}, "messages[0].tool_calls", "tool_use"),
    (blocks(IMAGE), f"{FIRST}.type", "'image' is not supported: no images"),
    (blocks(result("a", [IMAGE])), f"{FIRST}.content[0].type", "no images"),
    ({"system": [IMAGE]}, "system[0].type", "no images"),
    (blocks(PDF), f"{FIRST}.source.type", "only text"),
    (
        blocks(PDF | {"source": PASSAGE, "citations": {"enabled": True}}),
        f"{FIRST}.citations",
        "not supported",
    ),
    (blocks(use("a", "add")), f"{FIRST}.type", "'tool_use'"),
    (blocks({"type": "server_tool_use"}, role="assistant"), f"{FIRST}.type", "'server_tool_use'"),
    (blocks(*[use("a", "add")] * 1025, role="assistant"), "messages[0].content[1024]", "1024"),
    ({"tools": [ADD]}, "tools[0].function", "input_schema"),
    ({"tools": [offer(ADD), offer(ADD)]}, "tools[1].name", "earlier tool"),
    (
        {"tools": [{"name": "a", "input_schema": {"type": "null"}, "strict": True}]},
        "tools[0].input_schema.type",
        "object",
    ),
    ({"tools": [offer(ADD)], "tool_choice": "auto"}, "tool_choice", "object"),
    ({"tools": [offer(ADD)], "tool_choice": {"type": "tool"}}, "tool_choice.name", "required"),
    (HOSTED | {"tool_choice": {"type": "tool", "name": "web"}}, "tool_choice.name", "own tools"),
    (HOSTED | {"tool_choice": {"type": "any"}}, "tool_choice", "needs tools"),
    ({"stop_sequences": [""]}, "stop_sequences[0]", "characters"),
    ({"stop_sequence": ["a"]}, "stop_sequence", "did you mean stop_sequences"),
    ({"max_tokens": -1}, "max_tokens", "between"),
    ({"n": 2}, "n", "must be 1"),
]


@pytest.mark.parametrize(("body", "field", "words"), REFUSALS, ids=[row[1] for row in REFUSALS])
def test_a_refusal_names_the_field(body, field, words):
    with pytest.raises(RequestError, match=words) as raised:
        prepared(MESSAGES, body)
    assert raised.value.field == field


HARMLESS = {
    *("betas", "user_profile_id", "workspace_id"),  # These travel as headers.
    *("metadata", "billing_policy", "service_tier", "inference_geo"),
    *("cache_control", "diagnostics", "server_timeout_minutes"),
    *("fallbacks", "fallback_credit_token"),  # For a refusal, which is never reported.
}


def test_every_field_of_the_sdk_is_read_refused_or_harmless():
    from anthropic.types import message_create_params
    from anthropic.types.beta import message_create_params as beta

    names = set()
    for module in (message_create_params, beta):
        names |= module.MessageCreateParamsStreaming.__annotations__.keys()
    assert names > HARMLESS
    for name in names:
        body = {name: [[{"a": 1}]]}  # No field takes this.
        if name in HARMLESS:
            assert prepared(MESSAGES, body) == prepared(MESSAGES, {})
        else:
            with pytest.raises(RequestError, match=f"^{name}(?!.*did you mean)"):
                prepared(MESSAGES, body)
