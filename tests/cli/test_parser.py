"""Command lines as vLLM's and SGLang's users already have them."""

import dataclasses
import re
import subprocess
import sys

import pytest

from replique.cli import COMMANDS, main, serve
from replique.grammar_service.compiler.limits import Limits
from replique.inference.config import WorkerConfig
from replique.settings.flags import build, command_line, secret_variables
from replique.settings.model import ENGINE_FLAGS, MODEL_FLAGS, limits
from tests.support.commands import parse, parser_of, refusal
from tests.support.mesh import REPO, environment

VLLM = (
    "org/m --dtype half --max-model-len 4K --tensor-parallel-size 2 --quantization gptq "
    "--gpu-memory-utilization 0.5 --max-num-seqs 9 --max-num-batched-tokens 512 --revision v_1 "
    "--no-enable-prefix-caching --enforce-eager --no-async-scheduling"
)
SGLANG = (
    "--model-path org/m --dtype float16 --context-length 4096 --tp-size 2 --quantization gptq "
    "--mem-fraction-static=0.5 --max-running-requests 9 --chunked-prefill-size 512 --revision=v_1 "
    "--disable-radix-cache --disable-cuda-graph --disable-overlap-schedule"
)


@pytest.mark.parametrize("command", ["serve", "worker"])
@pytest.mark.parametrize("line", [VLLM, SGLANG, re.sub(r"(?<=\w)-(?=\w)", "_", SGLANG)])
def test_both_dialects_make_one_config(line, command):
    assert build(WorkerConfig, parse(line, command)) == WorkerConfig(
        "org/m",
        revision="v_1",
        dtype="float16",
        quantization="gptq",
        tp_size=2,
        max_model_len=4096,
        max_num_seqs=9,
        max_num_batched_tokens=512,
        max_queued_requests=4096,
        memory_fraction=0.5,
        prefix_cache=False,
        cuda_graphs=False,
        overlap=False,
    )


@pytest.mark.parametrize(
    "line",
    [
        "--lora-modules a=x/y=1 b --max-loras 3",
        """--lora-modules '{"name": "a", "path": "x/y=1", "base_model_name": "m"}' """
        "--lora-modules b --max-loras 3",
        """--lora-paths '{"lora_name": "a", "lora_path": "x/y=1", "pinned": true}' b """
        "--max-loras-per-batch 3",
    ],
)
def test_adapters_are_named_in_either_dialect(line):
    config = build(WorkerConfig, parse(f"m --enable-lora {line}"))
    assert (config.lora_modules, config.max_loras) == ({"a": "x/y=1", "b": "b"}, 3)


def test_every_worker_setting_and_grammar_limit_has_a_flag():
    settings = {flag.dest for flag in (*MODEL_FLAGS, *ENGINE_FLAGS)}
    assert {field.name for field in dataclasses.fields(WorkerConfig)} - settings == {"model"}
    names = [field.name for field in dataclasses.fields(Limits)]
    line = " ".join(f"--grammar_{name} 7" for name in names)
    assert limits(parse(line, "grammar")) == Limits(**dict.fromkeys(names, 7))


def test_serve_hands_each_service_its_settings_and_keeps_secrets_off_the_command_line():
    arguments = parse(
        f"{VLLM} --served-model-name a b --template-date 2030-01-02 --api-key hunter2 "
        "--redis-url redis://:hunter2@127.0.0.1:1 --grammar-max-sessions 5 --max-failovers 0 "
        "--tokenizer org/t --download-dir d --hf-overrides.a.b 1 --lora-modules name=a path=b"
    )
    for name, flags in serve.FLAGS_BY_SERVICE.items():
        words = command_line(flags, arguments)
        assert "hunter2" not in " ".join(words)
        received = parser_of(name).parse([*words, *(["m"] if name != "grammar" else [])])
        for flag in flags:
            given = secret_variables(flags, arguments).get(flag.variable)
            assert (given or getattr(received, flag.dest)) == getattr(arguments, flag.dest)


def test_secrets_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("REPLIQUE_API_KEY", "from-environment")
    assert parse("m").api_key == "from-environment"
    assert parse("m --api-key given").api_key == "given"


def test_flags_that_mean_nothing_here_get_one_line_each(capsys):
    flags = ["--trust-remote-code", "--enable-deterministic-inference", "--enable-auto-tool-choice"]
    arguments = parse(f"{' '.join(flags)} m --sampling_backend pytorch --pp-size 1")
    lines = capsys.readouterr().err.splitlines()
    assert sorted(line.split()[2] for line in lines) == sorted(
        [*flags, "--sampling_backend", "--pp-size"]
    )
    assert arguments == parse("m")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --max-modle-len 5", "did you mean --max-model-len?"),
        ("m --trust_remote", "did you mean --trust-remote-code?"),
        ("m --zzz", "--help"),
        ("m --lora-modules a=x a=y", "has 'a' twice"),
        ("m --lora-modules a=", "NAME=PATH"),
        ("m --pipeline-parallel-size 2", "not supported"),
        ("m --kv-cache-dtype fp8_e5m2", "fp8_e5m2 is not supported"),
        ("m --quantization-param-path scales.json", "store them there as k_scale"),
        ("m --calculate-kv-scales", "--calculate-kv-scales is not supported"),
        ("m --dtype int3", "--dtype must be one of"),
        ("m --tp 0", "at least 1"),
        ("m --port 70000", "--port"),
        ("m --gpu-memory-utilization 90", "between"),
        ("m --drain-timeout nan", "--drain-timeout"),
        ("m --template-date today", "YYYY-MM-DD"),
        ("m --hf-overrides [1]", "must be a JSON object"),
        ("m --port", "--port needs a value"),
        ("m --dtype.x half", "--dtype.x takes one word"),
        ("m other", "unrecognized arguments: other"),
        ("m --model other", "one model"),
        ("", "one model"),
    ],
)
def test_mistake_gets_one_sentence(line, words, capsys):
    assert words in refusal(line, capsys)


def test_misspelt_command_gets_a_suggestion(capsys):
    assert main(["sevre", "m"]) == 2
    assert "did you mean serve?" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    script = f"""
import contextlib, sys
from replique.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print({{"torch", "numba", "transformers", "grpc"}} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True)
    assert output.count("usage: replique") == len(COMMANDS)
    assert output.splitlines()[-1] == "set()"


def test_docs_name_every_flag_of_the_services_and_no_other():
    flag = r"(?<![\w-])--[a-z][a-z-]*"
    commands = ("serve", "gateway", "worker", "grammar", "check", "health")
    helps = "".join(parser_of(command).format_help() for command in commands)
    real = set(re.findall(flag, "".join(re.findall(r"^  -.*?(?:  |\n)", helps, re.MULTILINE))))
    assert set(re.findall(flag, (REPO / "docs" / "cli.md").read_text())) == real - {"--help"}
