"""Moving a rank's weights from its GPU to the host and back.

Only their storage is emptied and filled again, so the tensors and all that holds them stay.
"""

import ctypes
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from replique.inference.models.compaction import tensors_of
from replique.inference.models.decoder import Decoder
from replique.inference.models.hashing import hash_threads, host_blocks
from replique.inference.models.layers.layer import Weights


class Offloader:
    def __init__(self, decoder: Decoder, others: Iterable[Weights] = ()) -> None:
        layers = (decoder.head_weights, *decoder.layer_weights, *others)
        tensors = tensors_of(tuple(weight for layer in layers for weight in layer.values()))
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._storages = list({each.data_ptr(): each for each in storages}.values())
        self._copies: dict[int, Tensor] = {}

    def offload(self) -> None:
        uncopied = {i: each for i, each in enumerate(self._storages) if i not in self._copies}
        with ThreadPoolExecutor(hash_threads()) as pool:
            self._copies |= zip(uncopied, pool.map(_host_copy, uncopied.values()), strict=True)
        for storage in self._storages:
            storage.resize_(0)

    def restore(self) -> None:
        """If the device runs out of memory, either method may follow."""
        for index, copy in list(self._copies.items()):
            self._storages[index].resize_(copy.nbytes)
            self._storages[index].copy_(copy.untyped_storage())
            del self._copies[index]


def _host_copy(storage: UntypedStorage) -> Tensor:
    """The time goes into faulting in new pages. The driver's own copy does that on one thread."""
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    copy = torch.from_numpy(np.empty(len(data), np.uint8))  # NumPy asks for huge pages.
    address = copy.data_ptr()
    for block in host_blocks(data):
        ctypes.memmove(address, block.data_ptr(), len(block))
        address += len(block)
    return copy
