"""What the gateways of one `replique serve` know of each other: a table in shared memory."""

import mmap
from typing import Self

import numpy as np

ROW = np.dtype([("port", np.int64), ("requests", np.int64), ("body_bytes", np.int64)])
"""A gateway's own port on loopback, and what it holds now."""


class Siblings:
    """Each gateway writes only its own row, so none takes a lock. By default there is one."""

    def __init__(self, memory: mmap.mmap | None = None, index: int = 0) -> None:
        self._rows = np.zeros(1, ROW) if memory is None else np.frombuffer(memory, ROW)
        self.own = self._rows[index]

    @classmethod
    def from_file(cls, descriptor: int, index: int) -> Self:
        return cls(mmap.mmap(descriptor, 0), index)

    def total(self, field: str) -> int:
        return sum(self._rows[field].tolist())

    def other_ports(self) -> list[int]:
        return [port for port in self._rows["port"].tolist() if port not in (0, self.own["port"])]
