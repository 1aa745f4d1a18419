"""A model's part of the fingerprint: its weights, and every setting that shapes its arithmetic."""

import dataclasses
import hashlib
import json
from dataclasses import MISSING, Field, asdict, replace
from pathlib import Path
from typing import Any

import torch

from replique.inference.models import random_tensors
from replique.inference.models.files import TensorFiles
from replique.inference.models.layers.attention import Attention
from replique.inference.models.layers.experts import Experts
from replique.inference.models.layers.mlp import MLP
from replique.inference.models.spec import ModelSpec


def model_digest(spec: ModelSpec, folder: Path, dummy: bool) -> str:
    if dummy:  # Random weights come from torch's generator.
        content = f"dummy {random_tensors.VERSION} {torch.__version__}"
    else:
        content = TensorFiles(folder, spec.tensor_names).digest()
    settings = _flat(spec) or canonical([spec.head, spec.layers, spec.dtype, spec.quantization])
    text = json.dumps([settings, content], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def canonical(value: Any) -> Any:
    """As plain data. Fields at their defaults are left out, so a new one changes no old digest."""
    if isinstance(value, list | tuple):
        return [canonical(each) for each in value]
    if not dataclasses.is_dataclass(value):
        return value
    fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    defaults = {each.name: _default(each) for each in dataclasses.fields(value)}
    return {name: canonical(each) for name, each in fields.items() if each != defaults[name]}


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _flat(spec: ModelSpec) -> dict[str, Any] | None:
    """The shorter form of a model whose blocks differ only in their windows and use of experts."""
    attentions = [each for each in spec.layers if isinstance(each, Attention)]
    if len({replace(each, name="", window=0) for each in attentions}) != 1:
        return None
    head, attention, experts = spec.head, attentions[0], None
    sparse = {n: each for n, each in enumerate(spec.layers[1::2]) if isinstance(each, Experts)}
    for each in sparse.values():
        experts = {
            "count": each.routing.experts,
            "top_k": each.routing.top_k,
            "width": each.width,
            "renormalize": each.routing.renormalize,
            "layers": list(sparse),
        }
    return {
        "dtype": spec.dtype,
        "quantization": asdict(spec.quantization)
        if dataclasses.is_dataclass(spec.quantization)
        else None,
        "vocab_size": head.vocab_size,
        "layers": len(attentions),
        "hidden_size": head.norm.width,
        "norm_epsilon": head.norm.epsilon,
        "tied_embedding": head.tied,
        "query_heads": attention.query_heads,
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "head_norms": attention.head_norm is not None,
        "rotary": asdict(attention.rotary),
        "windows": [each.window for each in attentions],
        "mlp_width": spec.intermediate_size,
        "experts": experts,
        "qkv_bias": attention.qkv_bias,
        "output_bias": attention.output_bias,
        "mlp_bias": any(each.bias for each in spec.layers if isinstance(each, MLP)),
        "embedding_scale": head.embedding_scale,
        "attention_scale": attention.scale,
        "residual_scale": attention.residual_scale,
        "logit_scale": head.logit_scale,
    }
