"""From a folder's config.json to a `ModelSpec`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from replique.errors import Setting, StartupError
from replique.inference.config import PoolingFlags, WorkerConfig
from replique.inference.models.families import find_family
from replique.inference.models.family import Family
from replique.inference.models.files import TensorFiles
from replique.inference.models.formats import check_other_labels, read_quantization
from replique.inference.models.formats.kv_cache import with_cache_dtype
from replique.inference.models.overrides import apply_overrides
from replique.inference.models.pooling import with_pooling_head
from replique.inference.models.pooling_kind import pooling_kind
from replique.inference.models.spec import ModelSpec
from replique.runtime.hub import other_format, read_json, weight_files

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_AS_STORED = PoolingFlags()


def served_spec(config: WorkerConfig, folder: Path) -> ModelSpec:
    """The folder's model under a worker's settings."""
    settings = config.dtype, config.quantization, config.hf_overrides, config.pooling
    return read_model_spec(folder, *settings, config.kv_cache_dtype)


def read_model_spec(
    folder: Path,
    dtype: str = "auto",
    quantization: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    pooling: PoolingFlags = _AS_STORED,
    kv_cache_dtype: str = "auto",
) -> ModelSpec:
    """Read config.json through transformers, which knows each architecture's defaults."""
    path = folder / "config.json"
    stored = read_json(path)
    if not stored:
        others = other_format(each.name for each in folder.glob("*"))
        raise StartupError(
            f"{folder} has no config.json{others}; give a model in transformers' format."
        )
    stored = apply_overrides(stored, overrides or {})
    kind, stem = pooling_kind(folder, stored, pooling)
    family = find_family(stored, stem)
    # A text model that was cut out of its wrapper may keep its type. transformers would then give
    # it the default text config, and read none of its own settings.
    text_type = f"{stored['model_type']}_text"
    if text_type in family.model_types and not stored.get("text_config"):
        stored["model_type"] = text_type
    if kind:
        family = replace(family, tensor_names=replace(family.tensor_names, bare=True))
    if dtype != "auto" and dtype not in _DTYPES:
        raise StartupError(f"dtype {dtype!r} is not supported; use auto, {', '.join(_DTYPES)}.")
    if dtype == "float16" and family.overflows_float16:
        raise StartupError(
            f"The activations of {stored['model_type']} overflow float16; use ",
            Setting("--dtype", "bfloat16"),
            ".",
        )

    from transformers import AutoConfig

    try:
        check_other_labels(folder, stored)
        # Early versions of compressed-tensors wrote the second.
        declared = stored.pop("quantization_config", None) or stored.pop("compression_config", None)
        declared = (stored.get("text_config") or {}).pop("quantization_config", None) or declared
        scheme = read_quantization(folder, declared, quantization, family.tensor_names)
        if scheme and scheme.method == "mxfp4" and stored["model_type"] != "gpt_oss":
            raise StartupError(
                "MXFP4 is supported only in the experts of gpt-oss; use another copy."
            )
        config = AutoConfig.for_model(**stored)
        if not scheme and isinstance(config.dtype, torch.dtype) and config.dtype.itemsize < 2:
            raise StartupError(
                f"Weights in {config.dtype} without a quantization_config are not supported; "
                "use a copy that has one, or is in 16 bits."
            )
        model = family.build(config)
        spec = ModelSpec(
            model.head,
            with_cache_dtype(model.layers, kv_cache_dtype, declared),
            model.max_positions,
            _DTYPES.get(dtype) or _own_dtype(config, folder, family),
            scheme,
            family.tensor_names,
        )
        if kind:
            return with_pooling_head(spec, kind, config, folder, pooling.pooler_config or {})
        return spec
    except StartupError:
        raise
    except Exception as error:  # transformers' validators raise classes of their own.
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        cause = " ".join(cause.split()).rstrip(".")
        if overrides:
            raise StartupError(
                f"{path} is invalid with ", Setting("--hf-overrides"), f" ({cause}); correct them."
            ) from error
        raise StartupError(f"{path} is invalid ({cause}); correct or download it again.") from error


def _own_dtype(config: Any, folder: Path, family: Family) -> torch.dtype:
    dtype = config.dtype or config.get_text_config().dtype
    files = weight_files(folder)
    if dtype is None and files and all(path.exists() for path in files):
        dtype = TensorFiles(folder, family.tensor_names).dtype("model.norm.weight")
    if dtype == torch.float16 and family.overflows_float16:
        return torch.bfloat16
    return dtype if dtype in _DTYPES.values() else torch.bfloat16
