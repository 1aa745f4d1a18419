"""The FP8 KV cache: which layers have one, and the scales that a checkpoint brings for it."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from replique.errors import Setting, StartupError
from replique.inference.models.files import TensorFiles
from replique.inference.models.layers.attention import Attention
from replique.inference.models.layers.layer import Layer

logger = logging.getLogger(__name__)

_NAMES = (
    ("k_scale", "v_scale"),  # AutoFP8 and compressed-tensors.
    ("k_proj.k_scale", "v_proj.v_scale"),  # ModelOpt.
    ("k_proj.output_scale", "v_proj.output_scale"),  # Early compressed-tensors, and Quark.
    ("attn.k_scale", "attn.v_scale"),  # Saved from vLLM.
    ("kv_scale", "kv_scale"),  # Early AutoFP8.
)
_ENDINGS = tuple(f".{name}" for pair in _NAMES for name in pair)
_WAY_OUT = "; leave out ", Setting("--kv-cache-dtype"), "."


def with_cache_dtype(
    layers: tuple[Layer, ...], dtype: str, declared: dict[str, Any] | None
) -> tuple[Layer, ...]:
    """`declared` is config.json's `quantization_config`."""
    if dtype == "auto":
        return layers
    if isinstance(scheme := (declared or {}).get("kv_cache_scheme"), dict):
        _check_scheme(scheme)
    return tuple(
        replace(layer, fp8_cache=True) if isinstance(layer, Attention) else layer
        for layer in layers
    )


def warn_of_unused_scales(dtype: str, tensor_names: Iterable[str]) -> None:
    if dtype == "auto" and any(name.endswith(_ENDINGS) for name in tensor_names):
        logger.warning(
            "The checkpoint's KV cache scales are unused, as the cache has the model's dtype. "
            "--kv-cache-dtype fp8 uses them."
        )


def read_scales(files: TensorFiles, module: str) -> Tensor:
    """Of one attention module's keys and values. They are 1 in a model that has none.

    An MTP layer counts as a model of its own, since calibration does not run it.
    """
    spellings = [[f"{module}.{name}" for name in pair] for pair in _NAMES]
    names = next((pair for pair in spellings if any(name in files for name in pair)), None)
    model = module.partition(".")[0]
    if names is None and not any(
        name.startswith(model) and name.endswith(_ENDINGS) for name in files.names()
    ):
        return torch.ones(2)
    return torch.cat([_read_scale(files, name) for name in names or spellings[0]])


def _read_scale(files: TensorFiles, name: str) -> Tensor:
    shape = files.shape(name)
    if math.prod(shape) != 1:
        raise StartupError(
            f"{name} in {files.folder} has shape {list(shape)}, and an FP8 cache takes one scale "
            "for all of a layer's heads",
            *_WAY_OUT,
        )
    scale = files.read(name, shape, torch.float32, torch.device("cpu")).view(1)
    if not 0 < float(scale) < math.inf:
        raise StartupError(
            f"{name} in {files.folder} is {float(scale)}, not a positive number", *_WAY_OUT
        )
    return scale


def _check_scheme(scheme: dict[str, Any]) -> None:
    served = {
        "type": "float",
        "num_bits": 8,
        "strategy": "tensor",
        "symmetric": True,
        "dynamic": False,
    }
    for key, value in served.items():
        if scheme.get(key) not in (None, value):
            raise StartupError(
                f"The checkpoint's kv_cache_scheme has {key} {scheme[key]!r}, and an FP8 cache "
                "takes one fixed scale for a layer's keys and one for its values",
                *_WAY_OUT,
            )
