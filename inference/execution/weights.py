"""What commands do to one rank's weights: replace them, place adapters, move them to the host."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from replique.inference.config import WorkerConfig
from replique.inference.execution.commands import PlaceAdapter, ReadWeights, TakeTensors
from replique.inference.execution.device import Marker
from replique.inference.execution.group import Group
from replique.inference.models.decoder import Decoder
from replique.inference.models.hashing import FLOATS
from replique.inference.models.layers.layer import Weights
from replique.inference.models.lora import LoraSlots
from replique.inference.models.offloading import Offloader
from replique.inference.models.updating import Updater

_DTYPES = {str(dtype): dtype for dtype in FLOATS.values()}


class RankWeights:
    """Only rank 0 is given a command's `tensors`. It broadcasts them."""

    def __init__(
        self, config: WorkerConfig, decoder: Decoder, group: Group, drafting: Sequence[Weights]
    ) -> None:
        """The weights in `drafting` sleep with the decoder's, and are never updated."""
        self._group, self._dtype = group, decoder.spec.dtype
        self._device = decoder.kernels.device
        on_gpu = self._device.type == "cuda"
        self._updater = Updater(decoder, in_place=on_gpu)
        self.lora: LoraSlots | None = None
        if config.enable_lora:
            self.lora = LoraSlots(decoder, config.max_loras, config.max_lora_rank)
        others = [*drafting, *(self.lora.stacks if self.lora else ())]
        self._offloader = Offloader(decoder, others) if on_gpu else None

    def offload(self) -> None:
        if self._offloader:
            self._offloader.offload()

    def restore(self) -> None:
        if self._offloader:
            self._offloader.restore()

    def update(self, command: ReadWeights | TakeTensors, tensors: Mapping[str, Tensor]) -> None:
        if isinstance(command, ReadWeights):
            self._updater.from_folder(Path(command.folder), command.trial)
        else:
            fetch = partial(self._broadcast, command, tensors)
            self._updater.from_tensors(command.headers, fetch, command.tied, command.trial)
        if not command.trial:
            Marker(self._device).wait()  # The caller may now change its tensors.

    def place_adapter(self, command: PlaceAdapter, tensors: Mapping[str, Tensor]) -> None:
        assert self.lora
        if self._group.rank == 0:
            values = tensors["values"].to(self._device)
        else:
            size = self.lora.size_of(command.ranks)
            values = torch.empty(size, dtype=self._dtype, device=self._device)
        values = self._group.broadcast(values.view(torch.uint8)).view(values.dtype)
        self.lora.put(command.slot, command.ranks, values)

    def _broadcast(self, command: TakeTensors, tensors: Mapping[str, Tensor], name: str) -> Tensor:
        if self._group.size == 1:
            return tensors[name]
        dtype, shape = command.headers[name]
        whole = torch.empty(shape, dtype=_DTYPES[dtype], device=self._device)
        if self._group.rank == 0:
            whole.copy_(tensors[name])
        return self._group.broadcast(whole.view(torch.uint8)).view(whole.dtype)
