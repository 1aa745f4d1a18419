"""Turns codes into weights, each `(code - zero) * scale` rounded once to the model's dtype.

Codes are stored as the tensor cores want them, so that none moves between threads. A thread holds
two adjacent inputs of every eight. The halves of a word hold such pairs, four of them at 4 bits,
and a thread's words of a block lie together, to be read in one load. It has four, or fewer where
four would need padding. All outputs' words of one block come before the next block, so that each
step of a tile reads long runs of memory.
"""

import triton
import triton.language as tl


def _pair_assembly(kind: str, magic: int, one: int) -> tl.constexpr:
    """Setting the bits of `magic` turns a code into the float magic + code, with no conversion."""
    return tl.constexpr(f"""{{
        .reg .b32 pair, offset, scale, one, zero;
        mov.b32 offset, {{$3, $3}};
        mov.b32 scale, {{$4, $4}};
        mov.b32 one, {one * 0x10001};
        mov.b32 zero, 0x80008000;
        lop3.b32 pair, $2, 0x000F000F, {magic * 0x10001}, 0xEA;
        fma.rn.{kind}x2 pair, pair, one, offset;
        fma.rn.{kind}x2 pair, pair, scale, zero;
        mov.b32 {{$0, $1}}, pair;
    }}""")


BFLOAT16_PAIR = _pair_assembly("bf16", magic=0x4300, one=0x3F80)
FLOAT16_PAIR = _pair_assembly("f16", magic=0x6400, one=0x3C00)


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
    OUTPUTS: tl.constexpr = words.shape[0]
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

    packed = packed.reshape(OUTPUTS, WORDS // BLOCK_WORDS, 4, BLOCK_WORDS // 4).permute(0, 1, 3, 2)
    shifts = tl.arange(0, PAIRS) * FORMAT.bits
    pairs = (packed[:, :, :, None, :] >> shifts[:, None]).reshape(OUTPUTS, DEPTH // 2)

    if FORMAT.e4m3:
        scale = _spread(group.to(tl.float32, bitcast=True) * 256.0, DEPTH // 2)
        low, high = (_widen(pairs) * scale).to(DTYPE), (_widen(pairs >> 16) * scale).to(DTYPE)
    elif FORMAT.e2m1:
        # A step starts on a whole group, whose bytes are the exponents of its blocks of 32.
        exponents = _spread(group, DEPTH // 32) >> (tl.arange(0, DEPTH // 32) % 4 * 8)[None, :]
        scale = _spread((((exponents & 0xFF) + 14) << 23).to(tl.float32, bitcast=True), DEPTH // 2)
        bits = ((pairs & 0x00070007) << 9) | ((pairs & 0x00080008) << 12)  # The value over 2**14.
        low, high = (_float16(bits) * scale).to(DTYPE), (_float16(bits >> 16) * scale).to(DTYPE)
    else:
        low, high = _scale_integers(pairs, group, DTYPE, DEPTH, FORMAT)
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
def _scale_integers(
    pairs: tl.tensor,
    group: tl.tensor,
    DTYPE: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    HALF: tl.constexpr = tl.int32 if tl.float32 == DTYPE else tl.int16
    scale = _spread(group.to(HALF).to(DTYPE, bitcast=True), DEPTH // 2)
    zero = (group >> DTYPE.primitive_bitwidth).to(HALF).to(DTYPE, bitcast=True).to(tl.float32)
    if FORMAT.assembly:
        MAGIC: tl.constexpr = 128.0 if tl.bfloat16 == DTYPE else 1024.0
        low, high = tl.inline_asm_elementwise(
            BFLOAT16_PAIR if tl.bfloat16 == DTYPE else FLOAT16_PAIR,
            "=h,=h,r,h,h",
            [pairs, _spread((-MAGIC - zero).to(DTYPE), DEPTH // 2), scale],
            (scale.dtype, scale.dtype),
            is_pure=True,
            pack=1,
        )
    else:
        offset = _spread(zero + 8388608.0, DEPTH // 2)
        low = _weight(pairs, offset, scale, FORMAT.bits)
        high = _weight(pairs >> 16, offset, scale, FORMAT.bits)
    return low, high


@triton.jit
def _weight(codes: tl.tensor, offset: tl.tensor, scale: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    biased = ((codes & ((1 << BITS) - 1)) | 0x4B000000).to(tl.float32, bitcast=True)  # 2**23 + code
    return ((biased - offset) * scale.to(tl.float32)).to(scale.dtype)
