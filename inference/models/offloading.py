"""Moving a rank's weights from its GPU to the host and back.

Only their storage is emptied and filled again, so the tensors and all that holds them stay.
"""

from collections.abc import Iterable

from torch import UntypedStorage

from replique.inference.models.compaction import tensors_of
from replique.inference.models.decoder import Decoder
from replique.inference.models.layers.layer import Weights


class Offloader:
    def __init__(self, decoder: Decoder, others: Iterable[Weights] = ()) -> None:
        layers = (decoder.head_weights, *decoder.layer_weights, *others)
        tensors = tensors_of(tuple(weight for layer in layers for weight in layer.values()))
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._storages = list({each.data_ptr(): each for each in storages}.values())
        self._copies: dict[int, UntypedStorage] = {}

    def offload(self) -> None:
        for index, storage in enumerate(self._storages):
            if index not in self._copies:
                self._copies[index] = UntypedStorage(storage.nbytes()).copy_(storage)
            storage.resize_(0)

    def restore(self) -> None:
        """If the device runs out of memory, either method may follow."""
        for index, copy in list(self._copies.items()):
            self._storages[index].resize_(copy.nbytes())
            self._storages[index].copy_(copy)
            del self._copies[index]
