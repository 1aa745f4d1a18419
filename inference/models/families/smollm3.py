"""SmolLM3: Llama's block, with no rotary positions in some layers (NoPE)."""

from replique.inference.models.family import Builder, Config, Family
from replique.inference.models.layers.layer import Layer
from replique.inference.models.rotary import Rotary
from replique.inference.models.spec import Architecture


def build(config: Config) -> Architecture:
    make = Builder(config)
    bias = config.attention_bias

    def block(index: int) -> tuple[Layer, ...]:
        # Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
        rotary = make.rotary if config.no_rope_layers[index] else Rotary.none(make.head_dim)
        attention = make.attention(
            index, rotary=rotary, window=make.window(index), qkv_bias=bias, output_bias=bias
        )
        return attention, make.mlp(index, bias=config.mlp_bias)

    return make.decoder(block)


FAMILY = Family(("smollm3",), ("SmolLM3ForCausalLM",), build)
