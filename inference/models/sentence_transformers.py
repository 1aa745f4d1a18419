"""The files in which sentence-transformers says how a model's embeddings are pooled."""

import json
import logging
from pathlib import Path
from typing import NamedTuple

from replique.errors import StartupError
from replique.runtime.hub import read_json

logger = logging.getLogger(__name__)

_MODULES = ("Transformer", "Pooling", "Normalize")


class SavedPooling(NamedTuple):
    mode: str
    """As sentence-transformers names it. Several are joined by `+`."""
    normalizes: bool
    wraps_text: bool
    """Newer versions save this for any model that has a chat template."""


def read_modules(folder: Path) -> dict[str, str]:
    """The folder of each module in modules.json, by its class. Only its own lose their package."""
    path = folder / "modules.json"
    try:
        modules = {each["type"]: str(each["path"]) for each in json.loads(path.read_bytes())}
        return {
            kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind: place
            for kind, place in modules.items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"{path} is not a list of modules; download it again.") from error


def read_pooling(folder: Path) -> SavedPooling | None:
    """Refuses what would make our result differ from that of sentence-transformers."""
    modules = read_modules(folder)
    for name in modules:
        if name not in _MODULES:
            raise StartupError(
                f"The module {name} in {folder / 'modules.json'} is not supported; use a model "
                f"with no others than {', '.join(_MODULES)}."
            )
    settings = read_json(path := folder / "sentence_bert_config.json")
    for name in filter(settings.get, ("do_lower_case", "processing_kwargs")):
        raise StartupError(
            f"{name} in {path} is not supported; remove it, and prepare each input as it says."
        )
    if "Pooling" not in modules:
        return None
    path = folder / modules["Pooling"] / "config.json"
    if not (config := read_json(path)):
        raise StartupError(f"{path} is missing or empty; download the model again.")
    # Older versions have a flag for each mode.
    flagged = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = config.get("pooling_mode") or [_mode(key) for key in flagged] or "mean"
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if config.get("include_prompt") is False and mode != "lasttoken":
        mode += " without the prompt"
    return SavedPooling(
        mode, "Normalize" in modules, "message" in (settings.get("modality_config") or ())
    )


def warn_of_default_prompt(folder: Path) -> None:
    if name := read_json(folder / "config_sentence_transformers.json").get("default_prompt_name"):
        logger.warning(
            "sentence-transformers puts the prompt %r before each text, and this server does not; "
            "send it with the text.",
            name,
        )


def _mode(flag: str) -> str:
    return flag.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
