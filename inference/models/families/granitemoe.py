"""Granite 3 with experts."""

from replique.inference.models.families import granite
from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.files import TensorNames
from replique.inference.models.layers.layer import Layer
from replique.inference.models.spec import Architecture

_NAMES = TensorNames(
    renamed=(
        (".block_sparse_moe.", ".mlp."),
        (".router.layer.", ".gate."),
        (".router.", ".gate."),
        (".input_linear.weight", ".experts.gate_up_proj"),
        (".output_linear.weight", ".experts.down_proj"),
    )
)


def build(config: Config) -> Architecture:
    make, scale = Builder(config), float(config.residual_multiplier)

    def experts(index: int) -> Layer:
        count, width = config.num_local_experts, config.intermediate_size
        return make.experts(index, count, width, renormalize=True, residual_scale=scale)

    return granite.decoder(make, config, experts)


FAMILY = Family(("granitemoe",), ("GraniteMoeForCausalLM",), build, _NAMES)
