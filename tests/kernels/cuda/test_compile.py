"""Every kernel compiles for every chip, within its shared memory. None of this needs a GPU."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

from replique.kernels.attention import AttentionShape, AttentionSpec
from replique.kernels.experts import Routing
from replique.kernels.linear import Activation
from replique.kernels.lora import LoraStack
from replique.kernels.norm import NormSpec
from replique.kernels.recurrent import DeltaNetSpec
from tests.support.kernels import Inputs, gains, kv_cache, pack, pack_gated, product

triton = pytest.importorskip("triton")

from replique.kernels import cuda  # noqa: E402
from replique.kernels.cuda import products, tiles  # noqa: E402
from tests.support.chips import skip_compiling, without_a_gpu  # noqa: E402
from tests.support.wgmma import disassemble, overwritten_operands  # noqa: E402

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512
LLAMA_HEADS = AttentionSpec(AttentionShape(8, 2, 128), 0.1)
QWEN3_5_HEADS = AttentionSpec(
    AttentionShape(16, 4, 256), 0.1, 0, NormSpec(256, 1e-6, True), 192, True
)
GEMMA_HEADS = AttentionSpec(
    AttentionShape(16, 2, 512), 1, 0, NormSpec(512, 1e-6), value_norm=True, shared=True
)
GPT_OSS_HEADS = AttentionSpec(AttentionShape(64, 8, 64), 0.125, 128, sinks=True)
GELU = Activation("gelu")


def experts(kernels, weight, scaled=False):
    return kernels.experts.pack([weight] * 2, Routing(2, 1, True, scaled=scaled))


# Each of these gives the kernels a part of some model, and returns the weights to keep alive.


def plain_layers(kernels, inputs):
    kv_cache(kernels, LLAMA_HEADS, 1)
    weights = [inputs.weight(256, 512, bits, 128) for bits in (None, 4)]
    return [pack_gated(kernels, each, each) for each in weights]


def integer_formats(kernels, inputs):
    weights = [inputs.weight(8576, 256, bits, 32, bias=True) for bits in (None, 4, 8)]
    heads = [pack(kernels, each, float32=True) for each in weights]
    added = [pack(kernels, each, residual=added) for each in weights for added in (False, True)]
    reordered = pack(kernels, inputs.weight(256, 512, 4, 128, order=inputs.permutation(512)))
    return heads, added, reordered, [experts(kernels, each) for each in heads]


def fp8_weights(kernels, inputs):
    gains(kernels, inputs.values(512), 1e-6)
    weights = [inputs.fp8_weight(256, 512, *kind) for kind in ((128, True), (1, True), (1, False))]
    gated = [pack_gated(kernels, each, each) for each in weights]
    wide = pack(kernels, inputs.fp8_weight(8576, 256, 128), residual=True)
    gelu = pack(kernels, weights[0], weights[0], activation=GELU)
    return gated, wide, gelu, experts(kernels, gated[0])


def qwen3_5(kernels, inputs):
    kv_cache(kernels, QWEN3_5_HEADS, 1)
    kernels.recurrent.attach(DeltaNetSpec(16, 32, 128, 128, 4, 1e-6), None)


def gemma(kernels, inputs):
    kv_cache(kernels, GEMMA_HEADS, 1)
    kernels.norm.pack(NormSpec(5376, 1e-6, residual=True, scaled=True), inputs.values(5376))
    dense = inputs.weight(512, 2880)  # These inputs end inside a step of most tiles.
    return [
        pack(kernels, dense, dense, activation=GELU),
        pack(kernels, dense, residual=True, gating=GELU),
        pack(kernels, dense, soft_cap=30.0, float32=True),
    ]


def gpt_oss(kernels, inputs):
    kv_cache(kernels, GPT_OSS_HEADS, 1)
    mxfp4 = inputs.mxfp4_weight(64, 2880, bias=True)
    up = pack(kernels, mxfp4, mxfp4, activation=Activation("clamped", 7.0))
    return [experts(kernels, each, True) for each in (up, pack(kernels, mxfp4, float32=True))]


def fp8_caches(kernels, inputs):
    for heads in (LLAMA_HEADS, QWEN3_5_HEADS, GEMMA_HEADS, GPT_OSS_HEADS):
        if heads is not GEMMA_HEADS or kernels.dtype != torch.float32:
            kv_cache(kernels, replace(heads, fp8=True), 1)


def narrow_experts(kernels, inputs):
    up, down = inputs.weight(128, 512), inputs.weight(512, 128)
    weights = pack_gated(kernels, up, up), pack(kernels, down, float32=True)
    return [experts(kernels, each) for each in weights]


def adapters(kernels, inputs):
    dense, fp8 = inputs.weight(4352, 256), inputs.fp8_weight(256, 256, 128)
    int4 = inputs.weight(256, 256, 4, 128)
    weights = [pack_gated(kernels, each, each) for each in (dense, fp8, int4)]
    weights.append(pack(kernels, inputs.weight(4096, 256), residual=True))
    for weight in weights:
        stack = LoraStack.empty([weight.outputs // 2] * 2, 256, 1, 16, kernels.dtype, "cpu")
        kernels.lora.attach(weight, stack)
    return weights


PARTS = (
    plain_layers,
    integer_formats,
    fp8_weights,
    qwen3_5,
    gemma,
    gpt_oss,
    narrow_experts,
    fp8_caches,
    adapters,
)


def compile_for(capability, parts, dtype=torch.bfloat16, tma=True):
    """The binaries, by keys that start with the kernel's function."""
    kernels = without_a_gpu(capability, dtype, tma)
    _alive = [part(kernels, Inputs(kernels)) for part in parts]
    kernels.compile(8192)
    return kernels.gpu.launch.compiled


def assert_fits(compiled, capability):
    binaries, limit = compiled.values(), SHARED_KIB[capability] << 10
    assert [key for key, each in compiled.items() if each.metadata.shared > limit] == []
    assert max(each.metadata.tmem_size or 0 for each in binaries) <= TENSOR_MEMORY_COLUMNS


def test_the_parts_reach_every_kernel(monkeypatch):
    """So a new kernel is in a self-test, and is compiled for each chip below."""
    skip_compiling(monkeypatch)
    files = Path(cuda.__file__).parent.glob("[a-z]*.py")
    modules = [import_module(f"{cuda.__name__}.{file.stem}") for file in files]
    functions = {
        each.fn
        for module in modules
        for each in vars(module).values()
        if isinstance(each, triton.JITFunction) and "DEPENDENT" in each.arg_names
    }
    called = {name for each in functions for name in each.__code__.co_names}
    kernels = {each for each in functions if each.__name__ not in called}
    reached = {key[0] for capability in (86, 90) for key in compile_for(capability, PARTS)}
    assert reached == kernels


@pytest.mark.parametrize("capability", [80, 86, 89])
def test_the_path_without_tma_compiles_within_shared_memory(capability):
    assert_fits(compile_for(capability, [plain_layers]), capability)


@pytest.mark.parametrize("outputs", [512, 520])
def test_the_largest_hopper_tile_fits_with_every_ending(outputs):
    kernels = without_a_gpu(90)
    inputs = Inputs(kernels)
    x, weight = inputs.values(4096, 512), inputs.weight(outputs, 512)
    assert tiles.choose(tiles.HOPPER.dense, len(x), outputs) == tiles.HOPPER.dense[-1][-1]
    with kernels.gpu.launch.rehearsal():
        product(kernels, x, weight, residual=inputs.values(4096, outputs))
        product(kernels, x, weight, float32=True)
    assert len(kernels.gpu.launch.compiled) == 2
    assert_fits(kernels.gpu.launch.compiled, 90)


def racing_kernels(compiled):
    return [key for key, each in compiled.items() if overwritten_operands(disassemble(each))]


@pytest.mark.parametrize(("pending", "found"), [("0x0", set()), ("0x1", {"LDS.64 R7, [R0]"})])
def test_a_write_to_an_operand_in_flight_is_found_across_a_loop(pending, found):
    loop = f""".L_x_0:
        LDS.64 R7, [R0] ;
        HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR16], R24, gsb0 ;
        WARPGROUP.DEPBAR.LE gsb0, {pending} ;
        @P2 BRA `(.L_x_0) ;"""
    assert overwritten_operands(loop) == found


def test_the_wait_keeps_an_unpacked_weight_whole_while_wgmma_reads_it(monkeypatch):
    """Once no kernel races without it, ptxas has been fixed and the wait can go."""

    def int4_experts(kernels, inputs):
        return experts(kernels, pack(kernels, inputs.weight(256, 512, 4, 128)))

    assert racing_kernels(compile_for(90, [int4_experts])) == []
    form = products._format
    monkeypatch.setattr(products, "_format", lambda *of: replace(form(*of), wgmma_registers=False))
    assert racing_kernels(compile_for(90, [int4_experts]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tma"), [("bfloat16", True), ("bfloat16", False), ("float16", True)]
)
def test_no_kernel_overwrites_what_wgmma_reads(dtype, tma):
    assert racing_kernels(compile_for(90, PARTS, getattr(torch, dtype), tma)) == []


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles_within_shared_memory(capability):
    assert_fits(compile_for(capability, PARTS), capability)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("capability", [86, 90])
def test_other_dtypes_compile_within_shared_memory(capability, dtype):
    parts = [plain_layers, integer_formats, fp8_caches]
    assert_fits(compile_for(capability, parts, getattr(torch, dtype)), capability)
