"""The functions that end a product: gated linear units, and the soft cap on logits."""

import math

from replique.kernels.cpu.functions import exp
from replique.kernels.cpu.native import helper
from replique.kernels.cpu.vectors import Vector, fma, where
from replique.kernels.linear import Epilogue

NO_ACTIVATION, _SILU, _GELU, _CLAMPED = range(4)
_CODES = {"silu": _SILU, "gelu": _GELU, "clamped": _CLAMPED}
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def job_fields(epilogue: Epilogue) -> tuple[int, float, float]:
    """A `Product`'s activation, limit and soft cap."""
    unit = epilogue.activation or epilogue.gating
    if unit is None:
        return NO_ACTIVATION, 0.0, epilogue.soft_cap
    return _CODES[unit.function], unit.limit, 0.0


@helper
def activate(function: int, limit: float, gate: Vector, up: Vector) -> Vector:
    """Each function is the gate times a sigmoid, since (1 + tanh(x)) / 2 is sigmoid(2x)."""
    logit = gate
    if function == _GELU:
        logit = gate * fma(gate * gate, _GELU_CUBIC, _GELU_LINEAR)
    elif function == _CLAMPED:
        gate = where(gate > limit, limit, gate)
        up = where(up > limit, limit, where(up < -limit, -limit, up)) + 1.0
        logit = gate * 1.702
    return gate / (1.0 + exp(0.0 - logit)) * up


@helper
def soft_cap(x: Vector, cap: float) -> Vector:
    return cap - 2 * cap / (1.0 + exp(x * (2 / cap)))
