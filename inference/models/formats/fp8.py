"""FP8 (E4M3) weights. For N outputs and K inputs, `weight` is [N, K], and its scales are one of:

| for each        | shape                | name                               |
| 128 x 128 block | [N / 128, K / 128]   | weight_scale_inv, or weight_scale  |
| output          | [N, 1] or [N]        | weight_scale                       |
| tensor          | [] or [1]            | weight_scale                       |

Despite the first name, every scale multiplies. Stacked experts have one more axis in front, and
their gates and ups were scaled either as one weight or each by itself.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from replique.errors import StartupError
from replique.inference.models.files import Index, TensorFiles, TensorNames
from replique.inference.models.formats.format import SUPPORTED, Reader, setting
from replique.inference.models.formats.modules import Modules
from replique.inference.models.hashing import FLOATS
from replique.inference.models.random_tensors import RandomTensors
from replique.inference.models.weights import Linear, Random
from replique.kernels.linear import FP8_BLOCK, Fp8Weight

_HOST = torch.device("cpu")
_RANDOM_CODES_DEVIATION = 128.0


@dataclass(frozen=True)
class Fp8:
    strategy: Literal["block", "channel", "tensor"]
    activations: Literal["dynamic", "static", "unquantized"]
    ignored: tuple[str, ...] = ()
    ignored_patterns: tuple[str, ...] = ()
    """The `Modules` that were left in floats."""
    method: str = "fp8"

    @classmethod
    def parse(cls, settings: dict[str, Any], names: TensorNames) -> "Fp8":
        """`quant_method: fp8`, as Qwen and DeepSeek publish it, and Meta's `fbgemm_fp8`."""
        block, kind = settings.get("weight_block_size"), setting(settings, "fmt", default="e4m3")
        scheme = str(setting(settings, "activation_scheme", default="dynamic")).lower()
        if kind != "e4m3" or scheme not in ("dynamic", "static"):
            raise StartupError(
                f"FP8 as {kind} with {scheme} activations is not supported; {SUPPORTED}."
            )
        _check_block(block)
        skipped = setting(
            settings, "modules_to_not_convert", "ignored_layers", "ignore", default=()
        )
        activations: Any = scheme
        ignored = Modules.parse(skipped, names)
        return cls("block" if block else "tensor", activations, ignored.names, ignored.patterns)

    @classmethod
    def parse_compressed(cls, groups: list[dict[str, Any]], ignored: Modules) -> "Fp8":
        """The same in compressed-tensors' terms, where each group of layers has a scheme."""
        schemes = {_compressed_scheme(group) for group in groups}
        if len(schemes) != 1:
            raise StartupError(
                f"compressed-tensors with several FP8 schemes is not supported; {SUPPORTED}."
            )
        return cls(*schemes.pop(), ignored.names, ignored.patterns)

    def covers(self, linear: Linear) -> bool:
        return linear.name not in self._ignored

    def holds(self, files: TensorFiles, linear: Linear) -> bool:
        name, _, _ = linear.stored_in(files, slice(0, 0))
        is_fp8 = name in files and files.dtype(name) is torch.float8_e4m3fn
        return is_fp8 or self._scales_name(files, name) in files

    def row_bytes(self, linear: Linear, dtype: torch.dtype) -> float:
        return linear.inputs + 4 * (self.strategy == "channel")

    def read(self, reader: Reader, linear: Linear, rows: slice) -> Fp8Weight:
        files = reader.files
        name, shape, index = linear.stored_in(files, rows)
        codes = _read_codes(reader, name, shape, index)
        stored = self._as_stored(files, name, shape)
        parts = stored._parts_scaled_apart(files, name, shape, linear)
        scales = stored._read_scales(files, name, shape, index[:-1], parts).to(reader.device)
        if self.activations == "static":
            _check_input_scale(files, name, shape, parts)
        stored_rows = index[-1]
        assert isinstance(stored_rows, slice)
        if parts > 1:
            return stored._weight(
                codes, scales.chunk(parts)[stored_rows.start // linear.shape[0]], rows
            )
        return stored._weight(codes, scales, stored_rows)

    def random(self, draw: RandomTensors, linear: Linear, rows: slice, product: str) -> Fp8Weight:
        values = draw.floats(linear.name, linear.shape, Random(_RANDOM_CODES_DEVIATION), (rows,))
        step = linear.random.deviation / _RANDOM_CODES_DEVIATION
        shape, random = self._scales_shape(*linear.shape), Random(step / 10, mean=step)
        scales = RandomTensors(torch.float32, draw.device).floats(
            f"{linear.name}.scales", shape, random
        )
        return self._weight(values.to(torch.float8_e4m3fn).view(torch.uint8), scales, rows)

    @cached_property
    def _ignored(self) -> Modules:
        return Modules(self.ignored, self.ignored_patterns)

    def _as_stored(self, files: TensorFiles, weight: str, shape: tuple[int, ...]) -> "Fp8":
        """Without blocks, `quant_method: fp8` does not say whether each output has a scale."""
        if self.strategy != "tensor":
            return self
        count = math.prod(files.shape(self._scales_name(files, weight)))
        return replace(self, strategy="channel") if count == math.prod(shape[:-1]) else self

    def _parts_scaled_apart(
        self, files: TensorFiles, weight: str, shape: tuple[int, ...], linear: Linear
    ) -> int:
        """2 if gate and up were stacked with their scales. transformers scales the whole stack."""
        name, parts = self._scales_name(files, weight), shape[-2] // linear.shape[0]
        apart = parts * math.prod((*shape[:-2], *self._scales_shape(*linear.shape)))
        return parts if math.prod(files.shape(name)) == apart and not name.endswith("_inv") else 1

    def _scales_name(self, files: TensorFiles, weight: str) -> str:
        names = [f"{weight}_scale_inv", f"{weight}_scale"][:: 1 if self.strategy == "block" else -1]
        return next((each for each in names if each in files), names[0])

    def _scales_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        if self.strategy == "block":
            return -(-outputs // FP8_BLOCK), -(-inputs // FP8_BLOCK)
        return outputs if self.strategy == "channel" else 1, 1

    def _read_scales(
        self, files: TensorFiles, weight: str, shape: tuple[int, ...], expert: Index, parts: int
    ) -> Tensor:
        """Of all the layer's outputs."""
        scale_rows, columns = self._scales_shape(shape[-2] // parts, shape[-1])
        name, own = self._scales_name(files, weight), (parts * scale_rows, columns)
        expected, stored = (*shape[:-2], *own), files.shape(name)
        # Quantisers differ on whether they keep axes of length 1.
        if [size for size in stored if size != 1] == [size for size in expected if size != 1]:
            expected = stored
        stacked = expert if expected[: len(expert)] == shape[:-2] else ()
        scales = files.read(name, expected, torch.float32, _HOST, stacked).view(own)
        if not scales.isfinite().all():
            raise StartupError(f"{name} in {files.folder} is not finite; download the model again.")
        return scales

    def _weight(self, codes: Tensor, scales: Tensor, rows: slice) -> Fp8Weight:
        """`codes` are the outputs `rows`, and `scales` those of all outputs."""
        block_rows = 1 if self.strategy == "channel" else math.gcd(FP8_BLOCK, rows.start, rows.stop)
        if self.strategy == "block" and block_rows < FP8_BLOCK:
            scales = scales.repeat_interleave(FP8_BLOCK // block_rows, 0)
        if self.strategy != "tensor":
            scales = scales[rows.start // block_rows : rows.stop // block_rows]
        scales = scales.expand(len(codes) // block_rows, -1)
        return Fp8Weight(codes, scales, block_rows, self.activations != "unquantized")


def _read_codes(reader: Reader, name: str, shape: tuple[int, ...], index: Index) -> Tensor:
    """As bytes. llm-compressor widens them to the model's dtype when it stacks experts."""
    files, fp8 = reader.files, torch.float8_e4m3fn
    if files.dtype(name) not in FLOATS.values():
        return files.read(name, shape, fp8, reader.device, index).view(torch.uint8)
    values = files.read(name, shape, torch.float32, _HOST, index)
    codes = values.to(fp8)
    if not codes.float().equal(values):
        raise StartupError(
            f"{name} in {files.folder} has a scale, but its values are not FP8; "
            "download or quantise the model again."
        )
    return codes.view(torch.uint8).to(reader.device)


def _compressed_scheme(group: dict[str, Any]) -> tuple[Any, Any]:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    for part in filter(None, (weights, inputs)):
        kind = f"{part.get('type')}{part.get('num_bits')}"
        if part.get("symmetric") is False:
            kind = f"asymmetric {kind}"
        if kind != "float8":
            raise StartupError(f"compressed-tensors in {kind} is not supported; {SUPPORTED}.")
    if (strategy := weights.get("strategy")) not in ("block", "channel", "tensor"):
        raise StartupError(f"FP8 with a scale for each {strategy} is not supported; {SUPPORTED}.")
    _check_block(weights.get("block_structure") if strategy == "block" else None)
    if not inputs:
        return strategy, "unquantized"
    return strategy, "dynamic" if inputs.get("dynamic") else "static"


def _check_block(block: Any) -> None:
    if block and block not in ([FP8_BLOCK] * 2, f"{FP8_BLOCK}x{FP8_BLOCK}"):
        raise StartupError(f"FP8 in blocks of {block} is not supported; 128 by 128 is.")


def _check_input_scale(files: TensorFiles, weight: str, shape: tuple[int, ...], parts: int) -> None:
    """We scale each row by its own values, which is closer. A bad one still means a bad file."""
    prefix = weight.removesuffix("weight") if len(shape) == 2 else f"{weight}_"
    names = (f"{prefix}input_scale", f"{prefix}activation_scale")
    name = next((each for each in names if each in files), names[0])
    if math.prod(files.shape(name)) / math.prod(shape[:-2]) not in (1, parts):
        files.check_shape(name, shape[:-2])
