"""Tiny checkpoints that transformers itself writes."""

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
        if values.ndim == 1:
            values.data += 0.2 * noise
        else:
            values.data = noise * (2 if name == "lm_head.weight" else 1) / values.shape[-1] ** 0.5
    return model


def save_checkpoint(folder, model_type, dtype="bfloat16", **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **SIZES | settings)
    disturb(AutoModelForCausalLM.from_config(config)).to(getattr(torch, dtype)).save_pretrained(
        folder
    )
    write_tokenizer(folder)
    return folder
