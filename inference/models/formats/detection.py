"""Detects a quantisation format from tensors' names, so that an index is enough to refuse it."""

import re
from collections.abc import Iterable

from replique.errors import StartupError
from replique.inference.models.formats.format import SUPPORTED
from replique.inference.models.layers.experts import Experts
from replique.inference.models.spec import ModelSpec

# FP8's and NVFP4's scales are not here: a dequantised copy may keep them beside its floats.
_FORMAT_BY_SUFFIX: dict[str, tuple[str, tuple[str, ...]]] = {
    "qweight": ("GPTQ or AWQ", ("gptq", "awq")),
    "weight_packed": ("compressed-tensors", ("compressed-tensors",)),
    "gate_up_proj_blocks": ("MXFP4", ("mxfp4",)),
    **dict.fromkeys(("absmax", "SCB"), ("bitsandbytes", ())),
    "biases": ("MLX", ()),
    "W_q": ("HQQ", ()),
    "q_weight": ("EXL2", ()),
    "trellis": ("EXL3", ()),
}
"""By the last part of a name: its format, and the `quant_method`s that read it."""
_STACK = re.compile(r"\.experts\.(?:gate_up|down)_proj[._](?:weight_)?(\w+)$")


def check_tensor_names(model: ModelSpec, stored_names: Iterable[str]) -> None:
    """Only a name that is present refuses, since an index may list too few."""
    method = model.quantization and model.quantization.method
    is_gpt_oss = any(isinstance(each, Experts) and each.interleaved for each in model.layers)
    for name in stored_names:
        if name.startswith(model.tensor_names.unused):
            continue
        part = found[1] if (found := _STACK.search(name)) else None
        if is_gpt_oss and part in ("scale", "scale_inv", "packed", "qweight"):
            raise StartupError(
                f"{name} is of a quantised stack of gpt-oss's experts, which is supported only in "
                "MXFP4; use a copy that stores them one by one."
            )
        if part == "qweight":
            raise StartupError(
                f"{name} is a stack of experts in GPTQ or AWQ, which is not supported; use a copy "
                "that stores them one by one."
            )
        if not (known := _FORMAT_BY_SUFFIX.get(name.rpartition(".")[2])):
            continue
        kind, methods = known
        if not methods:
            raise StartupError(f"{name} is in {kind}, which is not supported; {SUPPORTED}.")
        if method not in methods:
            said = f"the settings say {method}" if method else "nothing says how it was quantised"
            raise StartupError(
                f"{name} is in {kind}, but {said}; use the config.json and any "
                "quantize_config.json that belong to these weights."
            )
