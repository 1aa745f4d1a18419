"""Rank 0's loaded adapters. They stay in the host's memory, and go to the device when needed."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from replique.core.adapters import NAME, PATH, Adapter, UnknownAdapterError
from replique.core.control import ControlState
from replique.errors import Message, RequestError, Setting, StartupError
from replique.inference.config import WorkerConfig
from replique.inference.models.peft_files import AdapterWeights, MissingFilesError, read_adapter
from replique.inference.models.spec import ModelSpec
from replique.runtime.hub import resolve_adapter


class LoadedAdapter(NamedTuple):
    path: str
    weights: AdapterWeights


Adapters = Mapping[str, LoadedAdapter]
"""By name."""


def describe(adapters: Adapters) -> tuple[Adapter, ...]:
    return tuple(Adapter(name, each.path, each.weights.digest) for name, each in adapters.items())


class AdapterReader:
    def __init__(self, config: WorkerConfig, model: ModelSpec) -> None:
        self._config, self._model = config, model
        self._own_folders: dict[str, Path] = {}
        """Those of the start, by path. Only these may be hub ids."""

    def read_at_start(self) -> Adapters:
        state = ControlState()
        for name, path in (self._config.lora_modules or {}).items():
            try:
                state = state.load_adapter(name, path)
            except RequestError as error:
                raise StartupError(Setting("--lora-modules"), f": {error}.") from None
        adapters = {}
        for each in state.adapters:
            try:
                self._own_folders[each.path] = resolve_adapter(each.path, self._config.download_dir)
                adapters[each.name] = LoadedAdapter(each.path, self._read(each.path))
            except StartupError as error:
                cause = f"Adapter {each.name!r} cannot be used. "
                raise StartupError(cause, error.message) from None
        return adapters

    def read(self, wanted: Iterable[Adapter], held: Adapters) -> Adapters:
        """Content that is already held is not read again, since its files may be gone."""
        by_digest = {each.weights.digest: each.weights for each in held.values()}
        adapters = {}
        for each in wanted:
            if not self._config.enable_lora:
                reason = "this worker takes no adapters; start it with "
                raise RequestError(NAME, Message(reason, Setting("--enable-lora")))
            try:
                weights = by_digest.get(each.digest) or self._read(each.path)
            except MissingFilesError as error:
                raise UnknownAdapterError(PATH, str(error)) from None
            except StartupError as error:
                raise RequestError(PATH, error.message) from None
            if each.digest not in ("", weights.digest):
                raise RequestError(PATH, f"{each.path} is not the adapter that other workers have")
            weights = by_digest.setdefault(weights.digest, weights)
            adapters[each.name] = LoadedAdapter(each.path, weights)
        return adapters

    def _read(self, path: str) -> AdapterWeights:
        try:
            folder = self._own_folders.get(path) or Path(os.path.expanduser(path))  # noqa: PTH111
            return read_adapter(folder, self._model, self._config.max_lora_rank)
        except (OSError, ValueError) as error:
            raise StartupError(f"{path!r:.200} cannot be read ({error!s:.200}).") from None
