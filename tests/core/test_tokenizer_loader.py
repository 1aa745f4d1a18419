"""Prompts against transformers', for the ways in which people save a tokenizer's files."""

import json
import shutil

import pytest

from replique.core.vocabulary import Vocabulary
from replique.errors import StartupError
from replique.frontend import Chat, Frontend
from replique.runtime.hub import resolve_model
from replique.text.template import DEFAULT_DATE
from replique.text.tokenizer import Tokenizer
from tests.support.mesh import environment
from tests.support.offline import finish, start_script
from tests.support.scripted import ScriptedStream
from tests.support.templates import GRANITE_MODEL, say, write_family

CONFIG, SPECIALS = "tokenizer_config.json", "special_tokens_map.json"
TEXTS = [
    "",
    "Hello there",
    " a  12345\n\n 3.14 don't e\u0301 🦉\t",
    "<new> a<new>b <NEW>  <new>\n",
    "<s>a</s> b <|im_start|>c<|im_end|> <|endoftext|>d",
]


def added(**flags):
    return {"added_tokens_decoder": {"9999": {"content": "<new>", "special": False, **flags}}}


VARIANTS = {
    "as it is": {},
    "a token in the config alone": {CONFIG: added()},
    "a special token in the config alone": {CONFIG: added(special=True)},
    "a token that takes its spaces": {CONFIG: added(lstrip=True, rstrip=True, normalized=False)},
    "a token in added_tokens.json": {"added_tokens.json": {"<new>": 9999}},
    "additional special tokens": {CONFIG: {"additional_special_tokens": ["<new>"]}},
    "a new pad token": {SPECIALS: {"pad_token": {"content": "<new>"}}},
    "two start tokens": {CONFIG: {"bos_token": "<s>"}, SPECIALS: {"bos_token": "<new>"}},
    "add_bos_token": {CONFIG: {"add_bos_token": True, "add_eos_token": True}},
    "add_prefix_space": {CONFIG: {"add_prefix_space": True}},
    "no add_prefix_space": {CONFIG: {"add_prefix_space": False}},
    "legacy": {CONFIG: {"legacy": True}},
    "split_special_tokens": {CONFIG: {"split_special_tokens": True}},
    "no class": {CONFIG: {"tokenizer_class": None}},
    "an unknown class": {CONFIG: {"tokenizer_class": "NewTokenizer"}},
}
CLASSES = [
    ("qwen", "PreTrainedTokenizerFast", "llama"),
    ("qwen", "GPT2Tokenizer", "gpt2"),
    ("qwen", "Qwen2Tokenizer", "qwen2"),
    ("mistral", "PreTrainedTokenizerFast", "mistral"),
    ("mistral", "LlamaTokenizer", "llama"),
]
DOWNLOADED = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    GRANITE_MODEL,
]


def update(folder, files):
    for name, changes in files.items():
        path = folder / name
        stored = json.loads(path.read_bytes()) if path.exists() else {}
        if tokens := changes.get("added_tokens_decoder"):
            changes = {"added_tokens_decoder": stored.get("added_tokens_decoder", {}) | tokens}
        path.write_text(json.dumps(stored | changes))
    return folder


def assert_prompts_equal_transformers(folder):
    from transformers import AutoTokenizer

    theirs, frontend = AutoTokenizer.from_pretrained(folder), Frontend(folder, ScriptedStream())
    ours = frontend.tokenizer
    for text in TEXTS:
        for special in (True, False):
            expected = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special) == expected, text
    # The user's text has `<new>` unless it is a control token, which would stay text.
    texts = TEXTS[1:3] if "<new>" in ours.control_tokens else TEXTS[1:4]
    messages = [say("user", "".join(texts))]
    prompt = frontend.render_chat(Chat.parse({"messages": messages})).prompt
    assert ours.encode_escaped(prompt) == theirs.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, strftime_now=DEFAULT_DATE.strftime
    )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("family", "kind", "model_type"), CLASSES)
def test_prompts_equal_transformers(tmp_path, family, kind, model_type, variant):
    files = {CONFIG: {"tokenizer_class": kind}, "config.json": {"model_type": model_type}}
    update(write_family(tmp_path, family), files)
    assert_prompts_equal_transformers(update(tmp_path, VARIANTS[variant]))


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("model", DOWNLOADED)
def test_prompts_of_real_models_equal_transformers(tmp_path, model, variant):
    for path in resolve_model(model, weights=False).iterdir():
        if path.suffix in (".json", ".jinja"):
            shutil.copyfile(path, tmp_path / path.name)
    assert_prompts_equal_transformers(update(tmp_path, VARIANTS[variant]))


@pytest.mark.parametrize(("special", "text"), [(False, b"<new>"), (True, b"")])
def test_masks_and_output_know_a_token_that_only_the_config_adds(tmp_path, special, text):
    tokenizer = Tokenizer(update(write_family(tmp_path, "qwen"), {CONFIG: added(special=special)}))
    (token,) = tokenizer.encode("<new>")
    assert Vocabulary.from_folder(tmp_path).tokens[token] == tokenizer.decode_token(token) == text


@pytest.mark.parametrize(
    "changes",
    [
        {"tokenizer_class": "LlamaTokenizerFast"},
        {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}},
    ],
    ids=["a SentencePiece class for byte-level tokens", "the model's own code"],
)
def test_tokenizer_json_decides_where_its_class_cannot(tmp_path, changes):
    expected = Tokenizer(write_family(tmp_path, "qwen")).encode(TEXTS[2])
    assert Tokenizer(update(tmp_path, {CONFIG: changes})).encode(TEXTS[2]) == expected


def test_a_bom_or_the_folders_name_changes_nothing(tmp_path):
    (tmp_path / "clean").mkdir()
    clean = write_family(tmp_path / "clean", "qwen")
    marked = shutil.copytree(clean, tmp_path / "marked")
    for path in marked.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    assert Tokenizer(marked).digest == Tokenizer(clean).digest


def test_a_config_that_transformers_refuses_stops_the_start(tmp_path):
    update(write_family(tmp_path, "qwen"), {CONFIG: {"bos_token": 5}})
    with pytest.raises(StartupError, match=r"bos_token.*tokenizer_config\.json"):
        Tokenizer(tmp_path)


def test_a_process_without_torch_gets_the_same_tokenizer_and_stays_without(tmp_path):
    import torch  # noqa: F401 (with it, this process loads the tokenizer itself)

    folder = update(write_family(tmp_path, "qwen"), {CONFIG: added(special=True)})
    script = """
        import pathlib, sys
        from replique.text.tokenizer import Tokenizer
        digest = Tokenizer(pathlib.Path(sys.argv[1])).digest
        print(digest, {"torch", "transformers"} & {*sys.modules})
    """
    output = finish(start_script(tmp_path, script, str(folder), env=environment()))
    assert output.split() == [Tokenizer(folder).digest, "set()"]
