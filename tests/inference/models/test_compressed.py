"""compressed-tensors' int4 and int8 weights."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.shapes import write_shape
from replique.errors import StartupError
from replique.inference.config import WorkerConfig
from replique.inference.models.config import read_model_spec
from replique.inference.models.files import TensorFiles, TensorNames
from replique.inference.models.formats import read_quantization
from replique.inference.models.formats.dense import dequantize
from replique.inference.models.formats.format import Reader
from replique.inference.models.weights import Linear, Random, Split
from tests.support.checkpoints import write_checkpoint
from tests.support.decoding import (
    assert_close,
    edit_tensors,
    load,
    logits_of,
    logits_on_ranks,
    random_tokens,
    transformers_logits,
)
from tests.support.invariance import check_invariance
from tests.support.quantized import write_quantized_checkpoint

UNPACKED = {"checkpoint_format": "int-quantized"}
VARIANTS = {
    "int4 groups": {"sym": True, "architecture": "qwen2", "layers": {"o_proj": None}},
    "int8 channels": {"bits": 8, "group_size": -1, "sym": True, **UNPACKED},
    "experts in activation order": {"architecture": "mixtral", "desc_act": True},
    "two schemes and a head": {
        "layers": {"down_proj": {"bits": 8, "group_size": 64, "sym": True}, "lm_head": {}},
        "vocab_size": 516,
    },
}
DOWN = "model.layers.0.mlp.down_proj"
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True}


def write(folder, variant, **options):
    options = {"checkpoint_format": "pack-quantized", **VARIANTS[variant], **options}
    return write_quantized_checkpoint(folder, method="compressed-tensors", **options)


def declare(*others, group=None, **weights):
    groups = [{"targets": ["Linear"], "weights": INT4 | weights, **(group or {})}, *others]
    groups = {f"group_{index}": each for index, each in enumerate(groups)}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


def spec_with(folder, declared):
    return read_model_spec(write_shape("llama-3.1-8b", folder, quantization_config=declared))


@pytest.mark.parametrize(
    ("variant", "device"),
    [(variant, "cpu") for variant in VARIANTS]
    + [pytest.param(variant, "cuda", marks=pytest.mark.gpu) for variant in list(VARIANTS)[1:3]],
)
def test_variant_agrees_with_transformers_on_its_dequantised_twin(tmp_path, variant, device):
    twin, tokens = tmp_path / "twin", random_tokens(20)
    folder = write(tmp_path / "packed", variant, twin=twin)
    expected = transformers_logits(twin, tokens)
    for dtype in ("float32", "float16") if device == "cpu" else ("float16",):
        assert_close(logits_of(load(folder, dtype, device), tokens), expected, dtype)


def test_layers_that_the_library_wrote_unpack_exactly():
    """`compressed/model.safetensors` is ours, and holds random numbers from no published model.

    compressed-tensors 0.21 wrote its layers, and 0.13 those with `actorder: group`, which later
    versions lack. Each `dequantized` tensor is what the library unpacks them to.
    """
    folder = Path(__file__).with_name("compressed")
    tensors = load_file(folder / "model.safetensors")
    configs = json.loads((folder / "configs.json").read_text())
    reader = Reader(TensorFiles(folder, TensorNames()), torch.float32, torch.device("cpu"))
    assert len(configs) == 10
    for name, (layout, weights) in configs.items():
        expected = tensors[f"{name}.dequantized"]
        scheme = read_quantization(
            folder, declare(group={"weights": weights, "format": layout}), None, TensorNames()
        )
        linear = Linear(name, Split(len(expected)), expected.shape[1], Random(1))
        for rows in (slice(0, 10), slice(3, 9)):
            weight = scheme.read(reader, linear, rows)
            assert weight.bits == weights["num_bits"]
            assert dequantize(weight, torch.float32).values.equal(expected[rows]), name


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8"])
def test_a_model_that_the_library_wrote_agrees_with_what_it_dequantises(tmp_path, preset):
    library = pytest.importorskip("compressed_tensors", reason="pip install compressed-tensors")
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    floats = write_checkpoint(tmp_path / "floats", "qwen2", dtype="float32")
    model, twin = (AutoModelForCausalLM.from_pretrained(floats) for _ in range(2))
    config = library.QuantizationConfig(
        config_groups={preset: ["Linear"]}, ignore=["lm_head", r"re:.*1\.self_attn\.o_proj"]
    )
    library.quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
            scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
            layer.weight_scale.data = scales
            if not scheme.weights.symmetric:
                layer.weight_zero_point.data = zeros
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "packed")
    compressor.update_config(tmp_path / "packed")
    compressor.decompress_model(model)
    assert not twin.load_state_dict(model.state_dict(), strict=False).missing_keys
    twin.save_pretrained(tmp_path / "twin")

    tokens = random_tokens(20)
    logits = logits_of(load(tmp_path / "packed"), tokens)
    assert_close(logits, transformers_logits(tmp_path / "twin", tokens), "float32")
    assert not logits.equal(logits_of(load(floats), tokens))


@pytest.mark.parametrize(
    ("variant", "dummy"), [("two schemes and a head", False), ("experts in activation order", True)]
)
def test_two_ranks_get_the_bits_of_one(tmp_path, variant, dummy):
    folder, tokens = write(tmp_path, variant), random_tokens(12)
    alone = logits_of(load(folder, dummy=dummy), tokens)
    assert all(map(alone.equal, logits_on_ranks(2, folder, tokens, dummy=dummy)))


def test_bits_do_not_depend_on_conditions(tmp_path):
    folder = write(tmp_path, "experts in activation order")
    settings = {"max_model_len": 192, "threads": 1, "quantization": "compressed-tensors"}
    config = WorkerConfig(str(folder), device="cpu", **settings)
    check_invariance(config, [{"max_num_batched_tokens": 23, "kv_cache_tokens": 192}], 1, 4, 60, 16)


@pytest.mark.parametrize(
    ("variant", "part", "change", "message"),
    [
        ("int4 groups", "weight_scale", lambda scales: None, "lack .*weight_scale"),
        ("int4 groups", "weight_scale", lambda scales: scales[:, :1], "weight_scale.*has shape"),
        ("int4 groups", "weight_scale", lambda scales: scales / 0, "not finite"),
        ("int4 groups", "weight_packed", lambda words: words.repeat(1, 2), "packed.*has shape"),
        ("int4 groups", "weight_zero_point", lambda zeros: None, "lack .*zero_point"),
        ("int4 groups", "weight_g_idx", lambda groups: groups // 2, "32 inputs in each group"),
        ("int8 channels", "weight", lambda codes: codes.half(), "stored as F16"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, variant, part, change, message):
    folder = write(tmp_path, variant, sym=False, desc_act=True)
    edit_tensors(folder, f"{DOWN}.{part}", change)
    with pytest.raises(StartupError, match=message):
        load(folder)


def test_int8_values_under_an_int4_label_are_refused(tmp_path):
    labels = declare(strategy="channel", group_size=None) | {"format": "int-quantized"}
    with pytest.raises(StartupError, match="values past 4 bits"):
        load(write(tmp_path, "int8 channels", labels=labels))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (declare(num_bits=3), "in int3"),
        (declare(group_size=16), "group size of 16"),
        (declare(strategy="block"), "a scale for each block"),
        (declare(dynamic=True), "dynamic weights"),
        (declare(type="codebook"), "codebook4"),
        (declare() | {"format": "marlin-24"}, "marlin-24 format"),
        (declare() | {"format": "dense"}, "dense format"),
        (declare(type="float", group={"format": "nvfp4-pack-quantized"}), "nvfp4-pack-quantized"),
        (declare() | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask sparsity"),
        (declare() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (declare() | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        (declare({"targets": ["Embedding"], "weights": INT4}), "quantised embedding"),
        (declare({"targets": ["mlp"], "weights": {"type": "float"}}), "both float and int"),
        (declare(["Linear"]), "without a scheme"),
    ],
)
def test_another_kind_is_refused_by_name_from_the_config_alone(tmp_path, declared, message):
    with pytest.raises(StartupError, match=f"{message}.* is not supported"):
        spec_with(tmp_path, declared)


def test_activations_that_stay_unquantised_are_reported(tmp_path, caplog):
    spec_with(tmp_path, declare())
    assert not caplog.text
    spec_with(tmp_path, declare(group={"input_activations": {"num_bits": 8, "dynamic": True}}))
    assert "input_activations are not quantised" in caplog.text


def test_the_memory_estimate_follows_the_tensors_where_there_are_any(tmp_path):
    exact = read_model_spec(write(tmp_path / "exact", "int4 groups")).weight_bytes(1)
    # The library takes a name for that module alone.
    for labels in ({"ignore": []}, {"ignore": ["model.layers.0.mlp", "re:.*o_proj"]}):
        folder = write(tmp_path / "loose", "int4 groups", labels=labels)
        spec = read_model_spec(folder)
        assert spec.weight_bytes(1, folder) == exact != spec.weight_bytes(1)


def test_the_memory_estimate_follows_targets_and_ignore(tmp_path):
    plain = spec_with(tmp_path, declare()).weight_bytes(1)
    int8 = {"targets": [r"re:.*\.0\.mlp\.down_proj"], "weights": INT4 | {"num_bits": 8}}
    values = 4096 * 14336
    assert spec_with(tmp_path, declare(int8)).weight_bytes(1) - plain == values / 2
    ignored = spec_with(tmp_path, declare() | {"ignore": [DOWN]}).weight_bytes(1)
    assert ignored - plain == values * (2 - 1 / 2 - 4 / 128)
