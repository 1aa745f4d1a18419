"""A model's part of the fingerprint: its weights, and every setting that shapes its arithmetic."""

import dataclasses
import hashlib
import json
from dataclasses import MISSING, Field
from typing import Any

import torch

from replique.inference.models.manifest import Manifest
from replique.inference.models.spec import ModelSpec


def model_digest(spec: ModelSpec, manifest: Manifest) -> str:
    settings = canonical([spec.head, spec.layers, spec.dtype, spec.quantization])
    text = json.dumps([settings, manifest.digest()], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def canonical(value: Any) -> Any:
    """As plain data. Fields at their defaults are left out, so a new one changes no old digest."""
    if isinstance(value, list | tuple):
        return [canonical(each) for each in value]
    if not dataclasses.is_dataclass(value):
        return str(value) if isinstance(value, torch.dtype) else value
    fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    defaults = {each.name: _default(each) for each in dataclasses.fields(value)}
    changed = {name: canonical(each) for name, each in fields.items() if each != defaults[name]}
    return [type(value).__name__, changed]


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
