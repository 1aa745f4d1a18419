"""One file for each family of models. Each has a `FAMILY`, and is found by being here."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from replique.errors import StartupError
from replique.inference.models.family import Family


@cache
def families() -> list[Family]:
    return [import_module(f"{__name__}.{each.name}").FAMILY for each in iter_modules(__path__)]


def find_family(config: dict[str, Any], stem: str = "") -> Family:
    """`stem` is the family's part of an architecture that has another head, such as `Llama`."""
    kind, named = config.get("model_type"), config.get("architectures")
    known = [name for family in families() for name in family.architectures]
    # Early checkpoints write LLaMAForCausalLM, and merged ones may name a relative of their type.
    is_known = any(name.lower() in str(named).lower() for name in known)
    if not named or is_known or f"{stem}ForCausalLM" in known:
        for family in families():
            if kind in family.model_types:
                return family
    name = named[0] if named and isinstance(named, list) else "This architecture"
    raise StartupError(
        f"{name} (model_type {kind!r}) is not supported; use one of {', '.join(known)}."
    )
