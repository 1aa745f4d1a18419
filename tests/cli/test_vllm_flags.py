"""Every flag that the `vllm serve` lines of vllm-project/recipes (8959cf6) use, and its fate."""

import shlex

import pytest

from tests.support.commands import parser_of

# Each changes a setting. The values are our own.
HONOURED = """
--async-scheduling | --attention-backend TRITON_ATTN | --attention-config.backend FLASHINFER
--chat-template t.jinja | --dtype bfloat16 | --enforce-eager | --generation-config vllm
--gpu-memory-utilization 0.8 | --host localhost | --load-format fastsafetensors
--max-model-len 9000 | --max-num-batched-tokens 999 | --max-num-seqs 9 | --no-enable-prefix-caching
--port 9 | --quantization awq | --served-model-name a | --tensor-parallel 2
--tensor-parallel-size 2 | -tp 2 | --tool-call-parser hermes | --reasoning-parser qwen3
--hf-overrides '{"a": 1}' | --override-generation-config '{"top_k": 1}'
--default-chat-template-kwargs '{"a": 1}' | --default-chat-template-kwargs.thinking true
--default-chat-template-kwargs.reasoning_effort low | --runner pooling
--kv-cache-dtype fp8 | --kv-cache-dtype fp8_e4m3
"""
ALREADY_THE_DEFAULT = """
--enable-prefix-caching | --max-model-len auto | --generation-config auto | --kv-cache-dtype auto
"""
NO_EFFECT = """
--additional-config {} | --all2all-backend x | --allowed-local-media-path /data
--attention-backend ROCM_AITER_FA | --attention-backend FLASHMLA | --attention-config {}
--attention-config.indexer_kv_dtype fp8 | --attention-config.minimax_m3_msa_decode_backend x
--attention-config.use_fp4_indexer_cache True | --attention-config.use_trtllm_attention true
--block-size 32 | --chat-template-content-format string | --compilation-config '{"mode": 3}'
--compilation-config.pass_config.fuse_allreduce_rms true | -cc.pass_config.fuse_rope_kvcache True
-cc.use_inductor_graph_partition True | --data-parallel-address x | --data-parallel-hybrid-lb
--data-parallel-rank 0 | --data-parallel-rpc-port 9 | --dcp-comm-backend x | --disable-cascade-attn
--disable-chunked-mm-input | --disable-custom-all-reduce | --disable-hybrid-kv-cache-manager
--disable-log-requests | --distributed-executor-backend mp | --enable-auto-tool-choice
--enable-chunked-prefill | --enable-expert-parallel | --enable-flashinfer-autotune
--enable-sleep-mode
--enable-mamba-cache-stochastic-rounding | --guided-decoding-backend x
--kernel-config.enable_flashinfer_autotune False | --kv-cache-dtype bfloat16
--language-model-only | --limit-mm-per-prompt '{"image": 1}' | --limit-mm-per-prompt.image 1
--limit-mm-per-prompt.video 0 | --linear-backend x | --mamba-backend x | --mamba-cache-mode x
--mamba-cache-philox-rounds 3 | --mamba-ssm-cache-dtype float32 | --mamba-ssu-algorithm x
--master-addr x | --master-port 9 | --max-cudagraph-capture-size 32 | --media-io-kwargs {}
--mm-encoder-attn-backend x | --mm-encoder-tp-mode data | --mm-processor-cache-gb 0
--mm-processor-cache-type x | --mm-processor-kwargs {} | --moe-backend x | --node-rank 0
--no-disable-hybrid-kv-cache-manager | --no-enable-chunked-prefill | --no-enable-flashinfer-autotune
--optimization-level 2 | --pipeline-parallel-size 1 | --reasoning-config {} | --seed 7
--speculative-config '{"method": "ngram"}' | --speculative-config.prompt_lookup_max 2
--swap-space 2 | --tokenizer-mode auto | --trust-remote-code | --video-pruning-rate 0.2
"""
# By words of the way out that each is given.
REFUSED = {
    "vLLM-Omni": """
        --cfg-parallel-size 2 | --deploy-config x | --diffusion-attention-backend x
        --dlo-no-use-allgather | --dlo-resident-layers 2 | --enable-cpu-offload
        --enable-distributed-layerwise-offload | --hsdp-shard-size 2 | --init-timeout 9
        --model-class-name x | --no-async-chunk | --num-gpus 2 | --omni | --ring 2
        --stage-init-timeout 9 | --task-type x | --text-encoder-tp-size 2 | --ulysses-degree 2
        --use-hsdp | --usp 2 | --vae-parallel-mode x | --vae-patch-parallel-size 2
        --vae-use-tiling""",
    "its present server": "--diffusion-config {}",
    "--speculative-config": "--runner draft",
    "classify": "--task score",
    "replique gateway": """
        --data-parallel-size 2 | -dp 2 | --data-parallel-size-local 2 | --data-parallel-rank 1
        --data-parallel-start-rank 2 | --kv-transfer-config {}""",
    "--tp-size": """
        --cpu-offload-gb 9 | --decode-context-parallel-size 2 | -dcp 2 | --headless | --nnodes 2
        --node-rank 1 | --pipeline-parallel-size 2""",
    "transformers'": "--config-format mistral | --load-format mistral | --tokenizer-mode mistral",
    "n-gram": "--speculative-config.method eagle3 | --speculative-algorithm EAGLE3",
    "built in": """
        --reasoning-parser-plugin p.py | --tool-call-parser-plugin p.py | --tool-parser-plugin p.py
        --reasoning-config '{"reasoning_end_str": "x"}'""",
    "--kv-cache-tokens": "--kv-cache-memory-bytes 9",
    "quantised checkpoint": "--ignored-layers x",
    "logit_bias": "--logits-processors a b",
    "in the client": "--tool-server x",
}


@pytest.fixture(scope="module")
def parse():
    parser = parser_of("serve")
    return lambda line: parser.parse(shlex.split(f"org/m {line}"))


def each(listed):
    """Every flag, with dashes and with underscores."""
    for line in filter(None, map(str.strip, listed.replace("\n", "|").split("|"))):
        name = line.split()[0].partition(".")[0]
        yield line, name
        if name.startswith("--"):
            with_underscores = "--" + name[2:].replace("-", "_")
            yield line.replace(name, with_underscores, 1), with_underscores


def test_honoured_flag_changes_the_settings_in_silence(parse, capsys):
    for line, _ in each(HONOURED):
        assert parse(line) != parse(""), line
    for line, _ in each(ALREADY_THE_DEFAULT):
        assert parse(line) == parse(""), line
    assert not capsys.readouterr().err


def test_flag_with_no_effect_gets_its_reason(parse, capsys):
    for line, name in each(NO_EFFECT):
        assert parse(line) == parse(""), line
        (notice,) = capsys.readouterr().err.splitlines()
        assert name in notice
        assert notice.partition(" has no effect: ")[2]


@pytest.mark.parametrize("way_out", REFUSED)
def test_refused_flag_gets_the_way_out(parse, way_out, capsys):
    for line, name in each(REFUSED[way_out]):
        with pytest.raises(SystemExit, match="2"):
            parse(line)
        (error,) = capsys.readouterr().err.splitlines()
        assert name in error
        assert way_out in error.partition(" is not supported: ")[2]


def test_all_refusals_come_at_once_and_no_secret_is_shown(parse, capsys):
    with pytest.raises(SystemExit):
        parse("-dp 2 --hf-token hunter2 --trust-remote-code --port many")
    errors = capsys.readouterr().err
    assert [line.split()[2] for line in errors.splitlines()] == ["-dp", "--hf-token", "--port"]
    assert "hunter2" not in errors


def test_switches_have_vllms_negations(parse):
    assert parse("--disable-prefix-caching") == parse("--no-enable-prefix-caching")
    assert parse("--disable-speculation --enable-speculation") == parse("")
    assert parse("--enable-cache-report --no-enable-prompt-tokens-details") == parse("")
    assert parse("--no-enable-lora -O3") == parse("")


def test_flag_of_several_values_ends_at_the_next_flag(parse):
    arguments = parse("--cudagraph-capture-sizes 1 2 --served-model-name a b -tp 2")
    assert (arguments.served_model_name, arguments.tp_size) == (["a", "b"], 2)


def test_dotted_flags_add_up_to_one_json_object(parse):
    arguments = parse(
        """--hf-overrides '{"a": {"b": 1}}' --hf_overrides.a.c_d 1e6 --hf-overrides.e=32K """
        "--hf-overrides.f+ x,y --hf-overrides.f+ z --hf-overrides.g False --hf-overrides.h yarn"
    )
    expected = {"a": {"b": 1, "c_d": 1e6}, "e": 32768, "f": list("xyz"), "g": False, "h": "yarn"}
    assert arguments.hf_overrides == expected


def test_both_servers_speculative_flags_choose_the_same_drafts(parse, capsys):
    for ours, *theirs in [
        (
            "--spec-method draft_model --spec-model org/d --spec-revision v2 --spec-tokens 5",
            """-sc '{"method": "draft_model", "model": "org/d", "revision": "v2",
            "num_speculative_tokens": 5}'""",
            "--speculative-algorithm STANDALONE --speculative-draft-model-path org/d "
            "--speculative-draft-model-revision v2 --speculative-num-steps 5",
        ),
        (
            "--spec-method mtp",
            "--speculative-config.method qwen3_next_mtp",
            "--speculative-algo NEXTN",
            "--speculative-algorithm EAGLE",
        ),
    ]:
        assert all(parse(line) == parse(ours) != parse("") for line in theirs)
    assert not capsys.readouterr().err
    assert parse("""-sc '{"method": "mtp", "enforce_eager": true}'""").spec_method == "mtp"
    assert "-sc.enforce_eager has no effect" in capsys.readouterr().err
