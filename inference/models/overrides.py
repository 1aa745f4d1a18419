"""`--hf-overrides`: values that replace those in a checkpoint's config.json."""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from replique.errors import Setting, StartupError
from replique.runtime.hub import read_json

logger = logging.getLogger(__name__)

_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
_KEPT_ROPE_PARAMETERS = (
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
)
"""They belong to the model, whatever scaling is chosen."""


def apply_overrides(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, a value is replaced whole, but a nested config such as text_config is updated."""
    if isinstance(stored.get("text_config"), dict):
        overrides = _also_for_text_model(overrides)
    config = {**stored, **overrides}
    for key in overrides.keys() & stored.keys():
        is_nested_config = key.endswith("_config") and key != "quantization_config"
        if is_nested_config and isinstance(stored[key], dict) and isinstance(overrides[key], dict):
            config[key] = apply_overrides(stored[key], overrides[key])
    if "torch_dtype" in overrides:
        config["dtype"] = config.pop("torch_dtype")
    if overrides.keys() & _ROPE_KEYS:
        config.pop("rope_scaling", None)
        config["rope_parameters"] = _rope_parameters(stored, overrides)
    return config


def _also_for_text_model(overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    """A multimodal wrapper has no RoPE or layers of its own, so those mean its text model's."""
    own = overrides.get("text_config", {})
    passed_on = {
        key: value
        for key, value in overrides.items()
        if not key.endswith("_config") and key not in ("model_type", "architectures")
    }
    kept = {key: value for key, value in overrides.items() if key not in _ROPE_KEYS}
    return {**kept, "text_config": passed_on | own} if isinstance(own, dict) else overrides


def warn_of_unknown_overrides(folder: Path, overrides: Mapping[str, Any] | None) -> None:
    """transformers silently keeps any key, so a misspelt one would go unnoticed."""
    if not overrides:
        return
    from transformers import AutoConfig

    stored = read_json(folder / "config.json")
    defaults = AutoConfig.for_model(overrides.get("model_type") or stored["model_type"]).to_dict()
    known = {*_ROPE_KEYS, "torch_dtype", "quantization_config", "num_labels", *defaults, *stored}
    known |= {*(defaults.get("text_config") or ()), *(stored.get("text_config") or ())}
    for key in sorted({*overrides, *(overrides.get("text_config") or ())} - known):
        logger.warning(
            "The override of %s has no effect: this model's config has no such key.", key
        )


def _rope_parameters(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """transformers has two sets of names for these, and given both it silently drops one."""
    if str(stored.get("model_type")).startswith("gemma"):
        return _rope_parameters_by_layer(overrides)
    parameters = dict(stored.get("rope_scaling") or stored.get("rope_parameters") or {})
    for key in ("rope_parameters", "rope_scaling"):
        if key in overrides:
            given = overrides[key] or {"rope_type": "default"}
            if not isinstance(given, dict):
                raise StartupError(Setting("--hf-overrides"), f" must give {key} as an object.")
            if "rope_type" in given or "type" in given:
                parameters = {k: v for k, v in parameters.items() if k in _KEPT_ROPE_PARAMETERS}
            parameters |= given
    if "rope_theta" in overrides:
        parameters["rope_theta"] = overrides["rope_theta"]
    return parameters


def _rope_parameters_by_layer(overrides: Mapping[str, Any]) -> dict[str, Any]:
    given, kinds = overrides.get("rope_parameters"), {"sliding_attention", "full_attention"}
    if (
        len(overrides.keys() & _ROPE_KEYS) > 1
        or not isinstance(given, dict)
        or given.keys() != kinds
    ):
        raise StartupError(
            Setting("--hf-overrides"),
            " must give Gemma's rope_parameters under sliding_attention and full_attention.",
        )
    return copy.deepcopy(given)  # transformers edits it.
