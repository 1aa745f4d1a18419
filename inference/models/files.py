"""The tensors in a checkpoint's safetensors files.

The safetensors library either keeps a whole file mapped or parses its header at every read. Here
headers are parsed once and one tensor is mapped at a time, so host memory holds little else.
"""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
import xxhash
from torch import Tensor

from replique.errors import StartupError
from replique.runtime.host import available_cpus
from replique.runtime.hub import weight_files

Index: TypeAlias = tuple[int | slice, ...]

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_DTYPES = {**_FLOATS, "I32": torch.int32, "I64": torch.int64}
_MAX_HEADER_BYTES = 100_000_000
_HASH_BLOCK_BYTES = 1 << 20
_HASH_THREADS = 8


@dataclass(frozen=True, slots=True)
class _Entry:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, _Entry] = {}
        paths = weight_files(folder)
        if not paths:
            raise StartupError(
                f"{folder} has no safetensors weights; download or convert them, "
                "or use the dummy load format for random ones."
            )
        for path in paths:
            entries = _read_header(path)
            for name in entries.keys() & self._entries.keys():
                if _hash(entries[name]) != _hash(self._entries[name]):
                    raise StartupError(
                        f"{self._entries[name].path} and {path.name} hold different weights "
                        "under one name; keep one model's files in the folder."
                    )
            self._entries |= entries

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def length(self, name: str) -> int:
        """Along the first axis."""
        return next(iter(self.shape(name)), 0)

    def dtype(self, name: str) -> torch.dtype | None:
        return _DTYPES.get(self._entry(name).dtype)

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
        if entry.shape != shape:
            raise StartupError(
                f"{name} in {entry.path} has shape {list(entry.shape)} where config.json implies "
                f"{list(shape)}; use the config that belongs to these weights."
            )
        stored = _DTYPES.get(entry.dtype)
        if stored is None or stored.is_floating_point != dtype.is_floating_point:
            expected = ", ".join(_FLOATS) if dtype.is_floating_point else "I32"
            raise StartupError(
                f"{name} in {entry.path} is stored as {entry.dtype}; use a copy in {expected}."
            )
        try:
            # Given a Path, NumPy resolves its links each time, which a network disk makes slow.
            mapped = np.memmap(str(entry.path), mode="c", offset=entry.start, shape=entry.size)
        except (OSError, ValueError) as error:
            raise _unreadable(entry.path, error) from error
        if device.type == "cpu" and stored is dtype:
            # torch would copy on all cores and spin between tensors, which a busy host makes slow.
            words = np.array(mapped.view(f"i{dtype.itemsize}").reshape(shape)[index], order="C")
            return torch.from_numpy(words).view(dtype)
        part = torch.frombuffer(mapped, dtype=stored).view(shape)[index]
        return part.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def are_equal(self, first: str, second: str) -> bool:
        return _hash(self._entry(first)) == _hash(self._entry(second))

    def digest(self) -> str:
        """Of every tensor's name, type, shape and bytes, however they are spread over files."""
        names = sorted(self._entries)
        with ThreadPoolExecutor(min(_HASH_THREADS, available_cpus())) as pool:
            hashes = list(pool.map(_hash, map(self._entry, names)))
        return xxhash.xxh3_128_hexdigest(json.dumps([names, hashes]).encode())

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise StartupError(
                f"The weights in {self.folder} lack {name}; "
                "download them again, with the config.json that belongs to them."
            )
        return self._entries[name]


def _hash(entry: _Entry) -> str:
    state = xxhash.xxh3_128(f"{entry.dtype}{entry.shape}".encode())
    block = memoryview(bytearray(min(entry.size, _HASH_BLOCK_BYTES)))
    try:
        with entry.path.open("rb") as file:
            file.seek(entry.start)
            for left in range(entry.size, 0, -_HASH_BLOCK_BYTES):
                state.update(block[: file.readinto(block[:left])])
    except OSError as error:
        raise _unreadable(entry.path, error) from error
    return state.hexdigest()


def _read_header(path: Path) -> dict[str, _Entry]:
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            opening = file.read(8)
            if opening == b"version ":
                raise StartupError(f"{path} is only a Git LFS pointer; run `git lfs pull` there.")
            data_start = 8 + int.from_bytes(opening, "little")
            if data_start > min(file_size, _MAX_HEADER_BYTES):
                raise ValueError("its header is cut short")
            header = json.loads(file.read(data_start - 8))
        entries = {}
        for name, fields in header.items():
            if name != "__metadata__":
                start, end = fields["data_offsets"]
                shape, dtype = tuple(fields["shape"]), _DTYPES.get(fields["dtype"])
                if start < 0 or (dtype and end - start != math.prod(shape) * dtype.itemsize):
                    raise ValueError(f"the size of {name} contradicts its shape")
                entries[name] = _Entry(
                    path, fields["dtype"], shape, data_start + start, end - start
                )
    except FileNotFoundError as error:
        raise StartupError(f"{path} is missing; download the model again.") from error
    except OSError as error:
        raise _unreadable(path, error) from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(
            f"{path} is truncated or not a safetensors file ({error}); download it again."
        ) from error
    needed = max((entry.start + entry.size for entry in entries.values()), default=0)
    if file_size < needed:
        raise StartupError(
            f"{path} is truncated, at {file_size:,} of {needed:,} bytes; download it again."
        )
    return entries


def _unreadable(path: Path, error: Exception) -> StartupError:
    return StartupError(f"{path} cannot be read ({error}); check the file and its permissions.")
