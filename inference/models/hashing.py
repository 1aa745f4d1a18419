"""A tensor's hash, which is the same in a file, on the host and on a GPU."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from replique.runtime.host import available_cpus

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
"""By their names in safetensors."""

_MOST_THREADS = 8
_BLOCK_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    """As the checkpoint has it."""
    dtype: torch.dtype | None
    hash: str


def hash_threads() -> int:
    return min(_MOST_THREADS, available_cpus())


def hash_blocks(dtype: str, shape: tuple[int, ...], blocks: Iterable[Tensor]) -> str:
    """`blocks` are its bytes in row-major order, on the host."""
    state = xxhash.xxh3_128(f"{dtype}{shape}".encode())
    for block in blocks:
        state.update(block.numpy().data)
    return state.hexdigest()


def hash_tensor(tensor: Tensor) -> str:
    dtype = next((name for name, each in FLOATS.items() if each == tensor.dtype), str(tensor.dtype))
    return hash_blocks(dtype, tuple(tensor.shape), host_blocks(tensor))


def host_blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Its bytes, on the host. Each block is valid until the next."""
    data = tensor.contiguous().view(-1).view(torch.uint8)
    if not data.is_cuda:
        yield data.cpu()
        return
    # Pinned memory takes a copy several times faster.
    staging = torch.empty(_BLOCK_BYTES, dtype=torch.uint8, pin_memory=True)
    for block in data.split(_BLOCK_BYTES):
        yield staging[: len(block)].copy_(block)
