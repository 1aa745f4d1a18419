"""How a checkpoint says that it is quantised."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replique.errors import StartupError
from replique.runtime.hub import read_json

SUPPORTED = "GPTQ at 4 or 8 bits and AWQ (gemm) at 4 bits work"
GROUP_MULTIPLE = 32

_BITS = {"gptq": (4, 8), "awq": (4,)}
_FORMATS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}
# Other servers name a kernel where we need only the file format.
_SPELLINGS = {
    "gptq": ("gptq", "gptq_marlin", "gptq_bitblas", "marlin", "moe_wna16"),
    "awq": ("awq", "awq_marlin", "marlin", "moe_wna16"),
}


@dataclass(frozen=True, slots=True)
class Quantization:
    """The checkpoint's defaults. A layer's own tensors overrule `bits` and `group_size`."""

    method: str
    bits: int
    group_size: int
    """-1 means one group for all inputs."""
    symmetric: bool
    desc_act: bool
    zeros_minus_one: bool
    """GPTQ's first format stores each zero point less one."""


def read_quantization(
    folder: Path, declared: dict[str, Any] | None, requested: str | None
) -> Quantization | None:
    """From config.json's `quantization_config` and the quantiser's own file."""
    separate = read_json(folder / "quantize_config.json") or read_json(folder / "quant_config.json")
    settings = {**separate, **(declared or {})}
    found = _parse(settings) if settings else None
    if requested is None or (found and requested.lower() in _SPELLINGS[found.method]):
        return found
    if not any(requested.lower() in names for names in _SPELLINGS.values()):
        raise StartupError(f"Quantization {requested!r} is not supported; {SUPPORTED}.")
    raise StartupError(
        f"Quantization {requested!r} was asked for but the checkpoint is "
        f"{found.method if found else 'not quantised'}; leave the option out, as it is detected."
    )


def _parse(settings: dict[str, Any]) -> Quantization:
    def setting(*names: str, default: Any = None) -> Any:
        return next((settings[name] for name in names if settings.get(name) is not None), default)

    guess = "awq" if "w_bit" in settings else "gptq" if "bits" in settings else "unnamed"
    method = str(setting("quant_method", "method", default=guess)).lower()
    if method not in _BITS:
        raise StartupError(f"The checkpoint's {method} quantization is not supported; {SUPPORTED}.")

    if method == "awq":
        layout = "llm-awq" if setting("backend") == "llm-awq" else setting("version", "format")
    else:
        layout = "marlin" if setting("is_marlin_format") else setting("checkpoint_format", "format")
    layout = str(layout or _FORMATS[method][0]).lower()
    bits = setting("bits", "w_bit")
    if layout not in _FORMATS[method] or bits not in _BITS[method]:
        raise StartupError(
            f"{method.upper()} at {bits} bits in the {layout} format is not supported; {SUPPORTED}."
        )
    for extra in ("rotation", "adapter"):
        if setting(extra):
            raise StartupError(
                f"{method.upper()} with {extra} is not supported; plain {SUPPORTED}."
            )

    group_size = setting("group_size", "q_group_size", default=-1)
    if group_size != -1 and (group_size <= 0 or group_size % GROUP_MULTIPLE):
        raise StartupError(
            f"A quantization group size of {group_size} is not supported; "
            f"-1 and multiples of {GROUP_MULTIPLE} are."
        )
    return Quantization(
        method=method,
        bits=int(bits),
        group_size=int(group_size),
        symmetric=bool(setting("sym", default=not setting("zero_point", default=method == "awq"))),
        desc_act=method == "gptq" and bool(setting("desc_act")),
        zeros_minus_one=layout == "gptq",
    )
