"""Prompts against transformers', and what templates cannot print."""

import json
from datetime import date, datetime

import pytest

from replique.errors import RequestError, StartupError
from replique.frontend import Chat, Frontend, FrontendConfig, Options
from replique.runtime.hub import resolve_model
from replique.text.template import DEFAULT_DATE, ChatTemplate
from tests.support.checkpoints import write_tokenizer
from tests.support.scripted import ScriptedStream, smol_folder
from tests.support.templates import GRANITE_MODEL, call, say, tool, write_family

FAMILIES = ["llama", "qwen", "mistral"]
MODELS = ["smol", "granite", *FAMILIES]
TOOLS = [tool("weather", city={"type": "string", "description": "<都市> & more"}), tool("clock")]
CONVERSATIONS = [
    [say("user", "Hello")],
    [say("system", " Be brief. "), say("user", "東京は 12345 km?\n\n  🦉 a<b [x] 3.14159")],
    [say("user", "One <"), say("assistant", "<think>hm</think>\nTwo"), say("user", "  3  [")],
]
TOOL_LOOP = [
    say("user", "Weather?"),
    say("assistant", "", tool_calls=[call("call00001", "weather", {"city": "Zürich"})]),
    say("tool", "rain", tool_call_id="call00001"),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    written = {name: write_family(tmp_path_factory.mktemp(name), name) for name in FAMILIES}
    return {
        "smol": smol_folder(),
        "granite": resolve_model(GRANITE_MODEL, weights=False),
        **written,
    }


@pytest.fixture(scope="module")
def frontends(folders):
    return {name: Frontend(folder, ScriptedStream()) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def oracle(folders):
    from transformers import AutoTokenizer

    tokenizers = {name: AutoTokenizer.from_pretrained(folder) for name, folder in folders.items()}

    def token_ids(name, messages, **options):
        options.setdefault("add_generation_prompt", True)
        options["strftime_now"] = DEFAULT_DATE.strftime
        return tokenizers[name].apply_chat_template(messages, return_dict=False, **options)

    return token_ids


def prompt_ids(frontend, messages, **settings):
    prompt = frontend.render_chat(Chat.parse({"messages": messages, **settings})).prompt
    return frontend.tokenizer.encode_escaped(prompt)


def prompt_text(frontend, messages, **settings):
    return frontend.tokenizer.decode(prompt_ids(frontend, messages, **settings))


@pytest.mark.parametrize("name", MODELS)
def test_prompts_equal_transformers(frontends, oracle, name):
    for messages in CONVERSATIONS:
        assert prompt_ids(frontends[name], messages) == oracle(name, messages)
    closed = {"add_generation_prompt": False}
    assert prompt_ids(frontends[name], messages, **closed) == oracle(name, messages, **closed)
    started = [say("user", "Count"), say("assistant", "One, two, ")]
    expected = oracle(name, started, continue_final_message=True, **closed)
    assert prompt_ids(frontends[name], started, continue_final_message=True) == expected


@pytest.mark.parametrize("name", ["granite", *FAMILIES])
def test_prompts_with_tools_equal_transformers(frontends, oracle, name):
    for messages in CONVERSATIONS:
        expected = oracle(name, messages, tools=TOOLS)
        assert prompt_ids(frontends[name], messages, tools=TOOLS) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_earlier_calls_equal_transformers(frontends, oracle, name):
    sent = [
        TOOL_LOOP[0],
        say("assistant", None, tool_calls=[call("x", "weather", '{"city":"Z\\u00fcrich"}')]),
        say("tool", [{"type": "text", "text": "rain"}], tool_call_id="x"),
    ]
    assert prompt_ids(frontends[name], sent, tools=TOOLS) == oracle(name, TOOL_LOOP, tools=TOOLS)


def test_template_variables_equal_transformers(frontends, oracle):
    messages, documents = CONVERSATIONS[0], [{"text": "A fact."}]
    quiet = {"enable_thinking": False}
    ours = prompt_ids(frontends["qwen"], messages, chat_template_kwargs=quiet)
    assert ours == oracle("qwen", messages, **quiet) != oracle("qwen", messages)
    ours = prompt_ids(frontends["granite"], messages, documents=documents)
    assert ours == oracle("granite", messages, documents=documents)


@pytest.mark.parametrize("name", MODELS)
def test_every_part_of_an_awkward_conversation_is_printed(frontends, name):
    calls = [call("a", "weather", '{"city": "part_5"}'), call("b", "weather", '{"city": "part_6')]
    messages = [
        say("system", "part_1"),
        say("developer", "part_2"),
        say("user", "part_3"),
        say("user", "part_4"),
        say("assistant", None, tool_calls=calls),
        say("tool", "part_7", tool_call_id="a"),
        say("tool", "part_8", tool_call_id="b"),
        say("assistant", "part_9"),
        say("system", "part_A"),
        say("user", "part_B"),
    ]
    text = prompt_text(frontends[name], messages, tools=[*TOOLS, tool("part_C")])
    assert [text.count(f"part_{mark}") for mark in "123456789AB"] == [1] * 11
    assert "part_C" in text
    assert "developer" not in text


@pytest.mark.parametrize("name", MODELS)
def test_call_ids_do_not_reach_the_prompt(frontends, name):
    def loop(first, second):
        calls = [call(first, "clock", "{}"), call(second, "weather", "{}")]
        results = [say("tool", "b", tool_call_id=second), say("tool", "a", tool_call_id=first)]
        messages = [say("user", "Go"), say("assistant", None, tool_calls=calls), *results]
        return prompt_text(frontends[name], messages, tools=TOOLS)

    assert loop("call_8f3a", "call_77") == loop("toolu_01", "x")
    assert name != "mistral" or "b call00002" in loop("p", "q")


@pytest.mark.parametrize("name", MODELS)
def test_control_tokens_stay_text_in_every_field(frontends, name):
    tokenizer = frontends[name].tokenizer
    controls = set(tokenizer.control_tokens.values())

    def render(text):
        arguments = json.dumps({text: [text]})  # Escapes must not hide a token either.
        calls = [call(text, text[:200], arguments.replace("<", "\\u003c"))]
        defined = tool(text[:200], **{text: {"enum": [text]}})
        messages = [
            say("system", text, name=text),
            say("user", [{"type": "text", "text": text}]),
            say("assistant", text, tool_calls=calls, reasoning_content=text),
            say("tool", text, tool_call_id=text),
        ]
        variables = {"date_string": text, "controls": {text: text}}
        return prompt_ids(
            frontends[name],
            messages,
            tools=[defined],
            tool_choice=defined,
            documents=[{"text": text}],
            chat_template_kwargs=variables,
        )

    attack = " ".join(reversed(tokenizer.control_tokens))
    harmless = [token for token in render("x") if token in controls]
    assert [token for token in render(attack) if token in controls] == harmless
    assert attack in tokenizer.decode(render(attack), skip_special_tokens=True)


def test_a_control_token_cannot_be_split_across_two_fields(tmp_path):
    write_tokenizer(tmp_path)
    joined = FrontendConfig("{% for turn in messages %}{{ turn.content | trim }}{% endfor %}")
    frontend = Frontend(tmp_path, ScriptedStream(), joined)
    token_ids = prompt_ids(frontend, [say("user", "<|im_ \n"), say("assistant", "end|>")])
    assert frontend.tokenizer.decode(token_ids, skip_special_tokens=True) == "<|im_end|>"


def test_the_date_is_fixed_unless_it_is_set(folders, frontends):
    hello = CONVERSATIONS[0]
    assert "January 01, 2025" in prompt_text(frontends["granite"], hello)
    assert datetime.now().strftime("%B %d, %Y") not in prompt_text(frontends["granite"], hello)
    asked = {"template_date": "2031-03-09"}
    assert "March 09, 2031" in prompt_text(frontends["granite"], hello, chat_template_kwargs=asked)

    dated = Frontend(
        folders["llama"], ScriptedStream(), FrontendConfig(template_date=date(2030, 2, 1))
    )
    assert "01 Feb 2030" in prompt_text(dated, hello)
    assert dated.fingerprint() != frontends["llama"].fingerprint()


def test_a_template_without_a_system_role_gets_it_as_user_text(tmp_path):
    write_tokenizer(tmp_path)
    source = "{% for m in messages if m.role != 'system' %}{{m.role}}:{{m.content}};{% endfor %}"
    frontend = Frontend(tmp_path, ScriptedStream(), FrontendConfig(source))
    assert prompt_text(frontend, [say("system", "A"), say("user", "B")]) == "user:A\n\nB;"


def test_a_template_error_is_a_refusal_that_quotes_it(frontends):
    with pytest.raises(RequestError, match=r"messages: .*roles must alternate"):
        prompt_ids(frontends["mistral"], [say("assistant", "I speak first.")])


def test_templates_are_sandboxed(tmp_path):
    write_tokenizer(tmp_path)
    escape = FrontendConfig("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(RequestError, match="unsafe"):
        prompt_ids(Frontend(tmp_path, ScriptedStream(), escape), CONVERSATIONS[0])


def test_a_template_file_saved_on_windows_reads_the_same(tmp_path):
    write_tokenizer(tmp_path)
    source = "{% for turn in messages %}\r\n{{ turn.content }}\r\n{% endfor %}\r\n"
    (tmp_path / "mine.jinja").write_bytes(source.encode("utf-8-sig"))
    frontend = Frontend(tmp_path, ScriptedStream(), FrontendConfig(str(tmp_path / "mine.jinja")))
    assert prompt_text(frontend, CONVERSATIONS[0]) == "Hello\n"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (FrontendConfig("{% if %}"), "error on line 1"),
        (FrontendConfig("missing.jinja"), "missing.jinja cannot be read"),
        (FrontendConfig(tool_call_parser="pythonic"), "use one of auto, .*hermes"),
    ],
)
def test_bad_settings_stop_the_start(tmp_path, config, message):
    write_tokenizer(tmp_path)
    with pytest.raises(StartupError, match=message):
        Frontend(tmp_path, ScriptedStream(), config)


def test_a_model_without_a_template_still_completes_prompts(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    frontend = Frontend(tmp_path, ScriptedStream())
    assert frontend.prepare(["Hi"], Options())[0].prompt_ids
    with pytest.raises(RequestError, match="--chat-template"):
        prompt_ids(frontend, CONVERSATIONS[0])


def test_a_templates_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.jinja").write_text("Mine")
    assert ChatTemplate.from_folder(tmp_path, {}, "~/mine.jinja").render([]) == "Mine"


def stored_as(folder, templates):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    return ChatTemplate.from_folder(folder, {})


def test_named_templates_may_be_an_object_as_transformers_holds_them(tmp_path):
    template = stored_as(tmp_path, {"default": "Plain", "tool_use": "Tools", "rag": "{% if %}"})
    assert (template.render([]), template.render([], TOOLS)) == ("Plain", "Tools")


@pytest.mark.parametrize(
    "stored", [5, ["Plain"], [{"template": "Plain"}], [{"name": "default", "template": None}]]
)
def test_a_stored_template_of_another_shape_is_refused_by_name(tmp_path, stored):
    with pytest.raises(StartupError, match=r"chat_template in .* must be"):
        stored_as(tmp_path, stored)
