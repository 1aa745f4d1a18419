"""Tiny seeded checkpoints of every architecture, stored as the hub stores them.

Writing one takes milliseconds and imports neither torch nor transformers.
"""

import itertools
import json
import string
import zlib
from pathlib import Path

import numpy as np

_GRANITE = {
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
ARCHITECTURES = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"]},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "head_dim": 64},
    "mistral": {"architectures": ["MistralForCausalLM"], "sliding_window": 24},
    "granite": {"architectures": ["GraniteForCausalLM"], **_GRANITE},
    "mixtral": {
        "architectures": ["MixtralForCausalLM"],
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": 32,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 128,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "architectures": ["GraniteMoeForCausalLM"],
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        **_GRANITE,
    },
}
VOCAB_SIZE = 512
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_checkpoint(
    folder, architecture="llama", *, dtype="bfloat16", seed=0, shards=1, tokenizer=True, **overrides
):
    """Write a model that divides for 1, 2 and 4 ranks. `overrides` go into config.json."""
    config = tiny_config(architecture, torch_dtype=dtype, **overrides)
    tensors = {name: encode(values, dtype) for name, values in random_weights(config, seed).items()}
    return write_files(folder, config, tensors, shards=shards, tokenizer=tokenizer)


def tiny_config(architecture, **overrides):
    return {
        "model_type": architecture,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **ARCHITECTURES[architecture],
        **overrides,
    }


def random_weights(config, seed=0):
    """fp32 arrays by name, scaled so that every layer and the whole context shape the output."""
    weights = {}
    for name, shape in _shapes(config):
        values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape)
        if name.endswith("norm.weight"):
            values = 1 + 0.2 * values
        elif name.endswith(".bias"):
            values *= 0.2
        else:
            values *= (2 if name == "lm_head.weight" else 1) / np.sqrt(shape[-1])
        weights[name] = values.astype(np.float32)
    return weights


def _shapes(config):
    kind, hidden = config["model_type"], config["hidden_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm.weight", (hidden,)
        yield f"{layer}.post_attention_layernorm.weight", (hidden,)
        attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
        for part, shape in {**attention, "o": (hidden, queries)}.items():
            yield f"{layer}.self_attn.{part}_proj.weight", shape
            if config.get("attention_bias") or (kind == "qwen2" and part != "o"):
                yield f"{layer}.self_attn.{part}_proj.bias", shape[:1]
        if kind.startswith("qwen3"):
            yield f"{layer}.self_attn.q_norm.weight", (head_dim,)
            yield f"{layer}.self_attn.k_norm.weight", (head_dim,)
        for name, shape in _feed_forward_shapes(config, index):
            yield f"{layer}.{name}.weight", shape
            if config.get("mlp_bias"):
                yield f"{layer}.{name}.bias", shape[:1]
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], hidden)


def _feed_forward_shapes(config, index):
    kind, hidden, width = config["model_type"], config["hidden_size"], config["intermediate_size"]

    def gated(prefix, width, names=("gate_proj", "up_proj", "down_proj")):
        shapes = [(width, hidden), (width, hidden), (hidden, width)]
        return [(f"{prefix}.{name}", shape) for name, shape in zip(names, shapes, strict=True)]

    experts = config.get("num_local_experts") or config.get("num_experts")
    if not experts or index in config.get("mlp_only_layers", ()):
        yield from gated("mlp", width)
    elif kind == "granitemoe":
        yield "block_sparse_moe.router.layer", (experts, hidden)
        yield "block_sparse_moe.input_linear", (experts, 2 * width, hidden)
        yield "block_sparse_moe.output_linear", (experts, hidden, width)
    elif kind == "mixtral":
        yield "block_sparse_moe.gate", (experts, hidden)
        for expert in range(experts):
            yield from gated(f"block_sparse_moe.experts.{expert}", width, ("w1", "w3", "w2"))
    else:
        yield "mlp.gate", (experts, hidden)
        for expert in range(experts):
            yield from gated(f"mlp.experts.{expert}", config["moe_intermediate_size"])


def encode(values, dtype):
    """`values` as `dtype`. NumPy has no bfloat16, so uint16 stands for it."""
    if dtype == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype)


def write_files(folder, config, tensors, *, shards=1, tokenizer=True):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "config.json", config)
    if shards == 1:
        _write_safetensors(folder / "model.safetensors", tensors)
    else:
        files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
        places = dict(zip(tensors, itertools.cycle(files)))
        for file in files:
            _write_safetensors(folder / file, {n: tensors[n] for n in tensors if places[n] == file})
        _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    if tokenizer:
        write_tokenizer(folder)
    return folder


def _write_safetensors(path, tensors):
    codes = {"uint16": "BF16", "float16": "F16", "float32": "F32", "int32": "I32", "int8": "I8"}
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, values in tensors.items():
        start, end = end, end + values.nbytes
        code = codes[values.dtype.name]
        header[name] = {"dtype": code, "shape": values.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(values.tobytes() for values in tensors.values())


def write_tokenizer(folder):
    """A byte-level BPE with a ChatML template: three control tokens, 256 bytes, then merges."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    space = "Ġ"
    merges = [(space, letter) for letter in string.ascii_lowercase]
    merges += [('"', ":"), ('"', ","), ("{", '"'), ('"', "}"), (space, '"'), ("}", "]")]
    merges += itertools.product("etaoinshrdlcumwf", repeat=2)
    tokens = [*CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = merges[: VOCAB_SIZE - len(tokens)]
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    folder = Path(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": CHATML,
        "pad_token": "<|endoftext|>",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
    }
    _write_json(folder / "tokenizer_config.json", settings)
    _write_json(folder / "generation_config.json", {"bos_token_id": 1, "eos_token_id": 2})


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=2))
