"""Adapters that PEFT itself saved, against its own forward pass."""

import warnings
from functools import partial

import pytest
import torch

from replique import Engine
from replique.errors import StartupError
from replique.inference.models.config import read_model_spec
from replique.inference.models.peft_files import read_adapter
from tests.support.checkpoints import write_checkpoint
from tests.support.decoding import (
    DEVICES,
    WithAdapter,
    assert_close,
    errors,
    load,
    logits_of,
    random_tokens,
)
from tests.support.fp8 import quantize_checkpoint
from tests.support.pooling import SMALL, write_embedder
from tests.support.saved import (
    GEMMA3,
    GEMMA4_EXPERTS,
    GPT_OSS,
    SMALL_GEMMA4,
    save_checkpoint,
    save_qwen3_5,
)

TOKENS = random_tokens(50)
ALL = {"target_modules": "all-linear"}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 28}
TOWERS = {
    "vision_config": VISION | {"num_attention_heads": 2, "patch_size": 14},
    "mm_tokens_per_image": 4,
}
CASES = {
    "llama": (partial(write_checkpoint, attention_bias=True, mlp_bias=True), ALL),
    "patterns": (
        partial(write_checkpoint, architecture="granite"),
        {
            "target_modules": r".*\.(q|v|up|down)_proj",
            "exclude_modules": ["layers.0.mlp.up_proj"],
            "use_rslora": True,
            "rank_pattern": {"v_proj": 3, r"^model\.layers\.1\.mlp\.down_proj": 20},
            "alpha_pattern": {r"layers\.0\..*q_proj": 2.5},
        },
    ),
    "one-layer-beside-experts": (
        partial(save_checkpoint, model_type="gpt_oss", **GPT_OSS),
        {"target_modules": ATTENTION, "layers_to_transform": [0], "layers_pattern": "layers"},
    ),
    "qwen3.5-with-vision": (partial(save_qwen3_5, wrapped=True), ALL),
    "qwen3.5-shared-expert": (
        partial(save_qwen3_5, experts=True),
        {"target_modules": r".*(shared_expert\.\w+_proj|shared_expert_gate|in_proj_\w+)"},
    ),
    "gemma-3-with-vision": (
        partial(save_checkpoint, model_type="gemma3", towers=TOWERS, **GEMMA3),
        {"target_modules": ATTENTION},
    ),
    "gemma-4-small": (partial(save_checkpoint, model_type="gemma4_text", **SMALL_GEMMA4), ALL),
    "gemma-4-experts": (partial(save_checkpoint, model_type="gemma4_text", **GEMMA4_EXPERTS), ALL),
}
SLOW = ("gemma-3-with-vision", "gemma-4-experts", "one-layer-beside-experts")
ON_GPU = ("llama", "qwen3.5-with-vision")


def train(base, folder, head="ForCausalLM", **config):
    """Saves an adapter of random weights, and returns PEFT's first output in fp32."""
    with warnings.catch_warnings(action="ignore"):
        import peft
        import transformers

        wrapped = hasattr(transformers.AutoConfig.from_pretrained(base), "vision_config")
        auto = getattr(transformers, f"AutoModel{'ForImageTextToText' if wrapped else head}")
        model = auto.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=12, **config)).eval()
        for name, values in model.named_parameters():
            if "lora_B" in name:
                values.data.normal_(std=0.06)
        model.save_pretrained(folder)
        with torch.inference_mode():
            return model(input_ids=torch.tensor([TOKENS]))[0][0]


@pytest.mark.parametrize(
    ("case", "device"),
    [
        *(pytest.param(case, "cpu", marks=[pytest.mark.slow] * (case in SLOW)) for case in CASES),
        *(pytest.param(case, "cuda", marks=pytest.mark.gpu) for case in ON_GPU),
    ],
)
def test_logits_agree_with_peft(tmp_path, case, device):
    write, config = CASES[case]
    base, folder = write(tmp_path / "base"), tmp_path / "adapter"
    expected = train(base, folder, **config)
    for dtype in ("float32", "bfloat16") if device == "cpu" else ("bfloat16",):
        decoder = load(base, dtype, device)
        assert_close(logits_of(WithAdapter(decoder, folder), TOKENS), expected, dtype)
    assert errors(logits_of(decoder, TOKENS), expected).median() > 0.1


@pytest.mark.parametrize("device", DEVICES)
def test_logits_on_a_quantised_base_agree_with_peft_on_its_dequantised_twin(tmp_path, device):
    floats, twin = write_checkpoint(tmp_path / "floats"), tmp_path / "twin"
    # Of the weights alone: quantised activations cannot meet the limits, with or without LoRA.
    base = quantize_checkpoint(floats, tmp_path / "fp8", twin, inputs=None, compressed=True)
    expected = train(twin, tmp_path / "adapter", **ALL)
    decoder = WithAdapter(load(base, "bfloat16", device), tmp_path / "adapter")
    assert_close(logits_of(decoder, TOKENS), expected, "bfloat16")


def test_an_embedding_model_agrees_with_peft(tmp_path):
    base, folder = write_embedder(tmp_path / "base", normalize=False), tmp_path / "adapter"
    expected = train(base, folder, head="", task_type="FEATURE_EXTRACTION", **ALL)[-1:]
    settings = {"dtype": "float32", "device": "cpu", "lora_modules": {"a": str(folder)}}
    with Engine(base, **SMALL | settings) as engine:
        adapted, plain = (
            torch.tensor([engine.encode(input_ids=TOKENS, lora_path=name)["embedding"]])
            for name in ("a", None)
        )
    assert_close(adapted, expected, "float32")
    assert errors(plain, expected) > 0.1


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "a bias other than 'none'"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "embedding"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
    ],
    ids=str,
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, config, named):
    base = write_checkpoint(tmp_path / "base", "qwen3_moe", attention_bias=True)
    train(base, tmp_path / "adapter", **{"target_modules": ["q_proj"]} | config)
    with pytest.raises(StartupError, match=f"{named}.*merge_and_unload"):
        read_adapter(tmp_path / "adapter", read_model_spec(base, "auto"), 16)
