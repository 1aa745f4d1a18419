import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.shapes import MXFP4, write_shape
from replique.errors import StartupError
from replique.inference.models.config import read_model_spec
from replique.inference.models.formats.dense import dequantize
from replique.kernels.linear import Mxfp4Weight
from tests.support.decoding import (
    DEVICES,
    assert_close,
    edit_tensors,
    load,
    logits_of,
    logits_on_ranks,
    random_tokens,
    transformers_logits,
)
from tests.support.saved import GPT_OSS, save_checkpoint

TOKENS = random_tokens(200)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """A checkpoint as the hub ships it, the copy that transformers dequantises, and its logits."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    floats = save_checkpoint(tmp_path_factory.mktemp("floats"), "gpt_oss", **GPT_OSS)
    packed = shutil.copytree(floats, tmp_path_factory.mktemp("packed"), dirs_exist_ok=True)
    dense, generator = load_file(packed / "model.safetensors"), torch.Generator().manual_seed(0)
    tensors = {name: each.clone() for name, each in dense.items()}
    for name in [name for name in dense if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape, options = (
            (experts, outputs, inputs // 32),
            {"generator": generator, "dtype": torch.uint8},
        )
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
        # Gates and ups are large enough for some to be clamped.
        lowest = 122 if "gate_up" in name else 118
        scales = tensors[f"{name}_scales"] = lowest + torch.randint(3, shape, **options)
        dense[name] = convert_moe_packed_tensors(blocks, scales)
        dense[f"{name}_bias"] = tensors[f"{name}_bias"] = 4 * dense[f"{name}_bias"]
    save_file(dense, floats / "model.safetensors")
    del dense
    save_file(tensors, packed / "model.safetensors")
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": MXFP4}))
    return packed, floats, transformers_logits(floats, TOKENS)


@pytest.mark.parametrize("device", DEVICES)
def test_it_agrees_with_transformers(copies, device):
    packed, _, expected = copies
    for dtype in ("float32", "float16", "bfloat16") if device == "cpu" else ("bfloat16",):
        assert_close(logits_of(load(packed, dtype, device), TOKENS), expected, dtype)


def test_packed_experts_give_the_bits_of_their_dequantised_copy_on_any_ranks(copies):
    packed, floats, _ = copies
    alone = logits_of(load(packed), TOKENS[:20])
    for folder in (packed, floats):
        assert all(map(alone.equal, logits_on_ranks(2, folder, TOKENS[:20])))


def test_experts_stay_packed_on_a_cpu(copies):
    (segment,) = load(copies[0]).layer_weights[1]["up"].segments
    weights, biases = 6 * 2 * 96 * 160, 6 * 2 * 96
    assert sum(each.nbytes for each in segment.memory) == weights * 17 // 32 + 4 * biases


def test_every_code_dequantises_as_in_transformers():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    codes, scales = torch.arange(32).byte()[None] % 16, torch.tensor([[125]], dtype=torch.uint8)
    blocks = (codes[:, 0::2] | codes[:, 1::2] << 4)[None, None]
    expected = convert_moe_packed_tensors(blocks, scales[None])[0].T
    assert dequantize(Mxfp4Weight(codes, scales), torch.bfloat16).values.equal(expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("down_proj_scales", lambda scales: scales.fill_(255), "down_proj_scales.*NaN"),
        ("down_proj_scales", lambda scales: None, "lack.*down_proj_scales"),
        ("gate_up_proj_blocks", lambda codes: codes[:, :-2], r"blocks.*\[6, 192, 5, 16\]"),
        ("gate_up_proj_blocks", torch.Tensor.int, "blocks.*stored as I32"),
        ("gate_up_proj_bias", lambda bias: None, "lack.*gate_up_proj_bias"),
    ],
)
def test_a_broken_tensor_is_named(copies, tmp_path, name, change, message):
    shutil.copytree(copies[0], tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, f"model.layers.1.mlp.experts.{name}", change)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_mxfp4_in_another_family_is_refused_from_the_config_alone(tmp_path):
    with pytest.raises(StartupError, match="only in the experts of gpt-oss"):
        read_model_spec(write_shape("mixtral-8x7b", tmp_path, quantization_config=MXFP4))


@pytest.mark.parametrize(("shape", "published"), [("gpt-oss-20b", 12.8), ("gpt-oss-120b", 60.8)])
def test_the_shapes_have_their_published_sizes(tmp_path, shape, published):
    spec = read_model_spec(write_shape(shape, tmp_path))
    assert spec.weight_bytes(1) / 2**30 == pytest.approx(published, rel=0.005)
    assert (spec.dtype, spec.max_positions) == (torch.bfloat16, 131072)
