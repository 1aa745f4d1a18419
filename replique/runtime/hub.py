"""Finding a model's files, in a folder or on the Hugging Face hub.

A model that is already downloaded is found by reading the hub's cache alone: no lock, no write and
no request. So many jobs can share one cache, and a restart never picks up new weights unasked.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from replique.errors import StartupError

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_WEIGHTS_FILE = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_LEGACY_TOKENS = "added_tokens.json"
"""Fetched with the rest, but a cached model without it is complete: it rarely adds anything."""
_TEXT_FILES = (
    _LEGACY_TOKENS,
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "hf_quant_config.json",
    "modules.json",
    "quant_config.json",
    "quantize_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_TEXT_IN_FOLDERS = re.compile(r"additional_chat_templates/.*|\d+_Pooling/config\.json")
_OTHER_FORMATS = {
    r".*\.gguf": "GGUF",
    r"consolidated.*\.safetensors": "Mistral's own format",
    r"pytorch_model.*\.bin|.*\.pth?": "PyTorch's pickle format",
    r".*\.onnx": "ONNX",
    r"openvino_model\.xml": "OpenVINO",
}


IndexCheck = Callable[[Iterable[str]], None]


class _Repo(NamedTuple):
    name: str
    main_file: str
    cache_dir: str | None


def resolve_model(
    model: str,
    revision: str | None = None,
    *,
    weights: bool = True,
    cache_dir: str | None = None,
    main_file: str = "config.json",
    check_index: IndexCheck | None = None,
) -> Path:
    """The folder that holds `model`, downloading it if need be.

    `main_file` is the one that a repository must have: tokenizer.json, for a tokenizer alone.
    `check_index` gets the tensors' names from the index, if there is one, before they are fetched.
    """
    repo = _Repo(model, main_file, cache_dir and os.path.expanduser(cache_dir))  # noqa: PTH111
    try:
        path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib's fails without a home)
        if model and path.is_dir():
            return path
        if path.is_file():
            raise StartupError(
                f"{model} is a file{other_format([path.name])}; give the folder that holds "
                f"{main_file}."
            )
        if not _HUB_ID.fullmatch(model):
            raise StartupError(f"{model!r} is neither a folder nor a hub id such as owner/name.")
        snapshot = _cached_snapshot(repo, revision)
        if snapshot and _holds(snapshot, _expected_text(repo, snapshot), weights):
            return snapshot
    except OSError as error:
        raise StartupError(f"{model} cannot be read ({error}); check its permissions.") from error
    try:
        # A partial snapshot is completed at its own commit, so that its files belong together.
        return _download(repo, snapshot.name if snapshot else revision, weights, check_index)
    except StartupError:
        raise
    except Exception as error:
        problem = _explain(error, repo, revision)
        # Other programs fetch only the files that they read, which may be enough for us too.
        if snapshot and _holds(snapshot, (main_file, *_TOKENIZER_FILES), weights):
            missing = [
                name for name in _expected_text(repo, snapshot) if not (snapshot / name).exists()
            ]
            logger.warning("Going on without %s, since %s", ", ".join(missing), problem)
            return snapshot
        raise StartupError(problem) from error


def resolve_adapter(adapter: str, cache_dir: str | None = None) -> Path:
    """The same for a PEFT adapter. Its reader reports whatever the folder lacks."""
    path = os.path.expanduser(adapter)  # noqa: PTH111
    if os.path.exists(path) or not _HUB_ID.fullmatch(adapter):  # noqa: PTH110 (pathlib's raises)
        return Path(path)
    from huggingface_hub import snapshot_download

    repo = _Repo(adapter, ADAPTER_CONFIG, cache_dir and os.path.expanduser(cache_dir))  # noqa: PTH111
    if (snapshot := _cached_snapshot(repo, None)) and (snapshot / ADAPTER_WEIGHTS).exists():
        return snapshot
    try:
        wanted = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
        return Path(snapshot_download(adapter, cache_dir=repo.cache_dir, allow_patterns=wanted))
    except Exception as error:
        raise StartupError(_explain(error, repo, None)) from error


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a checkpoint. Its index may name some that are gone."""
    present = [path.name for path in folder.glob("*.safetensors*")]
    return [folder / name for name in _weight_names(folder, present)]


def other_format(files: Iterable[str]) -> str:
    """For an error: what these files are, if they are no model that we read."""
    names = list(files)
    if any(name.startswith("adapter_model.") for name in names):
        return ", and is a LoRA adapter, which is loaded beside its base model (docs/lora.md)"
    for pattern, kind in _OTHER_FORMATS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return f", and {kind} is not supported"
    return ""


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's JSON files, or an empty dict if it has none."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(
            f"{path} cannot be read ({error}); correct it or download it again."
        ) from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} is not a JSON object; download it again.")
    return content


def _weight_names(folder: Path, names: Collection[str]) -> list[str]:
    """Which of `names` hold the weights. The index, if there is one, must be in `folder`."""
    if _WEIGHTS_INDEX in names:
        shards = sorted(set(_weight_map(folder).values()))
        # An index beside a single file is stale, unless it adds to it, as with an MTP layer.
        if _WEIGHTS_FILE in shards or _WEIGHTS_FILE not in names:
            return shards
    if _WEIGHTS_FILE in names:
        return [_WEIGHTS_FILE]
    # Quantisers choose their own names, such as gptq_model-4bit-128g.safetensors.
    found = [name for name in names if re.fullmatch(r"[^/]+\.safetensors", name)]
    return sorted(name for name in found if not name.startswith(("consolidated", "adapter", ".")))


def _weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's file, by its name."""
    places = read_json(folder / _WEIGHTS_INDEX).get("weight_map")
    if not isinstance(places, dict):
        raise StartupError(f"{folder / _WEIGHTS_INDEX} has no weight_map; download it again.")
    return {name: str(file) for name, file in places.items()}


def _text_names(names: Collection[str]) -> list[str]:
    return [name for name in names if name in _TEXT_FILES or _TEXT_IN_FOLDERS.fullmatch(name)]


def _cached_snapshot(repo: _Repo, revision: str | None) -> Path | None:
    from huggingface_hub import errors, try_to_load_from_cache

    with suppress(errors.HFValidationError):  # The download explains a bad name.
        found = try_to_load_from_cache(repo.name, repo.main_file, repo.cache_dir, revision)
        if isinstance(found, str):
            return Path(found).parent
    return None


def _expected_text(repo: _Repo, snapshot: Path) -> list[str]:
    """From the commit's file list, which recent hub clients store, or else the usual files."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError):
        files = get_cached_repo_tree(repo.name, revision=snapshot.name, cache_dir=repo.cache_dir)
        names = [file.path for file in files if file.path != _LEGACY_TOKENS]
        return [repo.main_file, *_text_names(names)]
    # A program that fetched the weights also fetched the generation config, if there is one.
    lacks_weights = repo.main_file == "config.json" and not weight_files(snapshot)
    return [
        repo.main_file,
        *_TOKENIZER_FILES,
        *(["generation_config.json"] if lacks_weights else []),
    ]


def _holds(snapshot: Path, names: Collection[str], weights: bool) -> bool:
    needed = [snapshot / name for name in names]
    if weights:
        shards = weight_files(snapshot)
        unindexed = not (snapshot / _WEIGHTS_INDEX).exists()
        if not shards or (unindexed and "-of-" in shards[0].name):
            return False
        needed += shards
    return all(path.exists() for path in needed)


def _download(
    repo: _Repo, revision: str | None, weights: bool, check_index: IndexCheck | None
) -> Path:
    from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download

    model, main_file, cache_dir = repo
    listing = HfApi().model_info(model, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    names = [file.rfilename for file in listing.siblings or ()]
    if main_file not in names:
        raise StartupError(
            f"{model} has no {main_file}{other_format(names)}; choose a model in transformers' "
            "format."
        )
    # Fetching by the revision's name records its commit in the cache, for later starts.
    folder = Path(hf_hub_download(model, main_file, revision=revision, cache_dir=cache_dir)).parent
    wanted = ["config.json", *_text_names(names)]  # It may name the tokenizer's class.
    if weights:
        if _WEIGHTS_INDEX in names:
            hf_hub_download(model, _WEIGHTS_INDEX, revision=folder.name, cache_dir=cache_dir)
        shards = _weight_names(folder, names)
        if not shards:
            raise StartupError(
                f"{model} has no safetensors weights{other_format(names)}; choose another copy."
            )
        if lacking := set(shards) - set(names):
            raise StartupError(
                f"{model} lacks {min(lacking)}, which its {_WEIGHTS_INDEX} names; choose another "
                "copy."
            )
        if check_index and _WEIGHTS_INDEX in names:
            check_index(name for name, file in _weight_map(folder).items() if file in shards)
        wanted += shards
    snapshot_download(model, revision=folder.name, cache_dir=cache_dir, allow_patterns=wanted)
    return folder


def _explain(error: Exception, repo: _Repo, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    model = repo.name
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated; accept its terms on the hub and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision!r}; give a branch, a tag or a commit."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{model} is neither a folder nor a model on the hub; "
            "check the name, or set HF_TOKEN if it is private."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{model} is not fully downloaded; unset HF_HUB_OFFLINE or give a local folder."
    if isinstance(error, OSError) and error.errno:
        place = repo.cache_dir or constants.HF_HUB_CACHE
        way_out = "choose" if repo.cache_dir else "set HF_HOME to"
        return (
            f"{model} cannot be saved in {place} ({error.strerror}); "
            f"{way_out} a writable folder with enough room."
        )
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return (
        f"{model} cannot be downloaded ({cause}); check the name and the network, or give a folder."
    )
