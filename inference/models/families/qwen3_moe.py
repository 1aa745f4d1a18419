"""Qwen3's attention with experts, which some layers may replace with an MLP."""

from replique.inference.models.families import qwen3
from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.layers.layer import Layer
from replique.inference.models.spec import Architecture


def build(config: Config) -> Architecture:
    make = Builder(config)

    def block(index: int) -> tuple[Layer, ...]:
        attention = qwen3.attention(make, config, index)
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return attention, make.mlp(index)
        count, width = config.num_experts, config.moe_intermediate_size
        return attention, make.experts(index, count, width, config.norm_topk_prob)

    return make.decoder(block)


FAMILY = Family(("qwen3_moe",), ("Qwen3MoeForCausalLM",), build)
