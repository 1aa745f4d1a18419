"""compressed-tensors: its settings, and its int4 and int8 weights. fp8.py reads its FP8 ones.

For N outputs, K inputs, G groups and c codes to an int32 word, lowest bits first:

| tensor            | pack-quantized   | int-quantized |
| weight_packed     | int32 [N, K / c] |               |
| weight            |                  | int8 [N, K]   |
| weight_zero_point | int32 [N / c, G] | int8 [N, G]   |

Both have weight_scale [N, G], and with `actorder: group` each input's group in weight_g_idx [K].
Values in int8 are signed. Those in words are moved up by half their range, as our codes are.
Stacked experts have one more axis in front.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from replique.errors import StartupError
from replique.inference.models.files import Index, TensorFiles, TensorNames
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
    declared = list((settings.get("config_groups") or {}).values())
    has_schemes = all(isinstance(group, dict) for group in declared)
    if not has_schemes or not (declared or settings.get("kv_cache_scheme")):
        _refuse("without a scheme in each of its config_groups")
    # A group without weights is for attention's queries, as where a KV cache was calibrated.
    groups = [group for group in declared if group.get("weights")]
    _check_storage(settings, groups)
    kinds = {str(group["weights"].get("type", "int")).lower() for group in groups}
    if len(kinds) > 1:
        _refuse(f"with both {' and '.join(sorted(kinds))} weights")
    ignored = Modules.parse(settings.get("ignore") or (), names)
    found: WeightFormat | None = None
    if kinds == {"int"}:
        found = CompressedIntegers.parse(groups, ignored, names)
    elif kinds:
        found = Fp8.parse_compressed(groups, ignored)
    _warn_of_activations(declared, fp8=isinstance(found, Fp8))
    return found


def _warn_of_activations(groups: list[dict[str, Any]], fp8: bool) -> None:
    """Only the inputs of FP8 weights are ever quantised."""
    others = [group for group in groups if not (fp8 and group.get("weights"))]
    for key, unused in (("input_activations", others), ("output_activations", groups)):
        targets = [each for group in unused if group.get(key) for each in group.get("targets", ())]
        if targets:
            logger.warning(
                "The checkpoint's %s are not quantised here, in %.200s.", key, ", ".join(targets)
            )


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
        name, _, _ = linear.stored_in(files, slice(0, 0))
        return any(f"{name}_{part}" in files for part in ("packed", "scale"))

    def row_bytes(self, linear: Linear, dtype: torch.dtype) -> float:
        return self._declared(linear).row_bytes(linear, dtype)

    def random(
        self, draw: RandomTensors, linear: Linear, rows: slice, product: str
    ) -> QuantizedWeight:
        return self._declared(linear).random(draw, linear, rows, product)

    def read(self, reader: Reader, linear: Linear, rows: slice) -> QuantizedWeight:
        files, inputs = reader.files, linear.inputs
        name, weight_shape, index = linear.stored_in(files, rows)
        codes, bits = self._codes(reader, name, weight_shape, index)
        group_size = self._group_size(files.shape(f"{name}_scale"), weight_shape)
        shape = *weight_shape[:-1], -(-inputs // group_size)
        scales = _for_each_group(files, f"{name}_scale", shape, reader.dtype, index)
        if not scales.isfinite().all():
            raise StartupError(
                f"{name}_scale in {files.folder} is not finite; download the model again."
            )
        zeros = self._zeros(files, f"{name}_zero_point", shape, bits, index)
        # Even under `actorder`, the library may leave it out of a layer that was not reordered.
        order = input_order(reader, f"{name}_g_idx", inputs, group_size, f"{name}_g_idx" in files)
        codes = codes if order is None else codes[:, order]
        scales, zeros = (each.T.to(reader.device) for each in (scales, zeros))
        return in_whole_groups(linear, codes, scales, zeros, bits, group_size, order)

    def _declared(self, linear: Linear) -> IntegerFormat:
        pairs = zip(self.schemes, self.targets, strict=True)
        return next((each for each, targets in pairs if linear.name in targets), self.schemes[0])

    def _codes(
        self, reader: Reader, name: str, shape: tuple[int, ...], index: Index
    ) -> tuple[Tensor, int]:
        files, (*outputs, inputs) = reader.files, shape
        bits = max(scheme.bits for scheme in self.schemes)
        if f"{name}_packed" not in files:
            signed = files.read(name, shape, torch.int8, reader.device, index)
            codes = signed.view(torch.uint8) + (1 << bits - 1)  # It wraps around.
            if int(codes.max()) >> bits:
                raise StartupError(
                    f"{name} in {files.folder} has values past {bits} bits; "
                    "use the config that belongs to these weights."
                )
            return codes, bits
        shapes = {each.bits: (*outputs, -(-inputs * each.bits // 32)) for each in self.schemes}
        bits = next(
            (each for each in shapes if shapes[each] == files.shape(f"{name}_packed")), bits
        )
        words = files.read(f"{name}_packed", shapes[bits], torch.int32, reader.device, index)
        return unpack(words, bits)[:, :inputs].contiguous(), bits

    def _group_size(self, scales_shape: tuple[int, ...], shape: tuple[int, ...]) -> int:
        inputs = shape[-1]
        sizes = [
            min(each.group_size, inputs) if each.group_size > 0 else inputs for each in self.schemes
        ]
        groups = scales_shape[-1] if len(scales_shape) == len(shape) else 1
        return next((size for size in sizes if -(-inputs // size) == groups), sizes[0])

    def _zeros(
        self, files: TensorFiles, name: str, shape: tuple[int, ...], bits: int, index: Index
    ) -> Tensor:
        (*experts, outputs, groups), middle = shape, 1 << bits - 1
        if name not in files and any(scheme.symmetric for scheme in self.schemes):
            return torch.tensor(middle, dtype=torch.int16).expand(shape)[index]
        if files.dtype(name) is torch.int8:  # Early versions packed only the weights.
            return _for_each_group(files, name, shape, torch.int8, index).short() + middle
        packed_shape = *experts, -(-outputs * bits // 32), groups
        words = files.read(name, packed_shape, torch.int32, HOST, index[:-1])
        return unpack(words.T, bits).T[index[-1]].short()


def _for_each_group(
    files: TensorFiles, name: str, shape: tuple[int, ...], dtype: torch.dtype, index: Index
) -> Tensor:
    """With the `tensor` strategy, one value serves all outputs."""
    stored = files.shape(name)
    if math.prod(stored) == shape[-1] == 1:
        return files.read(name, stored, dtype, HOST).expand(shape)[index]
    return files.read(name, shape, dtype, HOST, index)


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


def _check_storage(settings: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    """What integers and FP8 both need."""
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse(f"with {sparse} sparsity")
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.get(key):
            _refuse(f"with a {key}")
    for group in groups:
        if (layout := group.get("format") or settings.get("format")) not in (None, *_FORMATS):
            _refuse(f"in the {layout} format")
        if group["weights"].get("dynamic"):
            _refuse("with dynamic weights")
        if any("Embedding" in each or "embed_tokens" in each for each in group.get("targets", ())):
            _refuse("with a quantised embedding")


def _refuse(kind: str) -> NoReturn:
    raise StartupError(f"compressed-tensors {kind} is not supported; {SUPPORTED}.")
