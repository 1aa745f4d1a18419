"""GPTQ. For N outputs, K inputs, G groups and c codes to an int32 word, lowest bits first:

qweight [K / c, N], qzeros [G, N / c], scales [G, N], and g_idx [K] for each input's group.
"""

from typing import Any

import torch
from torch import Tensor

from replique.errors import StartupError
from replique.inference.models.files import TensorNames
from replique.inference.models.formats.format import SUPPORTED, Reader, setting
from replique.inference.models.formats.integer import (
    IntegerFormat,
    assemble,
    input_order,
    read_common,
    unpack,
)
from replique.inference.models.weights import Linear
from replique.kernels.linear import QuantizedWeight

_LAYOUTS = ("gptq", "gptq_v2")
_WIDTHS = (4, 8)


class Gptq(IntegerFormat):
    @classmethod
    def parse(cls, settings: dict[str, Any], names: TensorNames) -> "Gptq":
        layout = str(setting(settings, "checkpoint_format", "format") or "gptq").lower()
        if setting(settings, "is_marlin_format"):
            layout = "marlin"
        word = str(setting(settings, "pack_dtype", default="int32")).removeprefix("torch.")
        if word != "int32":
            raise StartupError(f"GPTQ packed in {word} words is not supported; int32 is.")
        for pattern, own in (settings.get("dynamic") or {}).items():
            if own and not pattern.startswith("-:"):  # Those layers are left in floats.
                read_common(settings | own, f"For {pattern}, GPTQ", layout, _LAYOUTS, _WIDTHS)
        return cls(
            "gptq",
            *read_common(settings, "GPTQ", layout, _LAYOUTS, _WIDTHS),
            symmetric=bool(setting(settings, "sym", default=not setting(settings, "zero_point"))),
            desc_act=bool(setting(settings, "desc_act")),
            zeros_minus_one=layout == "gptq",
        )

    def read(self, reader: Reader, linear: Linear, rows: slice) -> QuantizedWeight:
        outputs, inputs = linear.shape
        bits = self._stored_bits(reader, linear)
        group_size = self.stored_group_size(reader.files, linear)
        zeros = self._zeros(reader, linear, bits, -(-inputs // group_size))
        name, shape = f"{linear.name}.qweight", (inputs * bits // 32, outputs)
        words = reader.files.read(name, shape, torch.int32, reader.device, (slice(None), rows))
        codes = unpack(words.T, bits)
        order = input_order(reader, f"{linear.name}.g_idx", inputs, group_size, self.desc_act)
        if order is not None:
            codes = codes[:, order]
        return assemble(reader, linear, rows, codes, zeros, bits, group_size, order)

    def _stored_bits(self, reader: Reader, linear: Linear) -> int:
        """GPTQModel may give each layer its own settings. The tensors' shapes show them."""
        bits = 32 * reader.files.length(f"{linear.name}.qweight") / linear.inputs
        if bits in (2, 3, 5, 6, 7):
            raise StartupError(
                f"{linear.name} has {bits:.0f} bits, which is not supported; {SUPPORTED}."
            )
        return int(bits) if bits in (4, 8) else self.bits

    def _zeros(self, reader: Reader, linear: Linear, bits: int, groups: int) -> Tensor | None:
        words = self.zero_words(reader, linear, bits, groups)
        if words is None:
            return None
        # Symmetric files are often labelled with the wrong format, but their zero point is known.
        stored, middle = unpack(words, bits)[:, : linear.shape[0]], 1 << bits - 1
        lowest, highest = map(int, stored.aminmax())
        if lowest == highest and (self.symmetric or lowest in (middle - 1, middle)):
            return None
        if not self.zeros_minus_one:
            return stored
        # Writers subtract the ones from whole words, so a zero point of 0 borrows from the next.
        return unpack(words + (0x11111111 if bits == 4 else 0x01010101), bits)
