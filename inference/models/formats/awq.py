"""AWQ's gemm layout. For N outputs, K inputs and G groups, with eight codes to an int32 word:

qweight [K, N / 8], qzeros [G, N / 8] and scales [G, N]. From its lowest bits up, a word holds
outputs 0, 2, 4, 6, 1, 3, 5, 7.
"""

from typing import Any

import torch
from torch import Tensor

from replique.inference.models.files import TensorNames
from replique.inference.models.formats.format import Reader, setting
from replique.inference.models.formats.integer import IntegerFormat, assemble, read_common, unpack
from replique.inference.models.weights import Linear
from replique.kernels.linear import QuantizedWeight


class Awq(IntegerFormat):
    @classmethod
    def parse(cls, settings: dict[str, Any], names: TensorNames) -> "Awq":
        layout = str(setting(settings, "version", "format") or "gemm").lower()
        if setting(settings, "backend") == "llm-awq":
            layout = "llm-awq"
        has_zeros = setting(settings, "zero_point", default=True)
        symmetric = bool(setting(settings, "sym", default=not has_zeros))
        return cls("awq", *read_common(settings, "AWQ", layout, ("gemm",), (4,)), symmetric)

    def read(self, reader: Reader, linear: Linear, rows: slice) -> QuantizedWeight:
        outputs, inputs = linear.shape
        group_size = self.stored_group_size(reader.files, linear)
        zero_words = self.zero_words(reader, linear, self.bits, -(-inputs // group_size))
        zeros = None if zero_words is None else _unpack_outputs(zero_words)
        first, last = rows.start // 8, -(-rows.stop // 8)
        name, shape = f"{linear.name}.qweight", (inputs, -(-outputs // 8))
        columns = (slice(None), slice(first, last))
        codes = _unpack_outputs(reader.files.read(name, shape, torch.int32, reader.device, columns))
        codes = codes[:, rows.start - 8 * first : rows.stop - 8 * first].T.contiguous()
        return assemble(reader, linear, rows, codes, zeros, self.bits, group_size)


def _unpack_outputs(words: Tensor) -> Tensor:
    """Interleave the even and the odd outputs of each word."""
    return unpack(words, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)
