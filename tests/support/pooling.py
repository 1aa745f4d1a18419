"""Tiny reward and embedding checkpoints, and what transformers computes from them."""

import json

import numpy as np

from tests.support.checkpoints import encode, random_weights, tiny_config, write_files

STEP_TAG = 9
SMALL = {"max_model_len": 512, "kv_cache_tokens": 4096, "max_num_seqs": 8, "threads": 1}
_FLAGS = ("cls_token", "mean_tokens", "max_tokens", "weightedmean_tokens", "lasttoken")


def write_classifier(folder, head="ForSequenceClassification", labels=3, family="llama", **config):
    """`head` is the end of its architecture's name."""
    names = {str(index): f"class {index}" for index in range(labels)}
    config, weights = _without_lm_head(family, head, id2label=names, **config)
    hidden, draw = config["hidden_size"], np.random.default_rng(1).standard_normal
    layers = {"score.0": hidden, "score.2": labels} if "Reward" in head else {"score": labels}
    for name, outputs in layers.items():
        weights[f"{name}.weight"] = draw((outputs, hidden)) / np.sqrt(hidden)
        if head != "ForSequenceClassification":
            weights[f"{name}.bias"] = 0.2 * draw(outputs)
    return _write(folder, config, weights)


def write_embedder(
    folder, mode="lasttoken", *, normalize=True, bare=True, head="Model", family="qwen3", **config
):
    """As sentence-transformers saves it. A `bare` one's tensors lack the `model.` prefix."""
    config, weights = _without_lm_head(family, head, **config)
    if bare:
        weights = {name.removeprefix("model."): values for name, values in weights.items()}
    write_modules(_write(folder, config, weights), mode, ["Normalize"] * normalize)
    return folder


def write_modules(folder, mode, after=(), **pooling):
    modules = [
        {
            "idx": n,
            "path": f"{n}_{name}" if n else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for n, name in enumerate(["Transformer", "Pooling", *after])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    flags = {f"pooling_mode_{each}": each == mode for each in _FLAGS}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(flags | pooling))


def transformers_outputs(folder, auto_class, token_ids):
    """In fp32: a classifier's logits, or else the last hidden states."""
    import torch
    import transformers

    model, report = getattr(transformers, auto_class).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    with torch.no_grad():
        outputs = model(torch.tensor([token_ids]))
    return (outputs.last_hidden_state if auto_class == "AutoModel" else outputs.logits)[0]


def _without_lm_head(family, head, **overrides):
    config = tiny_config(family, **{"torch_dtype": "bfloat16", "pad_token_id": 0, **overrides})
    config["architectures"] = [config["architectures"][0].replace("ForCausalLM", head)]
    weights = random_weights(config)
    weights.pop("lm_head.weight", None)
    return config, weights


def _write(folder, config, weights):
    tensors = {name: encode(each.astype(np.float32), "bfloat16") for name, each in weights.items()}
    return write_files(folder, config, tensors)
