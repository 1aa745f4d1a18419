"""Tiny checkpoints that transformers itself writes."""

import copy

from tests.support.checkpoints import VOCAB_SIZE, write_tokenizer

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def disturb(model):
    """Initial values hide faults: norms are ones, biases zeros, and attention is flat."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, values in model.named_parameters():
        noise = torch.randn(values.shape, generator=generator)
        if name.endswith("A_log"):  # From a memory of hundreds of tokens to one of a few.
            values.data = torch.linspace(-6, -1, len(values))
        elif name.endswith("sinks"):  # As strong as a few keys, or as all of them.
            values.data = 3 + noise
        elif name.endswith("router.proj.weight"):  # Gemma 4 divides by the root of the width.
            values.data = noise
        elif name.endswith("q_norm.weight") and "gemma4" in model.config.model_type:
            values.data = (1 + 0.2 * noise) / len(values) ** 0.5  # Its scores have no other scale.
        elif values.ndim == 1:
            values.data += 0.2 * noise
        else:
            values.data = noise * (2 if name == "lm_head.weight" else 1) / values.shape[-1] ** 0.5
    for name, values in model.named_buffers():
        if name.endswith("layer_scalar"):
            values += 0.2 * torch.randn(1, generator=generator)
    return model


def random_model(auto_class, config):
    """Seeded, because `disturb` keeps a vector's initial values and some of those are drawn."""
    import torch

    torch.manual_seed(0)
    return disturb(auto_class.from_config(config))


def save_checkpoint(folder, model_type, dtype="bfloat16", towers=None, **settings):
    """`towers` are the other configs of a multimodal wrapper, if the text model is in one."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = copy.deepcopy(SIZES | settings)  # transformers edits rope_parameters in place.
    config = AutoConfig.for_model(
        model_type, **{"text_config": settings, **towers} if towers else settings
    )
    random_model(AutoModelForCausalLM, config).to(getattr(torch, dtype)).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


QWEN3_5 = {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
QWEN3_5_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 64,
    # With four layers, swapped experts take transformers' own bf16 past the accuracy limits.
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}


def save_qwen3_5(folder, experts=False, *, wrapped=False, fused_experts=False, **settings):
    """`wrapped` is the hub's form: the text model and a vision tower inside a multimodal one."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    kind = "qwen3_5_moe" if experts else "qwen3_5"
    text = SIZES | QWEN3_5 | (QWEN3_5_EXPERTS if experts else {}) | settings
    if wrapped:
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        vision |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 4}
        tied = text.get("tie_word_embeddings", False)
        config = AutoConfig.for_model(
            kind, text_config=text, vision_config=vision, tie_word_embeddings=tied
        )
        model = random_model(AutoModelForImageTextToText, config)
    else:
        model = random_model(AutoModelForCausalLM, AutoConfig.for_model(f"{kind}_text", **text))
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=not fused_experts)
    write_tokenizer(folder)
    return folder


LOCAL, GLOBAL = "sliding_attention", "full_attention"
# The window is no multiple of a page, and the tests' prompts are several times as long.
WINDOWS = {"sliding_window": 37, "layer_types": [LOCAL, GLOBAL] * 2}
GEMMA3 = {
    **WINDOWS,
    "head_dim": 64,
    "query_pre_attn_scalar": 40,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
# 160 is no multiple of 64 or 128. With four layers, swapped experts would show as they do above.
GPT_OSS = {
    "sliding_window": 37,
    "num_hidden_layers": 2,
    "hidden_size": 160,
    "intermediate_size": 96,
    "head_dim": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
}
_GEMMA4 = {**WINDOWS, "head_dim": 32, "global_head_dim": 64, "final_logit_softcapping": 4.0}
SMALL_GEMMA4 = {
    **_GEMMA4,
    "num_hidden_layers": 5,
    "layer_types": [LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 16,
}
LARGE_GEMMA4 = {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {
    **LARGE_GEMMA4,
    "num_hidden_layers": 2,
    "layer_types": [LOCAL, GLOBAL],
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 48,
}
