"""Makes a family's language model into a reward or embedding model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from replique.core.pooling import Activation, Method, Pooler, Task
from replique.errors import Setting, StartupError
from replique.inference.models.family import Config
from replique.inference.models.layers.pooling import PoolingHead
from replique.inference.models.pooler_config import apply_pooler_config, chooses_method
from replique.inference.models.pooling_kind import Kind
from replique.inference.models.sentence_transformers import read_pooling
from replique.inference.models.spec import ModelSpec
from replique.kernels.norm import NormSpec

_METHODS: dict[str, Method] = {"lasttoken": "last", "mean": "mean", "weightedmean": "weightedmean"}
_QWEN_STEP_TAG = 151651
"""`<extra_0>`, which ends each step for Qwen2.5-Math-PRM."""
_OWN_CODE = {
    "embedding": "AutoModel",
    "sequence": "AutoModelForSequenceClassification",
    "token": "AutoModelForTokenClassification",
}


def with_pooling_head(
    spec: ModelSpec, kind: Kind, config: Config, folder: Path, pooler_config: Mapping[str, Any]
) -> ModelSpec:
    _check_is_plain_decoder(kind, config)
    saved, norm = read_pooling(folder), spec.head.norm
    if kind == "embedding":
        pooler = Pooler(("embed", "token_embed"), norm.width, "normalize")
        if saved:
            pooler = replace(pooler, use_activation=saved.normalizes, wraps_text=saved.wraps_text)
            if not chooses_method(pooler_config):
                pooler = replace(pooler, method=_method(saved.mode))
        head = PoolingHead(norm, pooler)
    else:
        head = _classifier(kind, config, norm)
    head = replace(head, pooler=apply_pooler_config(head.pooler, pooler_config, spec.vocab_size))

    # Counted as tied, the LM head is not read and takes no memory of its own.
    names = spec.tensor_names
    unused = names.unused if spec.head.tied else (*names.unused, "lm_head.")
    return replace(
        spec,
        head=replace(spec.head, tied=True),
        layers=(*spec.layers, head),
        tensor_names=replace(names, unused=unused),
    )


def _check_is_plain_decoder(kind: Kind, config: Config) -> None:
    """Many such models keep a family's name and change its attention or its head."""
    for each in (config, config.get_text_config()):
        if getattr(each, "is_causal", None) is False:
            raise StartupError("is_causal is false, and only causal attention is supported.")
    if getattr(config, "classifier_from_token", None):
        raise StartupError(
            "classifier_from_token is not supported; use a checkpoint that has score.weight."
        )
    if code := (getattr(config, "auto_map", None) or {}).get(_OWN_CODE.get(kind)):
        raise StartupError(
            f"This model has code of its own ({code}), which is never run; if it computes the "
            "same as transformers' class, add ",
            Setting("--hf-overrides", '{"auto_map":null}'),
            ".",
        )


def _method(mode: str) -> Method:
    if mode not in _METHODS:
        raise StartupError(
            f"The pooling mode {mode} is not supported; use a model with {', '.join(_METHODS)}, "
            "or choose another as pooling_type in ",
            Setting("--pooler-config"),
            ".",
        )
    return _METHODS[mode]


def _classifier(kind: Kind, config: Config, norm: NormSpec) -> PoolingHead:
    if kind == "reward":
        tasks: tuple[Task, ...] = ("token_classify", "classify")
        return PoolingHead(norm, Pooler(tasks, 1, "sigmoid", use_activation=False), "relu", True)
    if kind == "process reward":
        pooler = Pooler(("token_classify",), 2, "softmax", step_tag_id=_QWEN_STEP_TAG)
        return PoolingHead(norm, pooler, "relu", bias=True)

    count = config.num_labels
    if count < 1:
        raise ValueError("num_labels must be positive")
    pooler = Pooler(("token_classify",), count, _activation(config))
    if kind == "token":
        return PoolingHead(
            norm, pooler, "linear", getattr(config, "token_classification_bias", True)
        )
    pad = config.get_text_config().pad_token_id
    pooler = replace(
        pooler,
        tasks=("classify", "token_classify"),
        pad_token_id=pad if isinstance(pad, int) and pad >= 0 else None,
        labels=tuple(str(config.id2label.get(index, f"LABEL_{index}")) for index in range(count)),
    )
    return PoolingHead(norm, pooler, "linear")


def _activation(config: Config) -> Activation:
    """The one that goes with the loss that it was trained under."""
    if config.problem_type == "regression":
        return "none"
    if config.problem_type == "multi_label_classification":
        return "sigmoid"
    saved = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn") or ""
    if saved and not config.problem_type:
        if saved.endswith(".Identity"):
            return "none"
        if not saved.endswith(".Sigmoid"):
            raise StartupError(
                f"The activation_fn {saved} is not supported; choose one by problem_type in ",
                Setting("--hf-overrides"),
                ".",
            )
        return "sigmoid"
    return "sigmoid" if config.num_labels == 1 else "softmax"
