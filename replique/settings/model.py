"""The flags of a model and its engine, with their aliases in vLLM and SGLang."""

import dataclasses
import re
from argparse import ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

from replique.grammar_service.compiler.limits import Limits
from replique.inference.config import WorkerConfig
from replique.settings.adapters import ADAPTER_FLAGS
from replique.settings.flags import (
    Flag,
    NoEffect,
    build,
    count,
    count_or_auto,
    day,
    json_object,
    number_between,
    one_of,
    whole_number,
)

if TYPE_CHECKING:
    from replique.frontend.config import FrontendConfig

_LIMIT_PREFIX = "grammar-"
_DEFAULTS = WorkerConfig(model="")
_DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    **{f"torch.{name}": name for name in ("bfloat16", "float16", "float32")},
}
_NGRAMS_ARE_ON = "n-gram speculation is on by default."
_SAFETENSORS_LOADERS = ("fastsafetensors", "instanttensor", "runai_streamer")
_OTHER_ATTENTION_BACKENDS = re.compile(
    r"fa[34]|xformers|aiter|\w*mla\w*|(flash|flex|torch|tree|cpu|hpc|rocm|trtllm)_\w+",
    re.IGNORECASE,
)


def _attention_backend(text: str) -> str:
    if _OTHER_ATTENTION_BACKENDS.fullmatch(text):
        raise NoEffect("attention runs on our own kernels, unless flashinfer is chosen.")
    return one_of("auto", "triton", "flashinfer", aliases={"triton_attn": "triton"})(text)


def _kv_cache_dtype(text: str) -> str:
    name = text.lower()
    if _DTYPE_ALIASES.get(name, name) in ("bfloat16", "float16"):
        raise NoEffect("the KV cache has the model's dtype, unless fp8 is chosen.")
    if name not in ("auto", "fp8", "fp8_e4m3"):
        raise ArgumentTypeError(f"{text:.80} is not supported: use auto, or fp8, which is E4M3")
    return name.removesuffix("_e4m3")


def _load_format(text: str) -> str:
    if text.lower() == "mistral":
        raise ArgumentTypeError(
            "mistral is not supported: drop it, and use a checkpoint in transformers' format"
        )
    aliases = dict.fromkeys((*_SAFETENSORS_LOADERS, "hf"), "safetensors")
    return one_of("auto", "safetensors", "dummy", aliases=aliases)(text)


def _runner(text: str) -> str:
    if text.lower() == "draft":
        raise ArgumentTypeError(
            "draft is not supported: name a draft model in --speculative-config"
        )
    return one_of("auto", "generate", "pooling")(text)


def _spec_method(text: str) -> str:
    """SGLang runs a model's own MTP layer under the names NEXTN and EAGLE."""
    name = text.lower()
    if name in ("ngram", "ngram_gpu", "suffix"):
        raise NoEffect(_NGRAMS_ARE_ON)
    if name in ("mtp", "nextn", "eagle") or name.endswith("_mtp"):
        return "mtp"
    if name in ("auto", "draft_model", "standalone"):
        return name.replace("standalone", "draft_model")
    raise ArgumentTypeError(
        f"{text} is not supported: use draft_model or mtp, or drop it, and n-grams draft"
    )


def _spec_model(text: str) -> str:
    if text.lower() in ("ngram", "[ngram]"):
        raise NoEffect(_NGRAMS_ARE_ON)
    return text


def _convert(text: str) -> str:
    if text.lower() in ("score", "transcription", "draft"):
        raise ArgumentTypeError(
            f"{text} is not supported: use generate, embed, or classify for a model that scores "
            "a pair as one text"
        )
    aliases = {"none": "auto", "embedding": "embed"}
    return one_of("auto", "generate", "embed", "classify", "reward", aliases=aliases)(text)


SOURCE_FLAGS = (
    Flag("--revision", "The hub's branch, tag or commit."),
    Flag(
        "--tokenizer --tokenizer-path",
        "A folder or hub id whose tokenizer and chat template replace the model's.",
    ),
    Flag("--tokenizer-revision", "The same as --revision, for the tokenizer."),
    Flag("--download-dir", "Where downloads are kept. Default: the hub's cache."),
    Flag(
        "--hf-overrides --json-model-override-args",
        "Values that replace those in config.json.",
        json_object,
    ),
)
"""The fields of `ModelSource`. A gateway and its workers must be given the same."""

MODEL_FLAGS = (
    *SOURCE_FLAGS,
    Flag(
        "--dtype",
        "bfloat16, float16 or float32; auto follows the checkpoint.",
        one_of("auto", "bfloat16", "float16", "float32", aliases=_DTYPE_ALIASES),
        _DEFAULTS.dtype,
    ),
    Flag(
        "--kv-cache-dtype",
        "fp8 holds keys and values in one byte, under its own fingerprint; auto is the model's.",
        _kv_cache_dtype,
        _DEFAULTS.kv_cache_dtype,
    ),
    Flag("--quantization -q", "Detected from the checkpoint. If given, it must agree."),
    Flag(
        "--runner",
        "generate, or pooling for scores and embeddings; auto follows the model's files.",
        _runner,
        _DEFAULTS.runner,
    ),
    Flag(
        "--is-embedding",
        "The same as --runner pooling.",
        None,
        _DEFAULTS.runner,
        "pooling",
        "runner",
    ),
    Flag(
        "--convert --task",
        "embed pools the hidden states, whatever the head; classify and reward insist on a head.",
        _convert,
        _DEFAULTS.convert,
    ),
    Flag(
        "--pooler-config --override-pooler-config",
        "Pooling settings that replace those in the model's files.",
        json_object,
    ),
    Flag(
        "--load-format",
        "safetensors, or dummy for seeded random weights.",
        _load_format,
        _DEFAULTS.load_format,
    ),
    Flag("--device", "cpu or cuda.", one_of("auto", "cpu", "cuda"), _DEFAULTS.device),
    Flag(
        "--attention-backend",
        "triton or flashinfer. Each has its own fingerprint.",
        _attention_backend,
        _DEFAULTS.attention_backend,
    ),
    Flag(
        "--tp-size --tensor-parallel-size --tensor-parallel --tp -tp",
        "Devices that one replica is split over.",
        count,
        _DEFAULTS.tp_size,
    ),
    Flag(
        "--share-gpu",
        "Put all ranks on one GPU, to test tensor parallelism.",
        parse=None,
        default=_DEFAULTS.share_gpu,
    ),
    Flag("--threads", "CPU threads for all ranks together. Default: the job's CPUs.", count),
    Flag(
        "--max-model-len --context-length",
        "The most tokens in a prompt and its output. Default: the longest that the model and "
        "memory allow.",
        count_or_auto,
    ),
    Flag(
        "--disable-disk-cache --disable-outlines-disk-cache",
        "Build kernels in a private folder, which is removed at exit.",
        parse=None,
        default=False,
    ),
)

ENGINE_FLAGS = (
    Flag(
        "--max-num-seqs --max-running-requests",
        "The most requests in a batch.",
        count,
        _DEFAULTS.max_num_seqs,
    ),
    Flag(
        "--max-num-batched-tokens --chunked-prefill-size",
        "One step's token budget. Default: chosen for the device.",
        count_or_auto,
    ),
    Flag(
        "--max-queued-requests",
        "Requests that may wait for a place in the batch; the rest get 429.",
        whole_number,
        4096,
    ),
    Flag(
        "--gpu-memory-utilization --device-memory-utilization --mem-fraction-static",
        "The share of the device's memory for weights, activations and the KV cache.",
        number_between(0.01, 1),
        _DEFAULTS.memory_fraction,
        setting="memory_fraction",
    ),
    Flag(
        "--kv-cache-tokens --max-total-tokens",
        "A fixed KV cache size. Default: sized from free memory.",
        count,
    ),
    Flag(
        "--spec-method --speculative-algorithm --speculative-algo",
        "What drafts beside n-grams: draft_model, or mtp for the model's own layer.",
        _spec_method,
        _DEFAULTS.spec_method,
    ),
    Flag(
        "--spec-model --speculative-draft-model-path --speculative-draft-model",
        "A draft model with the same vocabulary: a folder or a hub id.",
        _spec_model,
    ),
    Flag(
        "--spec-revision --speculative-draft-model-revision",
        "The same as --revision, for the draft model.",
    ),
    Flag(
        "--spec-tokens --speculative-num-steps",
        "The most tokens that a model drafts at once. Default: 4, or 3 for mtp.",
        count,
    ),
    *(
        Flag(names, text, None, getattr(_DEFAULTS, setting), value, setting)
        for setting, value, names, text in (
            (
                "prefix_cache",
                False,
                "--no-enable-prefix-caching --disable-radix-cache",
                "Never reuse a prompt's pages.",
            ),
            ("prefix_cache", True, "--enable-prefix-caching", "Reuse them, as by default."),
            ("cuda_graphs", False, "--enforce-eager --disable-cuda-graph", "Use no CUDA graphs."),
            ("cuda_graphs", True, "--no-enforce-eager", "Use them, as by default."),
            (
                "overlap",
                False,
                "--disable-overlap-schedule --no-async-scheduling",
                "Read each step before launching the next.",
            ),
            (
                "overlap",
                True,
                "--enable-overlap-schedule --async-scheduling",
                "Launch a step before reading the last, as by default on a GPU.",
            ),
            ("tma", False, "--disable-tma", "Run the kernels of GPUs before Hopper, to test them."),
            ("speculation", False, "--disable-speculation", "Never guess tokens ahead."),
        )
    ),
    *ADAPTER_FLAGS,
)

TEXT_FLAGS = (
    Flag("--chat-template", "A Jinja file or text, in place of the model's template."),
    Flag("--tool-call-parser", "The tool call format. Default: chosen from the template."),
    Flag(
        "--reasoning-parser",
        "Tell reasoning from the answer in every chat: auto, or a name such as qwen3.",
    ),
    Flag(
        "--template-date",
        "The YYYY-MM-DD that templates print as today. Default: a fixed one.",
        day,
    ),
    Flag(
        "--sampling-defaults --generation-config",
        "model takes defaults from generation_config.json; openai does not.",
        one_of("model", "openai", aliases={"auto": "model", "vllm": "openai"}),
        "model",
    ),
    Flag(
        "--override-generation-config",
        "Sampling defaults that replace those in generation_config.json.",
        json_object,
    ),
    Flag(
        "--default-chat-template-kwargs",
        "Template variables, such as enable_thinking, for requests that do not set them.",
        json_object,
    ),
    Flag(
        "--logprobs-mode",
        "raw_logprobs, or processed_logprobs for those after penalties, temperature and filters.",
        one_of("raw_logprobs", "processed_logprobs"),
        "raw_logprobs",
    ),
)

LIMIT_FLAGS = tuple(
    Flag(
        f"--{_LIMIT_PREFIX}{each.name}".replace("_", "-"),
        f"Limits the {each.metadata['help']}.",
        count,
        each.default,
    )
    for each in dataclasses.fields(Limits)
)


def frontend_config(arguments: Namespace) -> "FrontendConfig":
    from replique.frontend.config import FrontendConfig  # Its package is too heavy for --help.

    return build(
        FrontendConfig, arguments, sampling_defaults=arguments.sampling_defaults == "model"
    )


def limits(arguments: Namespace) -> Limits:
    return build(Limits, arguments, _LIMIT_PREFIX)
