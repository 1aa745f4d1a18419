"""Families, weight formats and caches to hold to the contract, as configs for random weights."""

from typing import NamedTuple

import pytest

from benchmarks.shapes import write_shape
from tests.support.checkpoints import write_tokenizer
from tests.support.saved import (
    GEMMA3,
    GEMMA4_EXPERTS,
    GLOBAL,
    GPT_OSS,
    LOCAL,
    QWEN3_5,
    SIZES,
    SMALL_GEMMA4,
)

_TINY = {
    "gemma-3-27b": GEMMA3,
    "gemma-4-e2b": SMALL_GEMMA4,
    "gemma-4-26b-a4b": GEMMA4_EXPERTS,
    "gpt-oss-20b": GPT_OSS,
    "llama-3.1-8b": {"num_hidden_layers": 2},
    "qwen3.5-9b": QWEN3_5,
}
_EACH_KIND = {
    "gemma-4-e2b": {"layer_types": [LOCAL, GLOBAL] * 2, "num_kv_shared_layers": 2},
    "llama-3.1-8b": {"layer_types": [GLOBAL] * 2},
    "qwen3.5-9b": {"layer_types": ["linear_attention", GLOBAL]},
}
"""Where a local layer and a global one are not what a model has."""


def _compressed(layout, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "int", **weights}}
    declared = {"format": layout, "config_groups": {"all": group}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", **declared}


INT4 = _compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False)
INT8 = _compressed("int-quantized", num_bits=8, strategy="channel")


class Model(NamedTuple):
    shape: str
    gib: int
    """Of a GPU's memory, for one rank of `write_layers`."""
    quantization: dict | None = None
    kv_cache_dtype: str = "auto"

    @property
    def settings(self):
        return {"load_format": "dummy", "kv_cache_dtype": self.kv_cache_dtype}

    def write_tiny(self, folder, **options):
        return self.write(folder, **SIZES | _TINY[self.shape] | options)

    def write_layers(self, folder):
        """The real shape, with one layer of each kind."""
        layers = _EACH_KIND.get(self.shape, {"layer_types": [LOCAL, GLOBAL]})
        return self.write(folder, num_hidden_layers=len(layers["layer_types"]), **layers)

    def write(self, folder, **options):
        if self.quantization:
            options["quantization_config"] = self.quantization
        write_tokenizer(write_shape(self.shape, folder, **options))
        return folder


MODELS = {
    "gemma-3": Model("gemma-3-27b", 11),
    "gemma-4-small": Model("gemma-4-e2b", 4),
    "gemma-4-experts": Model("gemma-4-26b-a4b", 8),
    "gpt-oss": Model("gpt-oss-20b", 7),
    "compressed-int4": Model("llama-3.1-8b", 6, INT4),
    "compressed-int8": Model("llama-3.1-8b", 6, INT8),
    "llama-fp8-cache": Model("llama-3.1-8b", 6, kv_cache_dtype="fp8"),
    "gemma-4-small-fp8-cache": Model("gemma-4-e2b", 4, kv_cache_dtype="fp8"),
    "gpt-oss-fp8-cache": Model("gpt-oss-20b", 7, kv_cache_dtype="fp8"),
    "qwen3.5-fp8-cache": Model("qwen3.5-9b", 12, kv_cache_dtype="fp8"),
}
"""gpt-oss has MXFP4 experts. It and the Gemmas have windows."""


def on_a_gpu(ranks=1):
    """Each name as a parameter, with the memory that loading `write_layers` takes."""
    shares = {name: each.gib * (ranks + 1) // 2 + ranks - 1 for name, each in MODELS.items()}
    return [pytest.param(name, marks=pytest.mark.gpu(gib=gib)) for name, gib in shares.items()]
