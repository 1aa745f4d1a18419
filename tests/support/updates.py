"""Pairs of checkpoints of one model, and what an engine makes of them."""

import shutil

from tests.support.saved import save_checkpoint, save_qwen3_5

SIZES = {"max_model_len": 512, "kv_cache_tokens": 2048, "max_num_seqs": 4, "threads": 1}
PROMPT = list(range(40, 110))
SAMPLED = {"temperature": 1, "seed": 3, "max_new_tokens": 8, "ignore_eos": True}

_TWO_LAYERS = {"num_hidden_layers": 2}
MODELS = {
    "dense": lambda folder: save_checkpoint(
        folder, "qwen2", tie_word_embeddings=True, **_TWO_LAYERS
    ),
    "experts": lambda folder: save_checkpoint(
        folder, "mixtral", num_local_experts=4, **_TWO_LAYERS
    ),
    "qwen3.5": lambda folder: save_qwen3_5(folder, experts=True),
}


def trained(folder, seed=0):
    """transformers' model of a checkpoint, with every weight changed."""
    import torch
    from transformers import AutoModelForCausalLM

    model, generator = AutoModelForCausalLM.from_pretrained(folder), torch.Generator()
    generator.manual_seed(seed)
    for values in model.parameters():
        values.data = values.data * (1 + 0.2 * torch.randn(values.shape, generator=generator)).to(
            values.dtype
        )
    return model


def save_beside(model, original, folder):
    """As a trainer saves a checkpoint, with the original's tokenizer."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    model.save_pretrained(folder)
    return folder


def bits(engine, **sampling):
    """A sampled reply's tokens, logprobs and fingerprint. Its prompt may come from the cache."""
    result = engine.generate(
        input_ids=PROMPT,
        sampling_params=SAMPLED | sampling,
        return_logprob=True,
        top_logprobs_num=2,
    )
    meta = result["meta_info"]
    return meta["output_token_logprobs"], meta["output_top_logprobs"], meta["system_fingerprint"]
