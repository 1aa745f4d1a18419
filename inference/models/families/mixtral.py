"""Mixtral: Mistral's attention with experts."""

from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.files import TensorNames
from replique.inference.models.layers.layer import Layer
from replique.inference.models.spec import Architecture

_NAMES = TensorNames(
    renamed=(
        (".block_sparse_moe.", ".mlp."),
        (".w1.", ".gate_proj."),
        (".w2.", ".down_proj."),
        (".w3.", ".up_proj."),
    )
)


def build(config: Config) -> Architecture:
    make = Builder(config)

    def block(index: int) -> tuple[Layer, ...]:
        attention = make.attention(index, window=make.window(index))
        count, width = config.num_local_experts, config.intermediate_size
        return attention, make.experts(index, count, width, renormalize=True)

    return make.decoder(block)


FAMILY = Family(("mixtral",), ("MixtralForCausalLM",), build, _NAMES)
