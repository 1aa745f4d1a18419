"""One file for each weight format, and how a checkpoint says which one it has."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from replique.errors import StartupError
from replique.inference.models.files import TensorNames
from replique.inference.models.formats.awq import Awq
from replique.inference.models.formats.compressed import parse_compressed
from replique.inference.models.formats.format import SUPPORTED, WeightFormat, setting
from replique.inference.models.formats.fp8 import Fp8
from replique.inference.models.formats.gptq import Gptq
from replique.runtime.hub import read_json

_PARSERS: dict[str, Callable[[dict[str, Any], TensorNames], WeightFormat]] = {
    "gptq": Gptq.parse,
    "awq": Awq.parse,
    "fp8": Fp8.parse,
    "fbgemm_fp8": Fp8.parse,
    "compressed-tensors": parse_compressed,
}
# Other servers name a kernel where we need only the file format.
_ALIASES = {
    "gptq": ("gptq", "gptq_marlin", "gptq_bitblas", "marlin", "moe_wna16"),
    "awq": ("awq", "awq_marlin", "marlin", "moe_wna16"),
    "fp8": ("fp8", "w8a8_fp8", "fbgemm_fp8", "compressed-tensors"),
    "compressed-tensors": ("compressed-tensors", "w8a8_int8", "moe_wna16"),
}


def read_quantization(
    folder: Path, declared: dict[str, Any] | None, requested: str | None, names: TensorNames
) -> WeightFormat | None:
    """From config.json's `quantization_config` and the quantiser's own file."""
    separate = read_json(folder / "quantize_config.json") or read_json(folder / "quant_config.json")
    settings = {**separate, **(declared or {})}
    found = _parse(settings, names) if settings else None
    if requested is None or (found and requested.lower() in _ALIASES[found.method]):
        return found
    if not any(requested.lower() in each for each in _ALIASES.values()):
        raise StartupError(f"Quantization {requested!r} is not supported; {SUPPORTED}.")
    raise StartupError(
        f"Quantization {requested!r} was asked for but the checkpoint is "
        f"{found.method if found else 'not quantised'}; leave the option out, as it is detected."
    )


def _parse(settings: dict[str, Any], names: TensorNames) -> WeightFormat:
    guess = "awq" if "w_bit" in settings else "gptq" if "bits" in settings else "unnamed"
    method = str(setting(settings, "quant_method", "method", default=guess)).lower()
    if method not in _PARSERS:
        raise StartupError(f"The checkpoint's {method} quantization is not supported; {SUPPORTED}.")
    return _PARSERS[method](settings, names)
