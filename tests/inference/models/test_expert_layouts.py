"""Quantisers store experts one by one or stacked, and each layout must give the same bits."""

import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load, save_file

from replique.errors import StartupError
from replique.inference.models.config import read_model_spec
from replique.inference.models.manifest import Manifest
from tests.support import decoding
from tests.support.checkpoints import write_checkpoint
from tests.support.decoding import logits_of, logits_on_ranks, random_tokens
from tests.support.fp8 import quantize_checkpoint
from tests.support.quantized import write_quantized_checkpoint
from tests.support.saved import GEMMA4_EXPERTS, GPT_OSS, save_checkpoint

TOKENS = random_tokens(12)
# The last block of 128 is partly filled, so that scaling gate and up apart shows.
SIZES = {"num_hidden_layers": 1, "num_experts": 4, "moe_intermediate_size": 224}


def integers(layout, **options):
    options |= {"checkpoint_format": layout, **SIZES}
    return lambda folder: write_quantized_checkpoint(
        folder, "qwen3_moe", "compressed-tensors", **options
    )


def fp8(**options):
    return lambda folder: quantize_checkpoint(
        write_checkpoint(folder / "floats", "qwen3_moe", **SIZES),
        folder / "fp8",
        compressed=True,
        **options,
    )


SOURCES = {
    "int4": integers("pack-quantized"),
    "int8": integers("int-quantized", bits=8, group_size=-1),
    "blocks": fp8(),
    "channels": fp8(strategy="channel"),
    "tensors": fp8(strategy="tensor", inputs="static"),
}


def rewritten(source, folder, change):
    shutil.copytree(source, folder)
    path = folder / "model.safetensors"
    tensors = change(load(path.read_bytes()))
    save_file({name: each.contiguous() for name, each in tensors.items()}, path)
    return folder


def stack(tensors, as_modules=False, widened=False):
    """`as_modules` gives gate_up_proj.weight_scale, in place of gate_up_proj_scale."""
    found = [re.fullmatch(r"(.*\.experts)\.0\.down_proj\.(.*)", name) for name in tensors]
    for experts, part in (each.groups() for each in found if each):
        gate, up, down = (
            torch.stack(
                [torch.atleast_1d(tensors.pop(f"{experts}.{n}.{x}_proj.{part}")) for n in range(4)]
            )
            for x in ("gate", "up", "down")
        )
        ending = f".{part}" if as_modules else f"_{part}".removeprefix("_weight")
        for name, values in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
            is_widened = widened and part == "weight"
            tensors[f"{experts}.{name}{ending}"] = values.bfloat16() if is_widened else values
    return tensors


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("int4", {}),
        ("int4", {"as_modules": True}),
        ("int8", {}),
        ("blocks", {}),
        ("channels", {"widened": True}),
        ("tensors", {}),
        ("tensors", {"as_modules": True}),
    ],
)
def test_a_quantised_stack_equals_its_experts_one_by_one(tmp_path, source, options):
    separate = SOURCES[source](tmp_path / "separate")
    stacked = rewritten(separate, tmp_path / "stacked", lambda each: stack(each, **options))
    expected = logits_of(decoding.load(separate), TOKENS)
    assert all(map(expected.equal, logits_on_ranks(2, stacked, TOKENS)))


def split_gpt_oss(tensors):
    for name in [name for name in tensors if name.endswith(".experts.gate_up_proj")]:
        experts = name.removesuffix(".gate_up_proj")
        for ending, part in (("", "weight"), ("_bias", "bias")):
            both, down = (tensors.pop(f"{experts}.{x}_proj{ending}") for x in ("gate_up", "down"))
            for x, values in (("gate", both[..., 0::2]), ("up", both[..., 1::2]), ("down", down)):
                for number, each in enumerate(values):
                    tensors[f"{experts}.{number}.{x}_proj.{part}"] = each.t().clone()
    return tensors


def test_gpt_oss_is_read_one_by_one_and_never_as_a_scaled_stack(tmp_path):
    stacked = save_checkpoint(tmp_path / "stacked", "gpt_oss", **GPT_OSS)
    separate = rewritten(stacked, tmp_path / "separate", split_gpt_oss)
    expected = logits_of(decoding.load(stacked), TOKENS)
    assert logits_of(decoding.load(separate), TOKENS).equal(expected)

    quantize_checkpoint(separate, tmp_path / "fp8", tmp_path / "twin", "channel")
    logits, twin = (
        logits_of(decoding.load(tmp_path / x, "float32"), TOKENS) for x in ("fp8", "twin")
    )
    decoding.assert_close(logits, twin, "float32")

    scale = {"model.layers.0.mlp.experts.gate_up_proj_scale": torch.ones(6, 192, 1)}
    scaled = rewritten(stacked, tmp_path / "scaled", lambda tensors: tensors | scale)
    for read in decoding.load, partial(Manifest.read, read_model_spec(scaled)):
        with pytest.raises(StartupError, match=r"gate_up_proj_scale .* supported only in MXFP4"):
            read(scaled)


def test_gemma_4_is_read_under_the_name_that_vllm_gives_its_experts(tmp_path):
    def rename(tensors):
        return {name.replace(".experts.", ".moe.experts."): each for name, each in tensors.items()}

    saved = save_checkpoint(tmp_path / "saved", "gemma4_text", **GEMMA4_EXPERTS)
    renamed = rewritten(saved, tmp_path / "renamed", rename)
    assert logits_of(decoding.load(renamed), TOKENS).equal(logits_of(decoding.load(saved), TOKENS))
