"""Rank 0's side of new weights: all the checking and hashing that is done while steps go on."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from replique.errors import RequestError, StartupError
from replique.inference.config import WorkerConfig
from replique.inference.execution.commands import ReadWeights, TakeTensors
from replique.inference.models.config import served_spec
from replique.inference.models.digest import model_digest
from replique.inference.models.files import read_file
from replique.inference.models.manifest import Manifest, ManifestEditor
from replique.inference.models.spec import ModelSpec
from replique.runtime.hub import weight_files

PATH, TENSORS = "model_path", "named_tensors"
"""The fields that errors name."""

_Stamps = dict[Path, tuple[int, ...] | None]
_DIFFERENCES = {
    "head": "vocabulary, width or tying",
    "layers": "layers",
    "max_positions": "context length",
    "dtype": "dtype",
    "quantization": "quantisation",
}


@dataclass(frozen=True, slots=True)
class Update:
    command: ReadWeights | TakeTensors
    manifest: Manifest
    digest: str
    field_name: str
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    stamps: _Stamps = field(default_factory=dict)
    """Of its files, from before they were hashed."""

    def files_have_changed(self) -> bool:
        return _stamp(self.stamps) != self.stamps


class UpdateReader:
    def __init__(self, config: WorkerConfig, model: ModelSpec, folder: Path) -> None:
        self._config, self._model, self._folder = config, model, folder
        self._editor = ManifestEditor(model)

    def from_tensors(self, current: Manifest, named_tensors: Any) -> Update:
        return self._edit(current, _pairs(named_tensors), TENSORS, {})

    def from_disk(self, current: Manifest, given: str) -> Update:
        """A checkpoint's folder, or one safetensors file that has some of the weights."""
        try:
            is_own = given == self._config.model  # It may be a hub id.
            path = self._folder if is_own else Path(os.path.expanduser(given))  # noqa: PTH111
            if given and path.is_dir():
                return self._from_folder(current, path.resolve())
            if path.suffix == ".safetensors" and path.is_file():
                stamps = _stamp([path])
                return self._edit(current, list(read_file(path).items()), PATH, stamps)
        except StartupError as error:
            raise RequestError(PATH, error.message) from None
        except OSError as error:
            raise RequestError(PATH, str(error)) from None
        raise RequestError(PATH, f"{given!r:.200} is neither a folder nor a .safetensors file")

    def _from_folder(self, current: Manifest, folder: Path) -> Update:
        # prime-rl saves the weights alone.
        if has_config := (folder / "config.json").exists():
            self._check_config(folder)
        stamps = _stamp(weight_files(folder))
        manifest = Manifest.read(self._model, folder)
        if not has_config:
            self._editor.check_successor(current, manifest, PATH)
        digest = model_digest(self._model, manifest)
        return Update(ReadWeights(str(folder)), manifest, digest, PATH, stamps=stamps)

    def _check_config(self, folder: Path) -> None:
        model = served_spec(self._config, folder)
        for name in (each.name for each in fields(model)):
            if getattr(model, name) != getattr(self._model, name):
                way_out = "give a checkpoint of the served model"
                if name == "dtype":
                    way_out = f"save it in {self._model.dtype}, or start with that dtype set"
                difference = _DIFFERENCES.get(name, "architecture")
                raise RequestError(PATH, f"{folder} differs in its {difference}; {way_out}")

    def _edit(
        self, current: Manifest, named: list[tuple[str, Any]], field_name: str, stamps: _Stamps
    ) -> Update:
        tensors, tied, manifest = self._editor.edit(current, named, field_name)
        headers = {name: (str(each.dtype), tuple(each.shape)) for name, each in tensors.items()}
        digest = model_digest(self._model, manifest)
        return Update(TakeTensors(headers, tied), manifest, digest, field_name, tensors, stamps)


def _pairs(named_tensors: Any) -> list[tuple[str, Any]]:
    items = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    pairs = list(items) if isinstance(items, Iterable) else [items]
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise RequestError(TENSORS, "must be pairs of a name and a tensor, or a dict of them")
    if not pairs:
        raise RequestError(TENSORS, "is empty; a generator gives its tensors only once")
    return pairs


def _stamp(paths: Iterable[Path]) -> _Stamps:
    stamps: _Stamps = {}
    for path in paths:
        try:
            facts = path.stat()
            stamps[path] = facts.st_ino, facts.st_size, facts.st_mtime_ns
        except OSError:
            stamps[path] = None
    return stamps
