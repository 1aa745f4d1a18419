"""The worker's part of `system_fingerprint`: everything on this side that may change a bit."""

import hashlib
import json
from collections.abc import Mapping

from replique.grammar_service.protocol.version import GRAMMAR_VERSION

NUMERICS_VERSION = 2
"""Raise this with any change to the decoder, the kernels or the sampler that can alter a bit."""


def worker_fingerprint(
    weights: str, dtype: str, kernels: Mapping[str, str], vocabulary: str, ends: tuple[int, ...]
) -> str:
    """`weights` covers the model's config and quantisation, `kernels` the device and libraries."""
    parts = [NUMERICS_VERSION, GRAMMAR_VERSION, weights, dtype, dict(kernels), vocabulary, ends]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
