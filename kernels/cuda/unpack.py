"""Turns codes into weights, each `(code - zero) * scale` rounded once to the model's dtype.

Codes are stored as the tensor cores want them, so that none moves between threads. A thread holds
two adjacent inputs of every eight. The halves of a word hold such pairs, four of them at 4 bits,
and a thread's words of a block lie together, to be read in one load. It has four, or fewer where
four would need padding. All outputs' words of one block come before the next block, so that each
step of a tile reads long runs of memory.
"""

import triton
import triton.language as tl


def _pair_assembly(kind: str) -> tl.constexpr:
    """`(((word & mask) | magic) * factor + offset) * scale` on both halves, with no conversion."""
    return tl.constexpr(f"""{{
        .reg .b32 pair, factor, offset, scale, zero;
        mov.b32 factor, {{$5, $5}};
        mov.b32 offset, {{$6, $6}};
        mov.b32 scale, {{$7, $7}};
        mov.b32 zero, 0x80008000;
        lop3.b32 pair, $2, $3, $4, 0xEA;
        fma.rn.{kind}x2 pair, pair, factor, offset;
        fma.rn.{kind}x2 pair, pair, scale, zero;
        mov.b32 {{$0, $1}}, pair;
    }}""")


BFLOAT16_PAIR = _pair_assembly("bf16")
FLOAT16_PAIR = _pair_assembly("f16")
E2M1_PAIR = tl.constexpr("""{
    .reg .b32 pair, scale, shift, zero;
    mov.b32 scale, {$3, $3};
    mov.b32 shift, 0x77807780;
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 pair, $2, shift, zero;
    fma.rn.bf16x2 pair, pair, scale, zero;
    mov.b32 {$0, $1}, pair;
}""")
"""From values over 2**126. `shift` makes them values over 2**14, which any scale can multiply."""
E2M1_PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))
"""Where a half of a word has each bit of its four MXFP4 codes. The first are a bf16's sign and the
end of its exponent, and one shift brings the next two codes there."""


@triton.jit
def scale_columns(rows: tl.tensor, SCALE_ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """Where these outputs' scales are. Those of gate and up alternate, as their rows do."""
    if SCALE_ROWS > 1:
        PARTS: tl.constexpr = 2 if GATED else 1
        rows = rows // (PARTS * SCALE_ROWS) * PARTS + rows % PARTS
    return rows


@triton.jit
def _spread(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeat each column until there are WIDTH."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    return values[:, :, None].broadcast_to(ROWS, COLUMNS, WIDTH // COLUMNS).reshape(ROWS, WIDTH)


@triton.jit
def load_unpacked(
    words: tl.tensor,
    groups: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    DTYPE: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """[outputs, DEPTH] weights from input `start` on, given a pointer of each kind an output."""
    PAIRS: tl.constexpr = 16 // FORMAT.bits
    WORDS: tl.constexpr = DEPTH // (2 * PAIRS)
    BLOCK_WORDS: tl.constexpr = FORMAT.block_words
    BLOCK: tl.constexpr = 2 * PAIRS * BLOCK_WORDS
    start = start.to(tl.uint32)  # Signed division costs more.
    places = tl.arange(0, WORDS)[None, :]
    blocks = places // BLOCK_WORDS
    words += (start // BLOCK).to(tl.int64) * outputs * BLOCK_WORDS
    words = words[:, None] + (blocks * outputs * BLOCK_WORDS + places % BLOCK_WORDS)
    firsts = start + tl.arange(0, DEPTH // FORMAT.span)[None, :] * FORMAT.span
    groups = groups[:, None] + firsts // FORMAT.group_size * (outputs // FORMAT.scale_rows)
    if FORMAT.ragged:
        packed = tl.load(words, start + blocks * BLOCK < inputs, 0)
        group = tl.load(groups, firsts < inputs, 0)
    else:
        packed = tl.load(words)
        group = tl.load(groups)
    return unpack(packed, group, DTYPE, FORMAT, _arange)


@triton.jit
def _arange(COUNT: tl.constexpr) -> tl.tensor:
    return tl.arange(0, COUNT)


@triton.jit
def unpack(
    packed: tl.tensor,
    group: tl.tensor,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    arange: tl.constexpr,
) -> tl.tensor:
    """Weights from each output's words and groups. Triton and Gluon each have an `arange`."""
    OUTPUTS: tl.constexpr = packed.shape[0]
    WORDS: tl.constexpr = packed.shape[1]
    PAIRS: tl.constexpr = 16 // FORMAT.bits
    DEPTH: tl.constexpr = 2 * PAIRS * WORDS
    BLOCK_WORDS: tl.constexpr = FORMAT.block_words
    packed = packed.reshape(OUTPUTS, WORDS // BLOCK_WORDS, 4, BLOCK_WORDS // 4).permute(0, 1, 3, 2)
    packed, places = packed[:, :, :, None, :], arange(PAIRS)[None, None, None, :, None]

    if FORMAT.e4m3:
        pairs = (packed >> places * 8).reshape(OUTPUTS, DEPTH // 2)
        scale = _spread(group.to(tl.float32, bitcast=True) * 256.0, DEPTH // 2)
        low, high = (_widen(pairs) * scale).to(DTYPE), (_widen(pairs >> 16) * scale).to(DTYPE)
    elif FORMAT.e2m1:
        last = (packed << 1 & -0x7FFF8000) | (packed >> 5 & 0x01000100) | (packed >> 4 & 0x00C000C0)
        pairs = tl.where(places == 3, last, packed << places * 3 & -0x7E3F7E40)  # 0x81C081C0
        # A step starts on a whole group, whose bytes are the exponents of its blocks of 32.
        exponents = _spread(group, DEPTH // 32) >> (arange(DEPTH // 32) % 4 * 8)[None, :]
        pairs = pairs.reshape(OUTPUTS, DEPTH // 2)
        low, high = _scale_e2m1(pairs, exponents & 0xFF, DTYPE, DEPTH, FORMAT)
    elif FORMAT.assembly:
        pairs = (packed >> places // 2 * 8).reshape(OUTPUTS, DEPTH // 2)
        upper = (arange(DEPTH // 2) // 4 % 2 == 1)[None, :]
        low, high = _scale_nibbles(pairs, upper, group, DTYPE, DEPTH)
    else:
        pairs = (packed >> places * FORMAT.bits).reshape(OUTPUTS, DEPTH // 2)
        scale, zero = _scale_and_zero(group, DTYPE)
        scale, offset = _spread(scale, DEPTH // 2), _spread(zero + 8388608.0, DEPTH // 2)
        low = _weight(pairs, offset, scale, FORMAT.bits)
        high = _weight(pairs >> 16, offset, scale, FORMAT.bits)
    return tl.join(low, high).reshape(OUTPUTS, DEPTH)


@triton.jit
def _widen(codes: tl.tensor) -> tl.tensor:
    """Moved to their places in an fp16, the bits of an E4M3 give its value over 256."""
    return _float16(((codes & 0x7F) << 7) | ((codes & 0x80) << 8))


@triton.jit
def _float16(bits: tl.tensor) -> tl.tensor:
    """The fp16 in the low half of each word, as fp32."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _scale_e2m1(
    pairs: tl.tensor,
    exponents: tl.tensor,
    DTYPE: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`exponents` are those of the scales times 2**14."""
    if FORMAT.assembly and tl.bfloat16 == DTYPE:
        scale = _spread((exponents << 7).to(tl.int16).to(DTYPE, bitcast=True), DEPTH // 2)
        low, high = tl.inline_asm_elementwise(
            E2M1_PAIR, "=h,=h,r,h", [pairs, scale], (scale.dtype, scale.dtype), is_pure=True, pack=1
        )
    else:
        scale = _spread((exponents << 23).to(tl.float32, bitcast=True), DEPTH // 2)
        bits = ((pairs & 0x01C001C0) << 3) | (pairs & -0x7FFF8000)  # The value over 2**14.
        low, high = (_float16(bits) * scale).to(DTYPE), (_float16(bits >> 16) * scale).to(DTYPE)
    return low, high


@triton.jit
def _scale_and_zero(group: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    HALF: tl.constexpr = tl.int32 if tl.float32 == DTYPE else tl.int16
    zero = (group >> DTYPE.primitive_bitwidth).to(HALF).to(DTYPE, bitcast=True)
    return group.to(HALF).to(DTYPE, bitcast=True), zero.to(tl.float32)


@triton.jit
def _scale_nibbles(
    pairs: tl.tensor, upper: tl.tensor, group: tl.tensor, DTYPE: tl.constexpr, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A code is the lower or the `upper` four bits of a byte. Neither is shifted.

    In fp16, the bits of 1024 make it 1024 + code, or 1024 + 16 * code. In bf16, those of 128 serve
    a lower one. An upper one is code * 2**-129 as it lies, and is multiplied up to code / 4.
    """
    scale, zero = _scale_and_zero(group, DTYPE)
    masks = tl.where(upper, 0x00F000F0, 0x000F000F)
    if tl.bfloat16 == DTYPE:
        magic, factor = tl.where(upper, 0, 0x43004300), tl.where(upper, 0x7F00, 0x3F80)
        offset = _either(upper, (zero * -0.25).to(DTYPE), (-128.0 - zero).to(DTYPE))
        scale = _either(upper, (scale.to(tl.float32) * 4.0).to(DTYPE), scale)
    else:
        magic, factor = 0x64006400, tl.where(upper, 0x2C00, 0x3C00)
        offset = _either(upper, (-64.0 - zero).to(DTYPE), (-1024.0 - zero).to(DTYPE))
        scale = _spread(scale, DEPTH // 2)
    return tl.inline_asm_elementwise(
        BFLOAT16_PAIR if tl.bfloat16 == DTYPE else FLOAT16_PAIR,
        "=h,=h,r,r,r,h,h,h",
        [pairs, masks, magic, factor.to(tl.int16), offset, scale],
        (scale.dtype, scale.dtype),
        is_pure=True,
        pack=1,
    )


@triton.jit
def _either(upper: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.where(upper, _spread(first, upper.shape[1]), _spread(second, upper.shape[1]))


@triton.jit
def _weight(codes: tl.tensor, offset: tl.tensor, scale: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    biased = ((codes & ((1 << BITS) - 1)) | 0x4B000000).to(tl.float32, bitcast=True)  # 2**23 + code
    return ((biased - offset) * scale.to(tl.float32)).to(scale.dtype)
