import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from replique.errors import StartupError
from replique.inference.models.files import TensorFiles, TensorNames
from replique.inference.models.formats import read_quantization
from replique.inference.models.formats.dense import dequantize
from replique.inference.models.formats.format import Reader
from replique.inference.models.weights import Linear, Random, Split
from tests.support.decoding import (
    DEVICES,
    assert_close,
    edit_tensors,
    greedy,
    load,
    logits_of,
    logits_on_ranks,
    random_tokens,
    transformers_logits,
)
from tests.support.quantized import write_quantized_checkpoint

V2 = {"checkpoint_format": "gptq_v2"}
UNNAMED = {"quant_method": None}
OLD_AWQ = {**UNNAMED, "bits": None, "group_size": None, "w_bit": 4, "q_group_size": 32}
VARIANTS = {
    "v1": {},
    "v2": V2,
    "8 bits, v1": {"bits": 8},
    "8 bits, v2, symmetric": {"bits": 8, "sym": True, **V2},
    "v1 labelled v2": {"sym": True, "labels": V2},
    "v2 labelled v1": {"sym": True, **V2, "labels": {"checkpoint_format": "gptq"}},
    "asymmetric labelled symmetric": {"labels": {"sym": True}},
    "desc_act": {"desc_act": True},
    "desc_act unlabelled": {"desc_act": True, "labels": {"desc_act": False}},
    "one group": {"group_size": -1, "desc_act": True},
    "short last group": {"group_size": 128, "intermediate_size": 320, "desc_act": True},
    "real and spurious biases": {"architecture": "qwen2", "spurious_biases": True},
    "quantised head": {"layers": {"lm_head": {}}, "vocab_size": 520},
    "settings per layer": {
        "layers": {"down_proj": {"bits": 8, "group_size": 64}, "o_proj": None},
        "labels": {
            "pack_dtype": "int32",
            "dynamic": {"+:.*down_proj": {"bits": 8, "group_size": 64}, "-:.*o_proj": {}},
        },
    },
    "unlike parts": {"desc_act": True, "layers": {"k_proj": {"order_seed": 1}, "up_proj": None}},
    "quantize_config.json": {"separate_file": "quantize_config.json", "labels": UNNAMED},
    "experts": {"architecture": "mixtral", "desc_act": True, "layers": {"1.w2": {"order_seed": 1}}},
    "unlike experts": {"architecture": "mixtral", "layers": {"1.w2": None, "2.w1": {"bits": 8}}},
    "awq": {"method": "awq", "architecture": "qwen2"},
    "awq experts": {"method": "awq", "architecture": "qwen3_moe", "group_size": 64},
    "awq head": {"method": "awq", "layers": {"lm_head": {}}, "vocab_size": 520},
    "quant_config.json": {"method": "awq", "separate_file": "quant_config.json", "labels": OLD_AWQ},
}
# The formats are read by the same code on both devices, so a few cover the GPU's kernels.
CASES = [(variant, "cpu") for variant in VARIANTS] + [
    pytest.param(variant, "cuda", marks=pytest.mark.gpu)
    for variant in ("8 bits, v1", "desc_act", "one group", "experts", "unlike experts", "awq")
]


@pytest.mark.parametrize(("variant", "device"), CASES)
def test_variant_agrees_with_transformers_on_its_dequantised_twin(tmp_path, variant, device):
    twin, tokens = tmp_path / "twin", random_tokens(20)
    folder = write_quantized_checkpoint(tmp_path / "packed", twin=twin, **VARIANTS[variant])
    expected = transformers_logits(twin, tokens)
    for dtype in ("float32", "float16") if device == "cpu" else ("float16",):
        assert_close(logits_of(load(folder, dtype, device), tokens), expected, dtype)


@pytest.mark.parametrize(
    ("variant", "dummy"),
    [
        ("short last group", False),
        ("quantised head", False),
        ("awq head", False),
        ("experts", True),
    ],
)
def test_every_group_size_gets_the_same_bits(tmp_path, variant, dummy):
    folder, tokens = write_quantized_checkpoint(tmp_path, **VARIANTS[variant]), random_tokens(12)
    alone = logits_of(load(folder, dummy=dummy), tokens)
    for size in (2, 4):
        assert all(map(alone.equal, logits_on_ranks(size, folder, tokens, dummy=dummy)))


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("gptq4", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("gptq8", {"bits": 8, "group_size": -1, "sym": True}),
        ("gptq4_v2", {"bits": 4, "group_size": 32, **V2}),
        ("awq4", {"quant_method": "awq", "bits": 4, "group_size": 32}),
    ],
)
def test_layers_packed_by_the_quantisers_themselves_unpack_exactly(name, declared):
    """`packed/model.safetensors` is ours, and holds random numbers from no published model.

    GPTQModel 7.3 packed its `gptq` layers and AutoAWQ 0.2 its `awq` one. Each `dequantized` tensor
    is what that tool unpacks them to, in fp32.
    """
    folder = Path(__file__).with_name("packed")
    expected = load_file(folder / "model.safetensors")[f"{name}.dequantized"]
    scheme = read_quantization(folder, declared, None, TensorNames())
    reader = Reader(TensorFiles(folder, TensorNames()), torch.float32, torch.device("cpu"))
    linear = Linear(name, Split(len(expected)), expected.shape[1], Random(1))
    for rows in (slice(0, 16), slice(3, 11)):
        weight = scheme.read(reader, linear, rows)
        assert dequantize(weight, torch.float32).values.equal(expected[rows])


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("qzeros", lambda zeros: None),
        ("qzeros", torch.zeros_like),
        ("g_idx", lambda groups: None),
        ("g_idx", torch.zeros_like),
    ],
)
def test_tensors_that_a_symmetric_file_does_not_need_may_be_blank(tmp_path, part, change):
    folder, tokens = write_quantized_checkpoint(tmp_path, sym=True), random_tokens(5)
    expected = logits_of(load(folder), tokens)
    edit_tensors(folder, f"model.layers.0.mlp.down_proj.{part}", change)
    assert logits_of(load(folder), tokens).equal(expected)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("g_idx", lambda groups: None, "lack .*g_idx"),
        ("g_idx", lambda groups: groups + 1, "does not put 32 inputs in each group"),
        ("qzeros", lambda zeros: None, "lack .*qzeros"),
        ("qweight", lambda words: words[:24], "has 3 bits"),
        ("qweight", lambda words: words[:, :64], "qweight.*has shape"),
        ("qweight", lambda words: words[0, 0], "qweight.*has shape"),
        ("qweight", lambda words: words.short(), "stored as I16"),
        ("scales", lambda scales: scales.repeat(2, 1), "down_proj"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, part, change, message):
    folder = write_quantized_checkpoint(tmp_path, desc_act=True)
    edit_tensors(folder, f"model.layers.0.mlp.down_proj.{part}", change)
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_packed_weights_without_their_settings_are_refused(tmp_path):
    folder = write_quantized_checkpoint(tmp_path, separate_file="quantize_config.json")
    (folder / "quantize_config.json").unlink()
    with pytest.raises(StartupError, match=r"nothing says how.*quantize_config\.json"):
        load(folder)


def test_an_undeclared_bias_is_reported_unless_it_is_zero(tmp_path, caplog):
    load(write_quantized_checkpoint(tmp_path, spurious_biases=True))
    assert not caplog.text
    edit_tensors(tmp_path, "model.layers.0.mlp.up_proj.bias", torch.ones_like)
    load(tmp_path)
    assert "up_proj.bias" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_real_checkpoint_agrees_with_its_quantisers_dequantised_copy(device):
    if not (name := os.environ.get("QUANTIZED_MODEL")):
        pytest.skip("set QUANTIZED_MODEL to a folder that has a FOLDER-dequantized beside it")
    folder = Path(name)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode("The capital of Italy is Rome. The capital of France is").ids
    expected = transformers_logits(f"{folder}-dequantized", tokens)
    dtype = "float32" if device == "cpu" else "float16"
    decoder = load(folder, dtype, device)
    assert_close(logits_of(decoder, tokens), expected, dtype)
    assert "Paris" in tokenizer.decode(greedy(decoder, tokens, 3))
