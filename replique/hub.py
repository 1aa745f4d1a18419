"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from replique.errors import StartupError

_TEXT_FILES = ["*.json", "*.jinja"]


def resolve_model(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder that holds `model`, downloading it if need be."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    patterns = [*_TEXT_FILES, "model*.safetensors"] if weights else _TEXT_FILES
    return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's JSON files, or an empty dict if it has none."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read ({error}); download it again.") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} is not a JSON object; download it again.")
    return content
