"""`--config FILE` gives what the same flags would."""

import pytest

from replique.engine.keywords import read_keywords
from replique.errors import StartupError
from tests.support.commands import parse, refusal

SAMPLE = """\
# Ours, in both styles.
model: org/m
port: 9000
tensor_parallel_size: 2
max-model-len: 8K
revision: 0123
served-model-name: [3.10, café]
enforce-eager: true
enable-prefix-caching: false
disable-speculation: false
quantization: null
hf-overrides: {rope_scaling: {factor: 4.0}, rope_theta: 1e6}
attention-config:
  backend: FLASHINFER
"""
SAME_FLAGS = (
    "org/m --port 9000 -tp 2 --max-model-len 8192 --revision 0123 --served-model-name 3.10 café "
    "--enforce-eager --no-enable-prefix-caching --attention-backend flashinfer "
    "--hf-overrides.rope_scaling.factor 4.0 --hf-overrides.rope_theta 1000000.0"
)


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "serve.yaml"
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_file_means_what_its_flags_do(write, encoding, newline):
    path = write(SAMPLE.replace("\n", newline), encoding)
    assert parse(f"--config {path}") == parse(SAME_FLAGS)


def test_command_line_replaces_the_files_flags_wherever_it_stands(write):
    path = write(SAMPLE + "kv-cache-dtype: fp8\n")
    given = "other --tp-size 4 --served-model-name x --no-enforce-eager --kv-cache-dtype auto"
    arguments = parse(f"{given} --config={path}")
    assert arguments == parse(f"--config {path} {given}")
    assert (arguments.model, arguments.tp_size, arguments.port) == ("other", 4, 9000)
    assert (arguments.served_model_name, arguments.cuda_graphs) == (["x"], True)


def test_local_model_reads_a_servers_file(write):
    path = write(SAMPLE)
    settings = read_keywords({"config": path, "tp_size": 4})
    assert (settings.model, settings.tp_size, settings.max_model_len) == ("org/m", 4, 8192)
    assert parse(f"other in out --config {path}", "batch").max_model_len == 8192
    with pytest.raises(StartupError, match=r"serve\.yaml: pp_size='2' .* split by tp_size"):
        read_keywords({"config": write("model: m\npp_size: 2")})


def test_flag_with_no_effect_names_the_file(write, capsys):
    path = write("compilation-config:\n  mode: 3\n")
    assert parse(f"m --config {path}") == parse("m")
    assert f"{path}: compilation-config has no effect" in capsys.readouterr().err


def test_empty_file_sets_nothing(write):
    for text in ("# Nothing yet.", "---\n"):
        assert parse(f"m --config {write(text)}") == parse("m")


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("max_model_len: 8_192", "--max-model-len 8192"),
        ("api-key: [secret]", "--api-key secret"),
        ("hf-overrides.a.b: 4.0\nhf-overrides.c: 8", "--hf-overrides.a.b 4.0 --hf-overrides.c 8"),
        ("hf-overrides: {day: 2025-01-31}", "--hf-overrides.day 2025-01-31"),
    ],
)
def test_values_keep_their_types(write, text, flags):
    assert parse(f"m --config {write(text)}") == parse(f"m {flags}")


def test_second_api_key_is_refused_and_not_shown(write, capsys):
    for flags in ("--api-key first second", f"--config {write('api-key: [first, second]')}"):
        sentence = refusal(f"m {flags}", capsys)
        assert "api-key takes one" in sentence
        assert "second" not in sentence.rpartition(".yaml")[2]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max-modle-len: 5", "did you mean max-model-len?"),
        ("port: many", "port must be a port"),
        ("port: 1\nport: 2", "disagree"),
        ("tp: 1\ntensor-parallel-size: 2", "disagree"),
        ("enforce-eager: maybe", "must be True or False"),
        ("revision: [a, b]", "revision takes one word or number"),
        ("chat-template: no", "chat-template takes one word or number"),
        ("served-model-name: no", "takes words or numbers, got a bool"),
        ("served-model-name:\n- a\n-", "got an empty entry"),
        ("omni: true", "not supported"),
        ("config: other.yaml", "cannot name another"),
        ("port: 1\n\tdtype: half", "line 2 is not valid YAML"),
        ("port: 1\n---\nport: 2", "line 2 is not valid YAML"),
        ("hf-overrides: !!python/name:os.getcwd {}", "line 1 is not valid YAML"),
        ("--port 9000", "not a mapping"),
    ],
)
def test_mistake_names_the_file_and_the_cause(write, text, words, capsys):
    sentence = refusal(f"m --config {write(text)}", capsys)
    assert "serve.yaml: " in sentence
    assert words in sentence


def test_unreadable_file_is_named(write, tmp_path, capsys):
    assert "save it as UTF-8" in refusal(f"--config {write(SAMPLE, 'latin-1')}", capsys)
    assert "No such file" in refusal(f"--config {tmp_path}/absent.yaml", capsys)
