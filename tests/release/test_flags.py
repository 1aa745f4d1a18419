"""Every command's flags, with their aliases, defaults and environment variables.

Whole command lines are compared by what they parse to, so the settings' own names may change.
"""

from typing import NamedTuple
from unittest import mock

import pytest

from replique.cli import main


class Flag(NamedTuple):
    names: str
    values: str = ""
    """Values that each change the settings. A switch has none."""
    default: str | None = None
    """None if it is unset, or chosen at start-up."""
    variable: str = ""


API_KEY = Flag("--api-key", "key", variable="REPLIQUE_API_KEY")
REVISION = Flag("--revision", "v2")
TLS_CA = Flag("--rpc-tls-ca", "ca.pem")
TEXT = [
    Flag("--chat-template", "chat.jinja {{messages}}"),
    Flag("--tool-call-parser", "hermes qwen qwen25 llama3_json llama3 mistral granite"),
    Flag("--template-date", "2026-02-03"),
    Flag("--sampling-defaults --generation-config", "openai vllm", "model"),
]
GATEWAY = [
    *TEXT,
    API_KEY,
    REVISION,
    Flag("--host", "localhost", "127.0.0.1"),
    Flag("--port", "0 30000", "8000"),
    Flag("--served-model-name", "name"),
    Flag("--enable-prompt-tokens-details --enable-cache-report"),
    Flag("--allowed-origins", "* https://app.example"),
    Flag("--max-body-bytes", "1M", "16M"),
    Flag("--max-concurrent-requests", "7", "4096"),
    Flag("--client-timeout", "7", "60"),
    Flag("--max-failovers", "0", "2"),
    Flag("--failover-timeout", "7", "5"),
    Flag("--worker-timeout", "7", "10"),
    Flag("--load-factor", "1.5", "1.25"),
]
MODEL = [
    REVISION,
    Flag("--dtype", "bfloat16 float16 float32", "auto"),
    Flag("--load-format", "dummy", "auto"),
    Flag("--device", "cpu cuda", "auto"),
    Flag("--attention-backend", "triton flashinfer", "auto"),
    Flag("--quantization -q", "gptq awq gptq_marlin"),
    Flag("--tp-size --tensor-parallel-size --tp -tp", "2", "1"),
    Flag("--disable-tma"),
    Flag("--share-gpu"),
    Flag("--threads", "3"),
    Flag("--max-model-len --context-length", "8192"),
    Flag("--max-num-seqs --max-running-requests", "7", "256"),
    Flag("--max-num-batched-tokens --chunked-prefill-size", "512", "-1"),
    Flag("--gpu-memory-utilization --mem-fraction-static", "0.5", "0.9"),
    Flag("--kv-cache-tokens --max-total-tokens", "8k"),
    Flag("--no-enable-prefix-caching --disable-radix-cache"),
    Flag("--enforce-eager --disable-cuda-graph"),
    Flag("--disable-overlap-schedule --no-async-scheduling"),
    Flag("--enable-overlap-schedule --async-scheduling"),
    Flag("--disable-speculation"),
    Flag("--disable-disk-cache --disable-outlines-disk-cache"),
]
WORKER = [
    *MODEL,
    Flag("--max-queued-requests", "7", "4096"),
    Flag("--stall-timeout --watchdog-timeout", "7", "60"),
]
GRAMMAR_LIMITS = [
    Flag("--grammar-source-bytes", "7", "2M"),
    Flag("--grammar-depth", "7", "100"),
    Flag("--grammar-alternatives", "7", "1024"),
    Flag("--grammar-compile-work", "7", "120000"),
    Flag("--grammar-mask-work", "7", "120000"),
    Flag("--grammar-state-bytes", "7", "16M"),
    Flag("--grammar-cache-bytes", "7", "256M"),
]
POD = [
    *GRAMMAR_LIMITS,
    Flag("--redis-url", "redis://127.0.0.1:6379", variable="REPLIQUE_REDIS_URL"),
    Flag("--redis-ttl", "7", "86400"),
    Flag("--grammar-max-sessions", "7", "65536"),
    Flag("--grammar-max-vocabularies", "7", "8"),
]
SERVICE = [
    Flag("--log-level --uvicorn-log-level", "debug warning error", "info"),
    Flag("--log-format", "json", "text"),
    Flag("--drain-timeout", "7", "30"),
    Flag("--rpc-secret", "secret", variable="REPLIQUE_RPC_SECRET"),
]
RPC_SERVER = [
    Flag("--metrics-listen", "127.0.0.1:9090"),
    Flag("--rpc-tls-cert", "cert.pem"),
    Flag("--rpc-tls-key", "key.pem"),
]
ADDRESSES = "127.0.0.1:9000 127.0.0.1:9000,localhost:9001"
COMMANDS = {
    "serve MODEL": [
        *(*GATEWAY, *WORKER, *POD, *SERVICE),
        Flag("--worker-metrics-listen", "127.0.0.1:9090"),
        Flag("--grammar-metrics-listen", "127.0.0.1:9091"),
        Flag("--grammar-pods", "3"),
    ],
    "gateway MODEL": [*GATEWAY, *SERVICE, TLS_CA, Flag("--workers", ADDRESSES, "127.0.0.1:50051")],
    "worker MODEL": [
        *(*WORKER, *SERVICE, *RPC_SERVER, TLS_CA),
        Flag("--listen", "127.0.0.1:9000", "127.0.0.1:50051"),
        Flag("--grammar", ADDRESSES),
    ],
    "grammar": [*POD, *SERVICE, *RPC_SERVER, Flag("--listen", "127.0.0.1:9001", "127.0.0.1:50052")],
    "health TARGET": [TLS_CA, Flag("--timeout", "7", "5")],
    "check URL": [
        API_KEY,
        Flag("--model", "name"),
        Flag("--requests", "7", "100"),
        Flag("--concurrency", "7", "8"),
        Flag("--max-tokens", "7", "64"),
        Flag("--timeout", "7", "600"),
    ],
    "batch MODEL IN OUT": [
        *(*MODEL, *TEXT, *GRAMMAR_LIMITS),
        Flag("--shard", "0/4 191/192"),
        Flag("--seed", "7", "0"),
    ],
    "verify RECORDS": [
        *(*MODEL, *TEXT, *GRAMMAR_LIMITS, API_KEY),
        Flag("--model --model-path", "MODEL"),
        Flag("--url", "http://127.0.0.1:8000"),
        Flag("--json"),
        Flag("--concurrency", "7", "16"),
        Flag("--timeout", "7", "600"),
    ],
}
SAME_SETTINGS = [
    ("--model MODEL", "MODEL"),
    ("--model-path MODEL", "MODEL"),
    ("MODEL --max_model_len 8k", "MODEL --max-model-len=8000"),
    ("MODEL --max-model-len 8K", "MODEL --max-model-len 8192"),
    ("MODEL --enable-prefix-caching", "MODEL"),
    ("MODEL --no-enforce-eager", "MODEL"),
    ("MODEL --disable-radix-cache --enable-prefix-caching", "MODEL"),
    ("MODEL --enforce-eager --no-enforce-eager", "MODEL"),
    ("MODEL --no-async-scheduling --async-scheduling", "MODEL --async-scheduling"),
]
OTHER_SERVERS_FLAGS = [
    "--enable-deterministic-inference",
    "--sampling-backend pytorch",
    "--seed 1",
    "--random-seed 1",
    "--trust-remote-code",
    "--enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--enable-metrics",
    "--grammar-backend xgrammar",
    "--guided-decoding-backend outlines",
    "--block-size 16",
    "--page-size 1",
    "--swap-space 4",
    "--schedule-policy lpm",
]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for flag in COMMANDS["serve MODEL"]:
        monkeypatch.delenv(flag.variable, raising=False)


def parse(line):
    """The settings that a command would run with. It does not run."""
    words = line.split()
    with mock.patch(f"replique.cli.{words[0]}.run", return_value=0) as run:
        assert main(words) == 0
    return vars(run.call_args.args[0])


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_and_their_aliases_change_the_same_settings(command):
    defaults = parse(command)
    for flag in COMMANDS[command]:
        for value in flag.values.split() or [""]:
            first, *others = (parse(f"{command} {name} {value}") for name in flag.names.split())
            assert first != defaults, flag
            assert all(other == first for other in others), flag


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_keep_their_defaults(command):
    defaults = parse(command)
    for flag in COMMANDS[command]:
        name = flag.names.split()[0]
        if flag.default is not None:
            assert parse(f"{command} {name} {flag.default}") == defaults, flag
        elif flag.values:
            given = parse(f"{command} {name} {flag.values.split()[0]}")
            assert not any(defaults[key] for key in given if given[key] != defaults[key]), flag


def test_variables_stand_for_their_flags():
    for command, flags in COMMANDS.items():
        for flag in (flag for flag in flags if flag.variable):
            expected = parse(f"{command} {flag.names} {flag.values}")
            with mock.patch.dict("os.environ", {flag.variable: flag.values}):
                assert parse(command) == expected, (command, flag)


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_other_ways_to_write_a_setting(command):
    for first, second in SAME_SETTINGS:
        assert parse(f"{command} {first}") == parse(f"{command} {second}"), first
    assert parse(f"{command} MODEL --async-scheduling") != parse(
        f"{command} MODEL --no-async-scheduling"
    )


def test_flags_of_vllm_and_sglang_that_mean_nothing_here_are_accepted():
    assert parse(" ".join(["serve MODEL", *OTHER_SERVERS_FLAGS]))


@pytest.mark.parametrize("mistake", ["--max-model-length 8", "--port many"])
def test_a_mistake_in_the_flags_exits_with_2(mistake):
    with pytest.raises(SystemExit) as exit:
        parse(f"serve MODEL {mistake}")
    assert exit.value.code == 2
