"""Qwen3.5 with experts, one of which every token shares."""

from replique.inference.models.families import qwen3_5
from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.layers.layer import Layer
from replique.inference.models.spec import Architecture


def build(config: Config) -> Architecture:
    return qwen3_5.decoder(config, _experts)


def _experts(make: Builder, config: Config, index: int) -> Layer:
    count, width = config.num_experts, config.moe_intermediate_size
    shared_width = config.shared_expert_intermediate_size
    return make.experts(index, count, width, renormalize=True, shared_width=shared_width)


FAMILY = Family(
    ("qwen3_5_moe", "qwen3_5_moe_text"),
    ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
    build,
    qwen3_5.NAMES,
)
