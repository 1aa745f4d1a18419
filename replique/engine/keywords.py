"""`Engine`'s keyword arguments: the flags of `replique serve`, with underscores for dashes."""

import logging
from argparse import ArgumentTypeError, Namespace
from collections.abc import Mapping
from typing import Any

from replique.errors import Message, Setting, StartupError
from replique.settings.flags import Flag, log_level, suggest
from replique.settings.foreign import FOREIGN_FLAGS, ForeignFlag
from replique.settings.local import LOCAL_MODEL_FLAGS

_FLAGS = (
    *LOCAL_MODEL_FLAGS,
    Flag("--model --model-path", "A folder or a hub id."),
    Flag("--random-seed --seed", "Draws the seeds of prompts that have none.", int),
    Flag(
        "--log-level",
        "The level of the `replique` logger.",
        log_level,
    ),
)
_FOREIGN_FLAGS = (
    *FOREIGN_FLAGS,
    ForeignFlag(
        "--host --port --api-key --served-model-name --watchdog-timeout --max-queued-requests",
        "an Engine runs no server.",
    ),
    ForeignFlag(
        "--enable-cache-report --enable-prompt-tokens-details", "results always have cached_tokens."
    ),
    ForeignFlag("--skip-tokenizer-init", "a tokenizer is used if the model has one."),
    ForeignFlag("--base-gpu-id", "choose GPUs with CUDA_VISIBLE_DEVICES.", harmless_values=("0",)),
)

logger = logging.getLogger(__name__)


_ALL_FLAGS: tuple[Flag | ForeignFlag, ...] = (*_FOREIGN_FLAGS, *_FLAGS)
_KEYWORDS = {
    Setting(name).as_keyword(): flag
    for flag in _ALL_FLAGS
    for name in flag.names.split()
    if name.startswith("--")
}


def read_keywords(keywords: Mapping[str, Any]) -> Namespace:
    """The settings that the same flags would give. None leaves a setting at its default."""
    settings = {flag.dest: flag.default for flag in _FLAGS}
    set_by: dict[str, str] = {}
    for name, value in keywords.items():
        flag = _KEYWORDS.get(name)
        if flag is None:
            hint = suggest(name, _KEYWORDS) or "see `replique serve --help` for the settings."
            raise TypeError(f"Engine has no argument {name}; {hint}")
        if value is None:
            continue
        if isinstance(flag, ForeignFlag):
            _ignore_or_refuse(flag, name, value)
        elif (setting := _read(flag, name, value)) is not None:
            if set_by.setdefault(flag.dest, name) != name and settings[flag.dest] != setting:
                raise StartupError(f"{set_by[flag.dest]} and {name} disagree; give one of them.")
            settings[flag.dest] = setting
    if not settings["model"]:
        raise TypeError("Engine needs model_path, a folder or a hub id.")
    return Namespace(**settings)


def _read(flag: Flag, name: str, value: Any) -> Any:
    if flag.parse is None:
        if value not in (True, False):
            raise StartupError(f"{name} must be True or False, got {value!r}.")
        opposite = _KEYWORDS.get(f"no_{name}")
        if not value and isinstance(opposite, Flag):
            return opposite.value
        return flag.value if value else None
    text = str(value).removeprefix("torch.") if name == "dtype" else str(value)
    try:
        return flag.parse(text)
    except ArgumentTypeError as error:
        raise StartupError(f"{name} {error}.") from None
    except ValueError:
        raise StartupError(f"{name} cannot be {value!r}.") from None


def _ignore_or_refuse(flag: ForeignFlag, name: str, value: Any) -> None:
    if value is False:
        return
    reason = Message(flag.reason).with_keywords()
    if not flag.is_harmless(str(value)):
        raise StartupError(f"{name}={value!r} is not supported: {reason}")
    logger.warning(f"Engine: {name} has no effect: {reason}")
