"""A state or a window dies with its worker, and the next worker's prefill rebuilds the same one."""

import json

import httpx
import pytest

from benchmarks.shapes import write_shape
from tests.support import gpu, mesh
from tests.support.checkpoints import write_checkpoint, write_tokenizer
from tests.support.fp8 import quantize_checkpoint
from tests.support.saved import save_qwen3_5

OUTPUT_TOKENS = "replique_worker_output_tokens_total"
SLOW = pytest.mark.slow


def streamed(gateway, tokens, after_some=lambda: None):
    body = {"model": gateway.model, "prompt": list(range(3, 110)), "max_tokens": tokens, "seed": 1}
    body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True, "stream": True}
    reply, disturbed = [], False
    with httpx.stream("POST", f"{gateway.url}/v1/completions", json=body, timeout=600) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                (choice,) = json.loads(line[6:])["choices"]
                logprobs = (choice["logprobs"] or {}).get("token_logprobs", [])
                reply += zip(choice["token_ids"] or [], logprobs, strict=True)
            if len(reply) > 20 and not disturbed:
                disturbed = True
                after_some()
    assert len(reply) == tokens
    return reply


def check_failover(folder, tokens, *flags):
    with (
        mesh.start_worker(folder, (), *flags, wait=False) as worker,
        mesh.start_gateway(folder, worker, "--failover-timeout", mesh.START_SECONDS) as gateway,
    ):
        expected = streamed(mesh.wait_until_healthy(gateway), tokens)
        assert streamed(gateway, tokens, worker.restart) == expected
        assert 0 < worker.metric(OUTPUT_TOKENS) < tokens


def test_a_worker_killed_in_mid_stream_changes_no_bit(tmp_path):
    floats = save_qwen3_5(tmp_path / "floats", experts=True)
    check_failover(quantize_checkpoint(floats, tmp_path / "fp8"), 800, *mesh.LIGHT)


@SLOW
def test_a_killed_worker_of_a_dense_model_changes_no_bit(tmp_path):
    check_failover(save_qwen3_5(tmp_path), 800, *mesh.LIGHT)


@SLOW
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_windows_are_rebuilt_in_a_cache_shorter_than_the_reply(tmp_path, cache):
    folder = write_checkpoint(tmp_path, "mistral", sliding_window=41)
    flags = ("--kv-cache-tokens", 384, "--kv-cache-dtype", cache)
    check_failover(folder, 800, "--device", "cpu", "--threads", 1, *flags)


@pytest.mark.parametrize(
    ("shape", "fp8", "layers"),
    [
        pytest.param("qwen3.5-9b", False, 4, marks=pytest.mark.gpu(gib=13)),
        pytest.param("qwen3.5-35b-a3b", True, 4, marks=pytest.mark.gpu(gib=13)),
        pytest.param("qwen3.5-35b-a3b", True, None, marks=[pytest.mark.gpu(gib=38), SLOW]),
        pytest.param("qwen3.5-9b", False, None, marks=[pytest.mark.gpu(gib=24), SLOW]),
    ],
)
def test_a_gpu_worker_killed_in_mid_stream_changes_no_bit(tmp_path, shape, fp8, layers):
    write_tokenizer(write_shape(shape, tmp_path, layers=layers, fp8=fp8))
    sizes = ("--max-model-len", 2048, "--kv-cache-tokens", 16384, "--max-num-seqs", 4)
    flags = ("--load-format", "dummy", "--max-num-batched-tokens", 2048, *sizes, *gpu.flags())
    # The reply must outlast the kill, and a few layers are quick.
    check_failover(tmp_path, 1500 if layers else 300, *flags)
