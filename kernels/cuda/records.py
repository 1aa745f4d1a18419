"""Where kernels find the fields of a `SAMPLING_ROW`, counted in 32-bit words."""

import triton
import triton.language as tl

from replique.kernels.sampling import SAMPLING_ROW

_OFFSETS = {
    name: tl.constexpr(field[1] // 4) for name, field in (SAMPLING_ROW.fields or {}).items()
}

WORDS = tl.constexpr(SAMPLING_ROW.itemsize // 4)
SEED = _OFFSETS["seed"]
CHOICE = _OFFSETS["choice"]
SLOT = _OFFSETS["slot"]
POSITION = _OFFSETS["position"]
PROMPT_LENGTH = _OFFSETS["prompt_length"]
MASK_ROW = _OFFSETS["mask_row"]
TOP_K = _OFFSETS["top_k"]
TEMPERATURE = _OFFSETS["temperature"]
TOP_P = _OFFSETS["top_p"]
MIN_P = _OFFSETS["min_p"]
REPETITION_PENALTY = _OFFSETS["repetition_penalty"]
FREQUENCY_PENALTY = _OFFSETS["frequency_penalty"]
PRESENCE_PENALTY = _OFFSETS["presence_penalty"]


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)
