"""A folder's tokenizer as transformers builds it, since other servers' prompts come from that.

transformers does more than read tokenizer.json: the tokenizer's class may replace its steps, and
three other files may add tokens. The result is again a tokenizer.json, which `tokenizers` runs.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from codecs import BOM_UTF8
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from replique.errors import StartupError
from replique.runtime.hub import read_json

_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")


class LoadedTokenizer(NamedTuple):
    source: str
    """In the format of tokenizer.json."""
    special_tokens: dict[str, str]
    """Such as `bos_token`, which chat templates print."""
    eos_token_id: int | None
    split_special_tokens: bool


def load_tokenizer(folder: Path) -> LoadedTokenizer:
    digest = hashlib.sha256(b"\0".join(_read_files(folder).values())).digest()
    return _load(folder, digest)


def _read_files(folder: Path) -> dict[str, bytes]:
    """All that transformers is shown: plain UTF-8, with no mention of the model's own code."""
    try:
        files = {"tokenizer.json": (folder / "tokenizer.json").read_bytes().removeprefix(BOM_UTF8)}
    except FileNotFoundError:
        raise StartupError(
            f"{folder} has no tokenizer.json; save a fast tokenizer there."
        ) from None
    except OSError as error:
        raise StartupError(f"{error.filename} cannot be read ({error.strerror}).") from error
    settings = {name: read_json(folder / name) for name in _SETTINGS_FILES}
    settings["tokenizer_config.json"].pop("auto_map", None)
    config = read_json(folder / "config.json")
    settings["config.json"] = {key: config[key] for key in _CONFIG_KEYS if key in config}
    return files | {name: json.dumps(content).encode() for name, content in settings.items()}


@lru_cache(maxsize=1)  # One process asks for its tokenizer and then for its vocabulary.
def _load(folder: Path, digest: bytes) -> LoadedTokenizer:
    with tempfile.TemporaryDirectory(prefix="replique-tokenizer-") as scratch:
        for name, content in _read_files(folder).items():
            Path(scratch, name).write_bytes(content)
        # Importing transformers imports torch, which takes 3 s and 300 MB more.
        loaded = _build(scratch) if sys.modules.get("torch") else _build_without_torch(scratch)
    if isinstance(loaded, str):
        raise StartupError(
            f"The tokenizer in {folder} cannot be loaded ({loaded}); "
            "check its tokenizer.json and tokenizer_config.json."
        )
    return loaded


def _build(folder: str) -> LoadedTokenizer | str:
    """The tokenizer, or why there is none."""
    try:
        from transformers import AutoTokenizer, TokenizersBackend

        tokenizer = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, mistral_format=False
        )
        # DeepSeek's Llamas name a SentencePiece class for byte-level tokens, which would lose
        # every space. transformers knows such models by their hub ids, and a folder has none.
        stored = json.loads(Path(folder, "tokenizer.json").read_bytes()).get("decoder")
        if ("ByteLevel" in str(stored)) != (
            "ByteLevel" in str(tokenizer.backend_tokenizer.decoder)
        ):
            tokenizer = TokenizersBackend.from_pretrained(folder, local_files_only=True)
        return LoadedTokenizer(
            tokenizer.backend_tokenizer.to_str(),
            {name: str(token) for name, token in tokenizer.special_tokens_map.items()},
            tokenizer.eos_token_id,
            bool(tokenizer.split_special_tokens),
        )
    except Exception as error:  # A bad file can make these libraries raise anything.
        return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _build_without_torch(folder: str) -> LoadedTokenizer | str:
    # The caller may have found this package or its libraries through paths only it knows.
    paths = os.pathsep.join([*map(str, sys.path), str(Path(__file__).parents[2])])
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, folder],
        env=os.environ | {"PYTHONPATH": paths},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if child.returncode:
        return f"its loader exited with status {child.returncode}"
    loaded = json.loads(Path(folder, "loaded.json").read_bytes())
    return loaded if isinstance(loaded, str) else LoadedTokenizer(*loaded)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    Path(sys.argv[1], "loaded.json").write_text(json.dumps(_build(sys.argv[1])))
