"""Output bits, held to recorded digests. They may change only together with the fingerprint.

`pytest tests/golden --record-golden` records them again, and refuses new bits under an old
fingerprint. Add `-m gpu` on a GPU.
"""

import fcntl
import hashlib
import json
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

from benchmarks.adapters import write_random_adapter
from benchmarks.shapes import write_shape
from replique import Engine
from replique.inference.models.config import read_model_spec
from tests.support import gpu, models
from tests.support.checkpoints import ARCHITECTURES, write_checkpoint, write_tokenizer
from tests.support.mesh import REPO
from tests.support.pooling import write_classifier, write_embedder
from tests.support.quantized import write_quantized_checkpoint as quantized
from tests.support.saved import QWEN3_5, QWEN3_5_EXPERTS, SIZES

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
MODELS = {
    **{
        f"{family}-{dtype}": partial(write_checkpoint, architecture=family, dtype=dtype)
        for family in ARCHITECTURES
        for dtype in ("bfloat16", "float16", "float32")
    },
    "llama-tied-biased-yarn": partial(
        write_checkpoint,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
        rope_scaling=YARN,
    ),
    "qwen2-window-in-one-layer": partial(
        write_checkpoint,
        architecture="qwen2",
        use_sliding_window=True,
        sliding_window=40,
        max_window_layers=1,
    ),
    "qwen3_moe-dense-first-layer": partial(
        write_checkpoint, architecture="qwen3_moe", mlp_only_layers=[0]
    ),
    "gptq-4": quantized,
    "gptq-4-desc_act": partial(quantized, desc_act=True),
    "gptq-4-v2-symmetric": partial(quantized, checkpoint_format="gptq_v2", sym=True),
    "gptq-8": partial(quantized, bits=8),
    "gptq-4-experts": partial(quantized, architecture="mixtral"),
    "awq": partial(quantized, architecture="qwen2", method="awq"),
    "awq-experts": partial(quantized, architecture="qwen3_moe", method="awq"),
}
RANDOM_WEIGHTS = (
    "granitemoe-bfloat16",
    "qwen3-float16",
    "llama-tied-biased-yarn",
    "gptq-4-desc_act",
)
SMALL_SHAPES = {
    "smollm3": partial(write_shape, "llama-3.1-8b", model_type="smollm3", rope_scaling=None),
    "qwen3.5": partial(write_shape, "qwen3.5-9b", **QWEN3_5),
    "qwen3.5-experts-fp8": partial(
        write_shape, "qwen3.5-35b-a3b", fp8=True, **QWEN3_5, **QWEN3_5_EXPERTS
    ),
}
POOLING_MODELS = {
    "classifier": write_classifier,
    "reward": partial(write_classifier, labels=1, family="qwen3", torch_dtype="float16"),
    "process-reward": partial(
        write_classifier, head="ForProcessRewardModel", labels=2, family="qwen2"
    ),
    "embedding": write_embedder,
    "mean-embedding": partial(write_embedder, mode="mean_tokens", family="mistral"),
}
REAL_SHAPES = {
    "qwen3.5-9b": partial(write_shape, "qwen3.5-9b", layers=4),
    "qwen3.5-35b-a3b-fp8": partial(write_shape, "qwen3.5-35b-a3b", layers=4, fp8=True),
    "llama-3.1-8b-fp8": partial(write_shape, "llama-3.1-8b", layers=2, fp8=True),
    "llama-3.1-8b": partial(write_shape, "llama-3.1-8b", layers=2),
    "llama-3.1-8b-int4": partial(write_shape, "llama-3.1-8b", layers=2, int4=True),
    "mixtral-8x7b": partial(write_shape, "mixtral-8x7b", layers=1),
}

# The long prompt spans several pages, attention segments and windows.
PROMPTS = ["The river", "A lamp stood in the hall, and the rain came down. " * 12]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "n": {"type": "integer"}},
    "required": ["name", "n"],
}
SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "seed": 7, "n": 2}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": -0.2}
MODES = {
    "greedy": {"temperature": 0, "ignore_eos": True},
    "sampled": {**SAMPLED, **PENALTIES, "logit_bias": {"40": 2.5}, "ignore_eos": True},
    "constrained": {"temperature": 0, "json_schema": SCHEMA, "finish_within_limit": True},
}
LOGPROBS = ("output_token_logprobs", "output_top_logprobs", "input_token_logprobs")


def measure(folder, **settings):
    sizes = {"max_model_len": 1024, "max_total_tokens": 4096, "max_num_seqs": 8}
    with Engine(folder, max_num_batched_tokens=512, **sizes, **settings) as engine:
        if engine._model.info().pooler:
            return {"fingerprint": engine.fingerprint, "pooled": pooled_digest(engine)}
        adapter = next(iter(settings.get("lora_modules", ())), None)
        digests = {mode: digest(engine, options, adapter) for mode, options in MODES.items()}
        if adapter:
            meta = engine.generate("a", {"max_new_tokens": 1}, lora_path=adapter)["meta_info"]
            return {"fingerprint": meta["system_fingerprint"], **digests}
        return {"fingerprint": engine.fingerprint, **digests}


def digest(engine, options, adapter):
    results = engine.generate(
        PROMPTS,
        {"max_new_tokens": 24, **options},
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=2,
        use_tqdm=False,
        lora_path=adapter,
    )
    # JSON writes a float so that it reads back to the same bits.
    bits = [[each["output_ids"], *map(each["meta_info"].get, LOGPROBS)] for each in results]
    return hashlib.sha256(json.dumps(bits).encode()).hexdigest()[:16]


def pooled_digest(engine):
    results = [engine.encode(PROMPTS, use_activation=wanted) for wanted in (False, True)]
    bits = [each["embedding"] for batch in results for each in batch]
    return hashlib.sha256(json.dumps(bits).encode()).hexdigest()[:16]


@pytest.fixture
def check(request):
    def check(case, folder, device, **settings):
        path, libraries = platform(device)
        run = partial(measure, folder, device=device, disable_tma=not gpu.tma, **settings)
        if request.config.getoption("record_golden"):
            record(path, libraries, case, run())
            return
        recorded = json.loads(path.read_text()) if path.exists() else {}
        if recorded.get("libraries") != libraries:
            pytest.skip(f"{path.name} holds no digests for {libraries}")
        if device == "cuda" and case not in recorded:  # Only that GPU can record it.
            pytest.skip(f"{path.name} holds no digests of {case}; use --record-golden")
        assert run() == recorded[case]

    return check


def platform(device):
    """The device's file of digests, and the library versions that its fingerprints cover."""
    name, compiler = "cpu", "numba"
    if device == "cuda":
        name, compiler = import_module("torch").cuda.get_device_name(), "triton"
    versions = {each: import_module(each).__version__ for each in (compiler, "tokenizers", "torch")}
    return Path(__file__).with_name(f"{name.lower().replace(' ', '-')}.json"), versions


def record(path, libraries, case, measured):
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Tests run side by side.
        file.seek(0)
        cases = json.loads(file.read() or "{}")
        before = cases.get(case, measured)
        assert before == measured or before["fingerprint"] != measured["fingerprint"], (
            "the bits have changed, so the fingerprint must change too"
        )
        cases |= {case: measured, "libraries": libraries}
        lines = [f"{json.dumps(name)}: {json.dumps(cases[name])}" for name in sorted(cases)]
        file.truncate(0)
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_bits_are_the_recorded_ones(tmp_path, check, name, device):
    check(name, MODELS[name](tmp_path), device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bits_with_an_adapter_are_the_recorded_ones(tmp_path, check, device):
    folder = write_checkpoint(tmp_path, intermediate_size=2304)  # Three segments on a GPU.
    adapter = write_random_adapter(folder / "adapter", read_model_spec(folder), rank=20, seed=0)
    settings = {"lora_modules": {"a": str(adapter)}, "max_lora_rank": 32}
    check("llama with an adapter", folder, device, **settings)


@pytest.mark.parametrize("name", RANDOM_WEIGHTS)
def test_bits_of_random_weights_are_the_recorded_ones(tmp_path, check, name):
    check(f"{name}, random weights", MODELS[name](tmp_path), "cpu", load_format="dummy")


@pytest.mark.parametrize("name", SMALL_SHAPES)
def test_bits_at_small_shapes_are_the_recorded_ones(tmp_path, check, name):
    shape = SMALL_SHAPES[name]
    write_tokenizer(shape(tmp_path, **SIZES | shape.keywords))
    check(f"{name}, random weights", tmp_path, "cpu", load_format="dummy")


@pytest.mark.parametrize("name", models.MODELS)
def test_bits_of_each_format_and_cache_are_the_recorded_ones(tmp_path, check, name):
    model = models.MODELS[name]
    check(f"{name}, random weights", model.write_tiny(tmp_path), "cpu", **model.settings)


@pytest.mark.parametrize("name", POOLING_MODELS)
def test_pooled_bits_are_the_recorded_ones(tmp_path, check, name):
    steps = {"step_tag_id": 276} if name == "process-reward" else None  # The token " r".
    check(name, POOLING_MODELS[name](tmp_path), "cpu", pooler_config=steps)


@pytest.mark.gpu(gib=13)
@pytest.mark.parametrize("name", REAL_SHAPES)
def test_bits_at_real_shapes_are_the_recorded_ones(tmp_path, check, name):
    write_tokenizer(REAL_SHAPES[name](tmp_path))
    check(f"{name}, random weights", tmp_path, "cuda", load_format="dummy")


@pytest.mark.slow
@pytest.mark.parametrize("name", models.on_a_gpu())
def test_bits_of_real_layers_are_the_recorded_ones(tmp_path, check, name):
    model = models.MODELS[name]
    check(f"{name}, random weights", model.write_layers(tmp_path), "cuda", **model.settings)


def test_cpu_digests_are_of_the_pinned_libraries():
    """Otherwise new pins would turn the tests above into skips."""
    libraries = json.loads(Path(__file__).with_name("cpu.json").read_text())["libraries"]
    pins = {f"{name}=={version.partition('+')[0]}" for name, version in libraries.items()}
    assert pins <= set((REPO / "constraints.txt").read_text().split())
