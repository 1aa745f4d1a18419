"""Device functions that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr) -> None:
    """Let the next kernel start, and wait for the previous one to end.

    With programmatic dependent launch a kernel starts while the one before it still runs. A
    program waits before it touches an activation. At least one program of a launch must wait, or
    the kernel could end ahead of the one before it.
    """
    release(DEPENDENT)
    wait(DEPENDENT)


@triton.jit
def wait(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        gdc_wait()


@triton.jit
def release(DEPENDENT: tl.constexpr) -> None:
    """A matmul calls this late, or the next one's programs would crowd onto its idle processors."""
    if DEPENDENT:
        gdc_launch_dependents()


@triton.jit
def prefetch(
    rows: tl.tensor, row_bytes: tl.tensor, BYTES: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    """Start the first BYTES of each row towards the L2 cache, ahead of `wait`.

    Memory is idle while small kernels run. L2 is coherent, so those kernels may write these rows.
    """
    if DEPENDENT:
        lines = tl.minimum(tl.arange(0, BYTES // 128) * 128, row_bytes - 1)
        addresses = rows.to(tl.int64)[:, None] + lines[None, :]
        assembly: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(assembly, "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def wait_if(now: tl.tensor, DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        _predicated(now, "griddepcontrol.wait")


@triton.jit
def release_if(now: tl.tensor, DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        _predicated(now, "griddepcontrol.launch_dependents")


@triton.jit
def _predicated(now: tl.tensor, INSTRUCTION: tl.constexpr) -> None:
    """With no branch, which would keep the compiler from overlapping what lies on either side."""
    assembly: tl.constexpr = "{ .reg .pred now; setp.ne.b32 now, $1, 0; @now " + INSTRUCTION + "; }"
    tl.inline_asm_elementwise(assembly, "=r,r", [now.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def publish() -> None:
    """Wait until this thread's stores can be read, past the L1 cache, by any other."""
    tl.inline_asm_elementwise("fence.acq_rel.gpu;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    # The sigmoid as a square, since a division costs four times the instructions.
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return x * root * root


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """An `Activation` of kernels/linear.py."""
    if ACTIVATION.function == "silu":
        result = silu(gate) * up
    else:
        if ACTIVATION.function == "gelu":
            # (1 + tanh(x)) / 2 is sigmoid(2x), and the first factor is 2 * sqrt(2 / pi).
            logit = 1.5957691216057308 * gate * (1.0 + 0.044715 * gate * gate)
        else:
            LIMIT: tl.constexpr = ACTIVATION.limit
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1.0
            logit = 1.702 * gate
        root = tl.rsqrt(1.0 + tl.exp2(logit * -1.4426950408889634))
        result = gate * root * root * up
    return result


@triton.jit
def soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(x / CAP)."""
    return CAP - 2.0 * CAP / (1.0 + tl.exp2(x * (2.0 * 1.4426950408889634 / CAP)))


@triton.jit
def finite(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), -LARGEST), LARGEST)


@triton.jit
def ordered(values: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the floats. The two zeros are equal."""
    bits = (values + 0.0).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit
def ranked(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Positive keys whose maximum names the greatest value, and among equals the lowest id."""
    return (ordered(values).to(tl.int64) << 31) | (0x7FFFFFFF - ids)


@triton.jit
def ranked_id(key: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - (key & 0x7FFFFFFF).to(tl.int32)


@triton.jit
def ranked_value(key: tl.tensor) -> tl.tensor:
    bits = (key >> 31).to(tl.int32)
    return (bits ^ (((bits ^ -1) >> 31) | -0x80000000)).to(tl.float32, bitcast=True)
