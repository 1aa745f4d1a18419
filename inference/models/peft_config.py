"""A PEFT adapter's adapter_config.json: each option is honoured, or refused by name."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from replique.errors import StartupError

MERGE = "merge the adapter into the model with merge_and_unload"
_HONOURED = (
    "peft_type r lora_alpha rank_pattern alpha_pattern use_rslora init_lora_weights "
    "target_modules exclude_modules layers_to_transform layers_pattern"
)
_WITHOUT_EFFECT = (
    # Descriptions, and what steers training alone.
    "auto_mapping base_model_name_or_path revision task_type peft_version inference_mode "
    "lora_dropout runtime_config megatron_config megatron_core velora_config "
    # Details of options that are looked at themselves.
    "loftq_config eva_config corda_config astra_config lora_ga_config qalora_group_size "
    # PEFT overrules the first for nn.Linear. The others count only by the tensors that they add.
    "fan_in_fan_out bias modules_to_save ensure_weight_tying"
)
_REFUSED = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on lora_B",
    "target_parameters": "LoRA on experts and other bare parameters",
    "trainable_token_indices": "a trained embedding",
    "layer_replication": "a model with repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""Values of `init_lora_weights`. PiSSA, OLoRA, LoftQ and others also change the model's weights."""
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\\?\.(?![*+?])")
"""What torch.compile, activation checkpointing and FSDP add to a name, or to a pattern for one."""


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


class PeftConfig:
    """Modules have PEFT's names, `unwrapped`. A value of the wrong kind is a `StartupError`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {name: _with_unwrapped_names(value) for name, value in values.items()}
        # EVA writes a pattern for each layer, which can be more than `re` keeps compiled.
        self._compile = cache(_compile)
        if (kind := values.get("peft_type", "LORA")) != "LORA":
            raise _refusal("peft_type", f"is {kind!r:.50}, and only LORA is supported; {MERGE}")
        known = f"{_HONOURED} {_WITHOUT_EFFECT}".split()
        for name in (name for name, value in values.items() if value and name not in known):
            if name in _REFUSED:
                raise _refusal(name, f"is set, and {_REFUSED[name]} is not supported; {MERGE}")
            raise _refusal(name, f"is unknown; remove it if it changes no output, or {MERGE}")
        if values.get("use_rslora") not in (None, True, False):
            raise _refusal("use_rslora", "must be true or false")
        init = values.get("init_lora_weights")
        if (init.lower() if isinstance(init, str) else init) not in _KEEP_THE_BASE:
            raise _refusal(
                "init_lora_weights",
                f"is {init!r:.50}, which changes the model's own weights too; save the adapter "
                f"with path_initial_model_for_weight_conversion, or {MERGE}",
            )

    def targets(self, module: str) -> bool:
        if self._matches("exclude_modules", module):
            return False
        wanted = self._values.get("target_modules")
        # Without a list, the file's tensors are those of PEFT's choice.
        if wanted is None or (isinstance(wanted, str) and wanted.lower() == "all-linear"):
            return True
        if not self._matches("target_modules", module):
            return False
        return isinstance(wanted, str) or module in wanted or self._in_chosen_layer(module)

    def rank(self, module: str) -> float:
        return self._number("r", "rank_pattern", module)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self._values.get("use_rslora") else rank
        return self._number("lora_alpha", "alpha_pattern", module) / divisor

    def cause_of(self, tensor: str) -> str:
        """Why PEFT saved a tensor that is neither a lora_A nor a lora_B, and the way out."""
        if any(f"{each}." in tensor for each in self._list("modules_to_save", str)):
            return f"modules_to_save is not supported; {MERGE}"
        if tensor.endswith(".bias") and self._values.get("bias", "none") != "none":
            return f"a bias other than 'none' is not supported; {MERGE}"
        if re.search(r"\b(embed_tokens\w*|lm_head)\.", tensor):
            return f"an adapter cannot change the embedding or lm_head; {MERGE}"
        return f"only the lora_A and lora_B of linear layers are supported; {MERGE}"

    def _matches(self, option: str, module: str) -> bool:
        if isinstance(pattern := self._values.get(option), str):
            return bool(self._compile(option, pattern).fullmatch(module))
        return any(f".{module}".endswith(f".{each}") for each in self._list(option, str))

    def _in_chosen_layer(self, module: str) -> bool:
        if not (layers := self._list("layers_to_transform", int)):
            return True
        names = [each for each in self._list("layers_pattern", str) if each]
        for before in [rf"(?:^|.*?\.){name}" for name in names] or [r".*?\.[^.]*"]:
            pattern = self._compile("layers_pattern", rf"{before}\.(?P<layer>\d+)\.")
            if found := pattern.match(module):
                return int(found["layer"]) in layers
        return False

    def _number(self, option: str, by_pattern: str, module: str) -> float:
        patterns = self._values.get(by_pattern) or {}
        if not isinstance(patterns, dict):
            raise _refusal(by_pattern, "must map modules to numbers")
        value = self._values.get(option, 8)
        for pattern, own in patterns.items():
            if self._compile(by_pattern, rf"(.*\.)?({pattern})$").match(module):
                option, value = by_pattern, own
                break
        if type(value) not in (int, float) or not abs(value) < 2**63:
            raise _refusal(option, f"has {value!r:.50} where a number belongs")
        return float(value)

    def _list(self, option: str, kind: type) -> list[Any]:
        value = self._values.get(option)
        items = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(each) is kind for each in items):
            raise _refusal(option, f"must be a list of {kind.__name__}")
        return items


def _with_unwrapped_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {unwrapped(name): each for name, each in value.items()}
    if isinstance(value, list):
        return [unwrapped(each) if isinstance(each, str) else each for each in value]
    return unwrapped(value) if isinstance(value, str) else value


def _compile(option: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise _refusal(option, f"is not a valid regular expression ({error})") from None


def _refusal(option: str, problem: str) -> StartupError:
    return StartupError(f"{option:.100} in adapter_config.json {problem}.")
