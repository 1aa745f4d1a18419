"""vLLM's `--pooler-config`: settings that replace those in a pooling model's files."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from replique.core.pooling import Method, Pooler, Task
from replique.errors import Setting, StartupError

_METHODS: dict[str, Method] = {"LAST": "last", "MEAN": "mean"}
_PER_TOKEN = ("ALL", "STEP")
_TYPES = {
    "pooling_type": (*_METHODS, *_PER_TOKEN),
    "seq_pooling_type": tuple(_METHODS),
    "tok_pooling_type": _PER_TOKEN,
}
_KNOWN = ("task", *_TYPES, "use_activation", "dimensions", "step_tag_id")
_HARMLESS = ("enable_flash_late_interaction",)


def apply_pooler_config(pooler: Pooler, given: Mapping[str, Any], vocab_size: int) -> Pooler:
    settings = {key: value for key, value in given.items() if value is not None}
    # Older versions of vLLM name the activation by its kind, and ignore the other kind's.
    for key in ("activation", "softmax") if pooler.classifies else ("normalize",):
        if key in settings:
            settings.setdefault("use_activation", settings[key])
    for key, value in settings.items():
        if key not in (*_KNOWN, *_HARMLESS, "activation", "softmax", "normalize") and value:
            raise _refusal(key, f"is not supported; the settings are {', '.join(_KNOWN)}")

    if (wanted := settings.get("use_activation")) is not None:
        if not isinstance(wanted, bool):
            raise _refusal("use_activation", "must be true or false")
        pooler = replace(pooler, use_activation=wanted)
    if "dimensions" in settings:
        if pooler.classifies:
            raise _refusal("dimensions", "is for embedding models; drop it")
        pooler = replace(pooler, dimensions=_number(settings, "dimensions", 1, pooler.width))
    if "step_tag_id" in settings:
        pooler = replace(pooler, step_tag_id=_number(settings, "step_tag_id", 0, vocab_size - 1))
    for key in filter(settings.__contains__, _TYPES):
        pooler = _with_type(pooler, key, str(settings[key]).upper())
    if "task" in settings:
        pooler = _with_default_task(pooler, "task", settings["task"])
    return pooler


def chooses_method(given: Mapping[str, Any]) -> bool:
    return any(str(given.get(key)).upper() in _METHODS for key in _TYPES)


def _with_type(pooler: Pooler, key: str, kind: str) -> Pooler:
    if kind not in _TYPES[key]:
        raise _refusal(key, f"{kind} is not supported; use {' or '.join(_TYPES[key])}")
    if kind in _METHODS:
        task: Task = "classify" if pooler.classifies else "embed"
        pooler = replace(pooler, method=_METHODS[kind], tasks=_distinct(*pooler.tasks, task))
    else:
        task = "token_classify" if pooler.classifies else "token_embed"
        if kind == "ALL":
            pooler = replace(pooler, step_tag_id=None)
        elif pooler.step_tag_id is None:
            raise _refusal(key, "STEP needs step_tag_id; give the token that ends a step")
    return _with_default_task(pooler, key, task) if key == "pooling_type" else pooler


def _with_default_task(pooler: Pooler, key: str, task: Any) -> Pooler:
    if task not in pooler.tasks:
        raise _refusal(key, f"{task} is not one of this model's; use {' or '.join(pooler.tasks)}")
    return replace(pooler, tasks=_distinct(task, *pooler.tasks))


def _distinct(*tasks: Task) -> tuple[Task, ...]:
    return tuple(dict.fromkeys(tasks))


def _number(settings: Mapping[str, Any], key: str, low: int, high: int) -> int:
    if type(value := settings[key]) is not int or not low <= value <= high:
        raise _refusal(key, f"must be a whole number from {low} to {high}")
    return value


def _refusal(key: str, reason: str) -> StartupError:
    return StartupError("In ", Setting("--pooler-config"), f", {key} {reason}.")
