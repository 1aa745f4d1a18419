"""Admission control: the memory that a pod's open sessions hold, which no cache can evict."""

from replique.errors import UnavailableError

_LARGE_BYTES = 1 << 20


class MemoryBudget:
    """Used from one thread."""

    def __init__(self, limit: float = float("inf")) -> None:
        self.limit = limit
        self.used = 0

    def fits(self, size: int) -> bool:
        """The last quarter is kept for small charges, so that large ones cannot lock them out."""
        return self.used + size <= (self.limit * 0.75 if size > _LARGE_BYTES else self.limit)

    def reserve(self, size: int) -> None:
        if not self.fits(size):
            raise UnavailableError(
                "the pod has no memory left for this session; "
                "add pods, or raise their --grammar-session-bytes"
            )
        self.used += size
