"""One file for each weight format, and how a checkpoint says which one it has."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from replique.errors import StartupError
from replique.inference.models.files import TensorNames
from replique.inference.models.formats.awq import Awq
from replique.inference.models.formats.compressed import parse_compressed
from replique.inference.models.formats.format import SUPPORTED, WeightFormat, setting
from replique.inference.models.formats.fp8 import Fp8
from replique.inference.models.formats.gptq import Gptq
from replique.inference.models.formats.mxfp4 import Mxfp4
from replique.runtime.hub import read_json

_PARSERS: dict[str, Callable[[dict[str, Any], TensorNames], WeightFormat | None]] = {
    "gptq": Gptq.parse,
    "awq": Awq.parse,
    "mxfp4": Mxfp4.parse,
    "fp8": Fp8.parse,
    "fbgemm_fp8": Fp8.parse,
    "compressed-tensors": parse_compressed,
}
# For settings that name no method.
_TELLING_KEYS = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "quant_algo": "modelopt",
    "w_bit": "awq",
    "bits": "gptq",
}
# Other servers name a kernel where we need only the file format.
_ALIASES = {
    "gptq": ("gptq", "gptq_marlin", "gptq_bitblas", "marlin", "moe_wna16"),
    "awq": ("awq", "awq_marlin", "marlin", "moe_wna16"),
    "mxfp4": ("mxfp4", "gpt_oss_mxfp4"),
    "fp8": ("fp8", "w8a8_fp8", "fbgemm_fp8", "compressed-tensors"),
    "compressed-tensors": ("compressed-tensors", "w8a8_int8", "moe_wna16"),
}


def check_other_labels(folder: Path, config: dict[str, Any]) -> None:
    """Refuse the formats that say what they are outside `quantization_config`."""
    declared = config.get("quantization_config") or {}
    # MLX copies its settings there too, where they would pass for GPTQ's.
    if isinstance(config.get("quantization"), dict) and "quant_method" not in declared:
        _refuse("MLX")
    modelopt = read_json(folder / "hf_quant_config.json").get("quantization") or {}
    if not declared and modelopt.get("quant_algo"):  # Otherwise it describes only the KV cache.
        _refuse(f"ModelOpt {modelopt['quant_algo']}")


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


def _parse(settings: dict[str, Any], names: TensorNames) -> WeightFormat | None:
    guess = next((method for key, method in _TELLING_KEYS.items() if key in settings), "unnamed")
    method = str(setting(settings, "quant_method", "method", default=guess)).lower()
    if method not in _PARSERS:
        _refuse(method)
    return _PARSERS[method](settings, names)


def _refuse(method: str) -> NoReturn:
    raise StartupError(f"The checkpoint's {method} quantization is not supported; {SUPPORTED}.")
