"""The tensors in a checkpoint's safetensors files, under the names that layers use."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from replique.errors import StartupError
from replique.inference.models.hashing import FLOATS, StoredTensor, hash_blocks, hash_threads
from replique.runtime.hub import other_format, weight_files

Index: TypeAlias = tuple[int | slice, ...]

_INTEGERS = {"I32": torch.int32, "I64": torch.int64}
_FP8 = {"F8_E4M3": torch.float8_e4m3fn}
_SIGNED_BYTES = {"I8": torch.int8}
_BYTES = {"U8": torch.uint8}
_KINDS = (FLOATS, _INTEGERS, _FP8, _SIGNED_BYTES, _BYTES)
_DTYPES = {name: dtype for kind in _KINDS for name, dtype in kind.items()}
_MAPPED_BYTES = 32 << 20
# Some quantisers store a stack of experts as a module, where transformers has one parameter.
_STACK_NAMES = tuple(
    (f".experts.{stack}{stored}", f".experts.{stack}{replacement}")
    for stack in ("gate_up_proj", "down_proj")
    for stored, replacement in ((".weight", ""), (".input_scale", "_input_scale"))
)


@dataclass(frozen=True, slots=True)
class TensorNames:
    """How a family's checkpoints differ from the names that layers use."""

    renamed: tuple[tuple[str, str], ...] = ()
    """Parts of stored names and their replacements, applied in order."""
    unused: tuple[str, ...] = ()
    """The starts of the names of tensors that are never read, nor fingerprinted."""
    bare: bool = False
    """Whether the decoder may have been saved alone, so that its names lack `model.`."""

    def canonical(self, name: str) -> str:
        renamed = self._renamed(name)
        if self.bare and not renamed.startswith(("model.", "lm_head.", "score.")):
            return self._renamed(f"model.{name}")
        return renamed

    def _renamed(self, name: str) -> str:
        for stored, replacement in (*self.renamed, *_STACK_NAMES):
            name = name.replace(stored, replacement)
        return name


@dataclass(frozen=True, slots=True)
class _Entry:
    path: Path
    name: str
    """As stored."""
    dtype: str
    shape: tuple[int, ...]


class _Mappings:
    """safetensors' open files, which are reopened every `_MAPPED_BYTES`.

    What was read of one stays resident until it is closed, and would add to the peak memory.
    """

    def __init__(self) -> None:
        self._files: dict[Path, Any] = {}
        self._resident = 0

    def tensor(self, entry: _Entry) -> Tensor:
        """A view of the file."""
        if entry.path not in self._files:
            self._files[entry.path] = _open(entry.path)
        return self._files[entry.path].get_tensor(entry.name)

    def count_read(self, size: int) -> None:
        self._resident += size
        if self._resident >= _MAPPED_BYTES:
            self._files, self._resident = {}, 0

    def hash(self, entry: _Entry) -> str:
        return hash_blocks(entry.dtype, entry.shape, self._blocks(entry))

    def _blocks(self, entry: _Entry) -> Iterator[Tensor]:
        for start in range(0, self.tensor(entry).nbytes, _MAPPED_BYTES):
            block = self.tensor(entry).flatten().view(torch.uint8)[start : start + _MAPPED_BYTES]
            yield block
            self.count_read(len(block))


class TensorFiles:
    def __init__(self, folder: Path, names: TensorNames) -> None:
        self.folder = folder
        self._entries: dict[str, _Entry] = {}
        self._mappings = _Mappings()
        paths = weight_files(folder)
        if not paths:
            others = other_format(each.name for each in folder.glob("*"))
            raise StartupError(
                f"{folder} has no safetensors weights{others}; download or convert them, "
                "or use the dummy load format for random ones."
            )
        for path in paths:
            file = _open(path)
            for stored in file.offset_keys():
                if stored.startswith(names.unused):
                    continue
                header = file.get_slice(stored)
                entry = _Entry(path, stored, header.get_dtype(), tuple(header.get_shape()))
                self._add(names.canonical(stored), entry)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def names(self) -> list[str]:
        return list(self._entries)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def length(self, name: str) -> int:
        """Along the first axis."""
        return next(iter(self.shape(name)), 0)

    def dtype(self, name: str) -> torch.dtype | None:
        return _DTYPES.get(self._entry(name).dtype)

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        entry = self._entry(name)
        if entry.shape != shape:
            raise StartupError(
                f"{entry.name} in {entry.path} has shape {list(entry.shape)} where config.json "
                f"implies {list(shape)}; use the config that belongs to these weights."
            )

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        index: Index = (),
    ) -> Tensor:
        """A copy of `tensor[index]`, whose whole must have `shape`. Only that part is read."""
        entry = self._entry(name)
        self.check_shape(name, shape)
        kinds = next(each for each in _KINDS if dtype in each.values())
        if (stored := kinds.get(entry.dtype)) is None:
            raise StartupError(
                f"{entry.name} in {entry.path} is stored as {entry.dtype}, where config.json "
                f"implies {' or '.join(kinds)}; use the config that belongs to these weights."
            )
        part = self._mappings.tensor(entry)[index]
        self._mappings.count_read(part.nbytes)
        if device.type == "cpu" and stored is dtype:
            # torch would copy on all cores and spin between tensors, which a busy host makes slow.
            words = part.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy()
            return torch.from_numpy(np.array(words, order="C")).view(dtype)
        return part.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def are_equal(self, first: str, second: str) -> bool:
        return self._mappings.hash(self._entry(first)) == self._mappings.hash(self._entry(second))

    def hash(self) -> dict[str, StoredTensor]:
        entries, threads = list(self._entries.values()), hash_threads()
        hashes = [""] * len(entries)

        def hash_share(thread: int) -> None:
            hashes[thread::threads] = map(_Mappings().hash, entries[thread::threads])

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(hash_share, range(threads)))
        return {
            name: StoredTensor(entry.name, _DTYPES.get(entry.dtype), each)
            for (name, entry), each in zip(self._entries.items(), hashes, strict=True)
        }

    def _add(self, name: str, entry: _Entry) -> None:
        other = self._entries.get(name)
        if other and self._mappings.hash(other) != self._mappings.hash(entry):
            raise StartupError(
                f"{other.path} and {entry.path.name} hold different weights under one name; "
                "keep one model's files in the folder."
            )
        self._entries[name] = entry

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise StartupError(
                f"The weights in {self.folder} lack {name}; "
                "download them again, with the config.json that belongs to them."
            )
        return self._entries[name]


def read_file(path: Path) -> dict[str, Tensor]:
    """Views of one file's tensors, by their stored names."""
    file = _open(path)
    return {name: file.get_tensor(name) for name in file.offset_keys()}


def _open(path: Path) -> Any:
    try:
        # safetensors opens a file with the GIL held, so storage that hangs would stop all threads.
        with path.open("rb") as file:
            if file.read(8) == b"version ":
                raise StartupError(f"{path} is only a Git LFS pointer; run `git lfs pull` there.")
        return safe_open(path, "pt")
    except FileNotFoundError as error:
        raise StartupError(f"{path} is missing; download the model again.") from error
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error}); check its permissions.") from error
    except SafetensorError as error:
        raise StartupError(
            f"{path} is truncated or not a safetensors file ({error}); download it again."
        ) from error
