"""From a pooling model's outputs at some positions to a prompt's result, on the host.

All is float64, rounded to float32 once at the end. Each sum runs in ascending order: over
positions for a mean, and over a vector's values for a norm or a softmax. Only operations that
IEEE 754 rounds exactly are used, so the bits do not follow the host's CPU or its libraries.
"""

import math

import numpy as np
from numpy.typing import NDArray

from replique.core.pooling import Activation, Pooler, PoolingParams

Rows = NDArray[np.float32]
_Doubles = NDArray[np.float64]

_SMALLEST_NORM = 1e-12  # As in torch's `normalize`.
_LN2 = 0.6931471805599453
_TAYLOR = [1 / math.factorial(power) for power in reversed(range(14))]


class Pool:
    """One prompt's result so far. However its rows are cut into calls, it gets the same bits."""

    def __init__(self, pooler: Pooler, params: PoolingParams) -> None:
        wanted = pooler.use_activation if params.use_activation is None else params.use_activation
        self._activation: Activation = pooler.activation if wanted else "none"
        self._averages = pooler.method != "last" and not params.per_token
        self._by_position = pooler.method == "weightedmean"
        self._width = pooler.result_width(params)
        self._finished: list[bytes] = []
        self._sum: _Doubles | float = 0.0
        self._rows = self._weights = 0

    @np.errstate(all="ignore")  # An output that is not finite is the caller's to refuse.
    def add(self, rows: Rows) -> None:
        rows = rows[:, : self._width]
        if not self._averages:
            self._finished.append(self._finish(rows.astype(np.float64)))
            return
        for row in rows:
            self._rows += 1
            weight = self._rows if self._by_position else 1
            self._sum += np.multiply(row, weight, dtype=np.float64)
            self._weights += weight

    @np.errstate(all="ignore")
    def result(self) -> bytes:
        """Little-endian float32."""
        if self._averages:
            return self._finish(np.atleast_2d(self._sum) / self._weights)
        return b"".join(self._finished)

    def _finish(self, rows: _Doubles) -> bytes:
        return _activate(rows, self._activation).astype("<f4").tobytes()


def _activate(rows: _Doubles, activation: Activation) -> _Doubles:
    match activation:
        case "normalize":
            return rows / np.maximum(np.sqrt(_row_sums(rows * rows)), _SMALLEST_NORM)
        case "softmax":
            weights = _exp(rows - rows.max(axis=1, keepdims=True))
            return weights / _row_sums(weights)
        case "sigmoid":
            small = _exp(-np.abs(rows))
            return np.where(rows < 0, small, 1) / (1 + small)
    return rows


def _row_sums(rows: _Doubles) -> _Doubles:
    """A running sum has one order, where that of `sum` is NumPy's to choose."""
    return np.cumsum(rows, axis=1)[:, -1:]


def _exp(x: _Doubles) -> _Doubles:
    """For x <= 0, by range reduction and Horner's rule. NumPy's own has a version for each CPU."""
    x = np.maximum(x, -200)  # It is 0 in float32 long before.
    twos = np.rint(x / _LN2)
    rest, result = x - twos * _LN2, np.zeros_like(x)
    for coefficient in _TAYLOR:
        result = result * rest + coefficient
    return np.ldexp(result, twos.astype(np.int32))
