"""Rotary position embedding (RoPE), with linear, Llama 3, YaRN and proportional scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from replique.errors import StartupError

_TAYLOR_TERMS = 32


@dataclass(frozen=True, slots=True)
class Rotary:
    frequencies: tuple[float, ...]
    """Radians a position, for each pair of a head."""
    amplitude: float = 1.0

    @classmethod
    def none(cls, dims: int) -> "Rotary":
        """For a layer without positions. A turn of zero radians leaves each pair as it is."""
        return cls((0.0,) * (dims // 2))

    @property
    def still_pairs(self) -> int:
        """Those after the last that turns. Gemma 4's would take 384 MiB of its table."""
        turning = len(np.trim_zeros(np.array(self.frequencies), "b"))
        return len(self.frequencies) - turning if turning and self.amplitude == 1 else 0

    def table(self, positions: int) -> torch.Tensor:
        """fp32, a row for each position: cosines, then sines, of all but the still pairs.

        A library's cosine differs in its last bit between CPUs. This takes only fp64 sums and
        products, which do not: rows [n, 2n) are rows [0, n) turned by n positions.
        """
        frequencies = np.array(self.frequencies[: len(self.frequencies) - self.still_pairs])
        cosines, sines = table = np.zeros((2, positions, len(frequencies)))
        cosines[0] = self.amplitude
        cosine, sine = _cosine_and_sine(frequencies)
        done = 1
        while done < positions:
            count = min(done, positions - done)
            cosines[done : done + count] = cosines[:count] * cosine - sines[:count] * sine
            sines[done : done + count] = sines[:count] * cosine + cosines[:count] * sine
            cosine, sine = cosine * cosine - sine * sine, 2 * sine * cosine
            done *= 2
        return torch.from_numpy(np.concatenate(table, axis=1, dtype=np.float32))


def _cosine_and_sine(angles: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The series of exp(i * angle), in Horner's form. Angles are at most one radian."""
    cosine, sine = np.ones_like(angles), np.zeros_like(angles)
    for term in range(_TAYLOR_TERMS, 0, -1):
        cosine, sine = 1 - sine * angles / term, cosine * angles / term
    return cosine, sine


def read_rotary(rope: Mapping[str, Any], dims: int, max_positions: int) -> tuple[Rotary, int]:
    """From transformers' `rope_parameters`: the rotation, and the context length it allows."""
    kind, factor, amplitude = rope["rope_type"], rope.get("factor") or 1.0, 1.0
    if factor < 1 or rope["rope_theta"] <= 1:
        raise ValueError("rope_theta must be above 1, and a rope scaling factor at least 1")
    plain = [rope["rope_theta"] ** (-index / dims) for index in range(0, dims, 2)]

    # Each kind of scaling slows some pairs by `factor`: 1 is fully, 0 not at all.
    if kind == "default":
        slowed = [0.0] * len(plain)
    elif kind == "linear":
        slowed = [1.0] * len(plain)
        max_positions = int(max_positions * factor)
    elif kind == "proportional":
        turning = int(rope.get("partial_rotary_factor", 1) * dims // 2)
        plain = [each if pair < turning else 0.0 for pair, each in enumerate(plain)]
        slowed = [1.0] * len(plain)
    elif kind == "llama3":
        turns = [rope["original_max_position_embeddings"] * each / math.tau for each in plain]
        slowed = [_ramp(each, rope["high_freq_factor"], rope["low_freq_factor"]) for each in turns]
    elif kind == "yarn":
        trained = rope["original_max_position_embeddings"]
        factor = rope.get("factor") or max_positions / trained
        slowed, amplitude = _yarn_ramp(rope, dims), _yarn_amplitude(rope, factor)
        max_positions = max(max_positions, int(trained * factor))
    else:
        raise StartupError(
            f"Rope scaling of type {kind!r} is not supported; linear, llama3, proportional and "
            "yarn are."
        )
    # Rounding to fp32 is how the models were trained, and hides the last bits of pow and log.
    scaled = [each * (1 - part + part / factor) for each, part in zip(plain, slowed, strict=True)]
    *frequencies, amplitude = np.array([*scaled, amplitude], np.float32).tolist()
    return Rotary(tuple(frequencies), amplitude), max_positions


def _ramp(value: float, start: float, end: float) -> float:
    return min(1.0, max(0.0, (value - start) / ((end - start) or 0.001)))


def _yarn_ramp(rope: Mapping[str, Any], dims: int) -> list[float]:
    def pair_that_makes(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return dims / 2 * math.log(wavelength / math.tau, rope["rope_theta"])

    start = pair_that_makes(rope.get("beta_fast") or 32)
    end = pair_that_makes(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    return [_ramp(pair, max(start, 0), min(end, dims - 1)) for pair in range(dims // 2)]


def _yarn_amplitude(rope: Mapping[str, Any], factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    growth = 0.1 * math.log(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
