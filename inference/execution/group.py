"""Collectives between the ranks of one worker. They move bits and never add them."""

import logging
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from replique.inference.models.group import SingleRank

dist: Any = torch.distributed  # Its stubs leave out most of a process group.

_TIMEOUT = timedelta(hours=1)
"""Long, as ranks wait for each other to load. A dead rank is noticed through its process."""
_CLOSE_SECONDS = 10

logger = logging.getLogger(__name__)


class Group(SingleRank):
    """A group of one, and the interface of the others."""

    capturable = True
    """Whether the collectives can be part of a CUDA graph."""

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's tensor."""
        return x

    def least(self, value: int) -> int:
        """The smallest of the ranks' values."""
        return value

    def close(self) -> None:
        """Also releases whoever waits for a rank that has died. It may be called again.

        Release CUDA graphs first: NCCL's abort waits for those that captured its collectives.
        """
        closing = threading.Thread(target=self._close, name="replique-group-close", daemon=True)
        closing.start()
        closing.join(_CLOSE_SECONDS)
        if closing.is_alive():
            logger.warning("The ranks' group did not close in %d s; going on.", _CLOSE_SECONDS)

    def _close(self) -> None:
        pass


class GlooGroup(Group):
    """For CPUs, and for ranks that share a GPU.

    It is not torch's default group, which may be the caller's, or another Engine's.
    """

    capturable = False

    def __init__(self, rendezvous: Path, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._store = dist.FileStore(str(rendezvous), size)
        self._store.set_timeout(_TIMEOUT)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = _TIMEOUT
        store = dist.PrefixStore("gloo", self._store)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options)

    def gather(self, x: Tensor) -> Tensor:
        mine = x.cpu().contiguous().view(torch.uint8)
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        self._gloo.allgather([parts], [mine]).wait()
        return torch.cat(parts, dim=1).view(x.dtype).to(x.device)

    def broadcast(self, x: Tensor) -> Tensor:
        host = x.cpu()
        self._gloo.broadcast([host]).wait()
        return host.to(x.device)

    def least(self, value: int) -> int:
        return int(GlooGroup.gather(self, torch.tensor([[value]])).min())

    def _close(self) -> None:
        self._gloo = self._store = None  # The store writes to its file as it goes.


class NcclGroup(GlooGroup):
    """For one GPU a rank. Start-up's few numbers still go over gloo."""

    capturable = True

    def __init__(self, rendezvous: Path, rank: int, size: int) -> None:
        super().__init__(rendezvous, rank, size)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        store = dist.PrefixStore("nccl", self._store)
        self._nccl = dist.ProcessGroupNCCL(store, rank, size, options)

    def gather(self, x: Tensor) -> Tensor:
        rows, width = x.shape
        stacked = x.new_empty((self.size, rows, width))
        self._nccl._allgather_base(stacked.view(-1, width), x.contiguous()).wait()
        return stacked.transpose(0, 1).reshape(rows, self.size * width)

    def broadcast(self, x: Tensor) -> Tensor:
        self._nccl.broadcast([x]).wait()
        return x

    def _close(self) -> None:
        nccl, self._nccl = self._nccl, None
        if nccl is not None:
            nccl.abort()
        del nccl
        super()._close()


def join_group(rendezvous: Path, rank: int, size: int, own_gpu: bool) -> Group:
    """Meet the other ranks through a file, so that no port has to be agreed on."""
    return (NcclGroup if own_gpu else GlooGroup)(rendezvous, rank, size)
