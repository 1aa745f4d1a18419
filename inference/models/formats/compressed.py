"""compressed-tensors: its settings, and its int4 and int8 weights. fp8.py reads its FP8 ones.

For N outputs, K inputs, G groups and c codes to an int32 word, lowest bits first:

| tensor            | pack-quantized   | int-quantized |
| weight_packed     | int32 [N, K / c] |               |
| weight            |                  | int8 [N, K]   |
| weight_zero_point | int32 [N / c, G] | int8 [N, G]   |

Both have weight_scale [N, G], and with `actorder: group` each input's group in weight_g_idx [K].
Values in int8 are signed. Those in words are moved up by half their range, as our codes are.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from replique.errors import StartupError
from replique.inference.models.files import TensorFiles, TensorNames
from replique.inference.models.formats.format import SUPPORTED, Reader, WeightFormat
from replique.inference.models.formats.fp8 import Fp8
from replique.inference.models.formats.integer import (
    HOST,
    IntegerFormat,
    check_group_size,
    in_whole_groups,
    input_order,
    unpack,
)
from replique.inference.models.formats.modules import Modules
from replique.inference.models.random_tensors import RandomTensors
from replique.inference.models.weights import Linear
from replique.kernels.linear import QuantizedWeight

logger = logging.getLogger(__name__)

_METHOD = "compressed-tensors"
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def parse_compressed(settings: dict[str, Any], names: TensorNames) -> WeightFormat | None:
    groups = list((settings.get("config_groups") or {}).values())
    _check_storage(settings, groups)
    if not groups:  # Only the KV cache was calibrated.
        return None
    kinds = {str(group["weights"].get("type", "int")).lower() for group in groups}
    if len(kinds) > 1:
        _refuse(f"with both {' and '.join(sorted(kinds))} weights")
    ignored = Modules.parse(settings.get("ignore") or (), names)
    found: WeightFormat
    if kinds == {"int"}:
        found = CompressedIntegers.parse(groups, ignored, names)
        unused = ["input_activations", "output_activations"]
    else:
        found, unused = Fp8.parse_compressed(groups, ignored), ["output_activations"]
    for key in unused:
        if any(group.get(key) for group in groups):
            logger.warning("The checkpoint's %s are not quantised here; its weights are.", key)
    return found


@dataclass(frozen=True, slots=True)
class CompressedIntegers:
    """The tensors show which of the schemes a layer has. `targets` serve when there are none."""

    schemes: tuple[IntegerFormat, ...]
    targets: tuple[Modules, ...]
    ignored: Modules
    method: str = _METHOD

    @classmethod
    def parse(
        cls, groups: list[dict[str, Any]], ignored: Modules, names: TensorNames
    ) -> "CompressedIntegers":
        # A group that names its layers goes before one for every `Linear`.
        groups = sorted(groups, key=lambda group: "Linear" in group["targets"])
        targets = (["re:"] if "Linear" in each["targets"] else each["targets"] for each in groups)
        schemes = tuple(_scheme(group["weights"]) for group in groups)
        return cls(schemes, tuple(Modules.parse(each, names) for each in targets), ignored)

    def covers(self, linear: Linear) -> bool:
        return linear.name not in self.ignored and any(linear.name in each for each in self.targets)

    def holds(self, files: TensorFiles, linear: Linear) -> bool:
        if linear.stacked_in and f"{linear.stacked_in.name}_scale" in files:
            _refuse(
                f"with a layer's experts stacked in one tensor, as in {linear.stacked_in.name},"
            )
        return any(f"{linear.name}.weight_{part}" in files for part in ("packed", "scale"))

    def row_bytes(self, linear: Linear, dtype: torch.dtype) -> float:
        return self._declared(linear).row_bytes(linear, dtype)

    def random(
        self, draw: RandomTensors, linear: Linear, rows: slice, product: str
    ) -> QuantizedWeight:
        return self._declared(linear).random(draw, linear, rows, product)

    def read(self, reader: Reader, linear: Linear, rows: slice) -> QuantizedWeight:
        files, name, (outputs, inputs) = reader.files, f"{linear.name}.weight", linear.shape
        codes, bits = self._codes(reader, linear, rows)
        group_size = self._group_size(files, linear)
        shape = outputs, -(-inputs // group_size)
        scales = _for_each_group(files, f"{name}_scale", shape, reader.dtype)
        if not scales.isfinite().all():
            raise StartupError(
                f"{name}_scale in {files.folder} is not finite; download the model again."
            )
        zeros = self._zeros(files, f"{name}_zero_point", shape, bits)
        # Even under `actorder`, the library may leave it out of a layer that was not reordered.
        order = input_order(reader, f"{name}_g_idx", inputs, group_size, f"{name}_g_idx" in files)
        codes = codes if order is None else codes[:, order]
        scales, zeros = (each[rows].T.to(reader.device) for each in (scales, zeros))
        return in_whole_groups(linear, codes, scales, zeros, bits, group_size, order)

    def _declared(self, linear: Linear) -> IntegerFormat:
        pairs = zip(self.schemes, self.targets, strict=True)
        return next(scheme for scheme, targets in pairs if linear.name in targets)

    def _codes(self, reader: Reader, linear: Linear, rows: slice) -> tuple[Tensor, int]:
        files, name, (outputs, inputs) = reader.files, f"{linear.name}.weight", linear.shape
        bits = max(scheme.bits for scheme in self.schemes)
        if f"{name}_packed" not in files:
            signed = files.read(name, linear.shape, torch.int8, reader.device, (rows,))
            codes = signed.view(torch.uint8) + (1 << bits - 1)  # It wraps around.
            if int(codes.max()) >> bits:
                raise StartupError(
                    f"{name} in {files.folder} has values past {bits} bits; "
                    "use the config that belongs to these weights."
                )
            return codes, bits
        shapes = {each.bits: (outputs, -(-inputs * each.bits // 32)) for each in self.schemes}
        bits = next(
            (each for each in shapes if shapes[each] == files.shape(f"{name}_packed")), bits
        )
        words = files.read(f"{name}_packed", shapes[bits], torch.int32, reader.device, (rows,))
        return unpack(words, bits)[:, :inputs].contiguous(), bits

    def _group_size(self, files: TensorFiles, linear: Linear) -> int:
        stored, inputs = files.shape(f"{linear.name}.weight_scale"), linear.inputs
        sizes = [
            min(each.group_size, inputs) if each.group_size > 0 else inputs for each in self.schemes
        ]
        groups = stored[1] if len(stored) == 2 else 1
        return next((size for size in sizes if -(-inputs // size) == groups), sizes[0])

    def _zeros(self, files: TensorFiles, name: str, shape: tuple[int, int], bits: int) -> Tensor:
        (outputs, groups), middle = shape, 1 << bits - 1
        if name not in files and any(scheme.symmetric for scheme in self.schemes):
            return torch.tensor(middle, dtype=torch.int16).expand(shape)
        if files.dtype(name) is torch.int8:  # Early versions packed only the weights.
            return _for_each_group(files, name, shape, torch.int8).short() + middle
        words = files.read(name, (-(-outputs * bits // 32), groups), torch.int32, HOST)
        return unpack(words.T, bits).T[:outputs].short()


def _for_each_group(
    files: TensorFiles, name: str, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """With the `tensor` strategy, one value serves all outputs."""
    stored = files.shape(name)
    single = math.prod(stored) == shape[1] == 1
    return files.read(name, stored if single else shape, dtype, HOST).expand(shape)


def _scheme(weights: dict[str, Any]) -> IntegerFormat:
    bits, size = weights.get("num_bits", 8), weights.get("group_size") or -1
    strategy = str(weights.get("strategy") or ("group" if size > 0 else "channel")).lower()
    if bits not in (4, 8):
        _refuse(f"in int{bits}")
    if strategy not in ("group", "channel", "tensor"):
        _refuse(f"in integers with a scale for each {strategy}")
    check_group_size(size)
    # `weight` and `static` order the inputs only while the model is quantised.
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    return IntegerFormat(_METHOD, bits, size, bool(weights.get("symmetric", True)), reordered)


def _check_storage(settings: dict[str, Any], groups: list[Any]) -> None:
    """What integers and FP8 both need."""
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse(f"with {sparse} sparsity")
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.get(key):
            _refuse(f"with a {key}")
    has_weights = all(isinstance(group, dict) and group.get("weights") for group in groups)
    if not (groups or settings.get("kv_cache_scheme")) or not has_weights:
        _refuse("without a scheme for weights in each of its config_groups")
    for group in groups:
        if (layout := group.get("format") or settings.get("format")) not in (None, *_FORMATS):
            _refuse(f"in the {layout} format")
        if group["weights"].get("dynamic"):
            _refuse("with dynamic weights")
        if any("Embedding" in each or "embed_tokens" in each for each in group.get("targets", ())):
            _refuse("with a quantised embedding")


def _refuse(kind: str) -> NoReturn:
    raise StartupError(f"compressed-tensors {kind} is not supported; {SUPPORTED}.")
