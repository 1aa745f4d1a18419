"""`--tokenizer` and `--hf-overrides` give the bits and fingerprint of a folder edited by hand."""

import json
import shutil

import httpx
import pytest

from replique import Engine
from replique.errors import StartupError
from tests.support.checkpoints import write_checkpoint
from tests.support.mesh import LIGHT, serve
from tests.support.offline import LIGHT_KEYWORDS, user

OVERRIDES = {"rope_theta": 123.0, "max_position_embeddings": 300}
PARAMS = {"seed": 1, "max_tokens": 8, "regex": "[a-z]{20}"}


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.fixture(scope="module")
def tokenizer(tiny_model, tmp_path_factory):
    """Two tokens trade places, and it has its own template. The folder holds nothing else."""
    folder = tmp_path_factory.mktemp("tokenizer")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_model / name, folder)

    def swap(stored):
        vocabulary = stored["model"]["vocab"]
        vocabulary["x"], vocabulary["7"] = vocabulary["7"], vocabulary["x"]
        return stored

    edit(folder / "tokenizer.json", swap)
    template = {"chat_template": "x7 {{ messages[0].content }}"}
    edit(folder / "tokenizer_config.json", lambda stored: stored | template)
    return folder


def chat(model, **keywords):
    with Engine(model, **LIGHT_KEYWORDS | keywords) as engine:
        result = engine.chat(user("Hello"), PARAMS, return_logprob=True)
        logprobs = [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
        context = engine.get_server_info()["max_model_len"]
        return result["text"], logprobs, engine.fingerprint, context


@pytest.fixture(scope="module")
def by_hand(tiny_model, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("by_hand")
    for source in (tiny_model, tokenizer):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    edit(folder / "config.json", lambda stored: stored | OVERRIDES)
    return chat(folder)


def test_each_flag_changes_the_bits_and_the_fingerprint(tiny_model, tokenizer, by_hand):
    for keywords in ({"tokenizer": tokenizer}, {"hf_overrides": OVERRIDES}):
        _, logprobs, fingerprint, _ = chat(tiny_model, **keywords)
        assert logprobs != by_hand[1]
        assert fingerprint != by_hand[2]


def test_they_reach_every_rank(tiny_model, tokenizer, by_hand):
    dotted = {f"hf_overrides.{key}": value for key, value in OVERRIDES.items()}
    assert chat(tiny_model, tokenizer=tokenizer, tp_size=2, threads=2, **dotted) == by_hand


@pytest.mark.slow
def test_they_reach_the_gateway_and_the_worker(tiny_model, tokenizer, by_hand):
    flags = ["--tokenizer", tokenizer, "--hf-overrides", json.dumps(OVERRIDES)]
    with serve(tiny_model, *LIGHT, *flags) as mesh:
        body = {"messages": user("Hello"), "logprobs": True, **PARAMS}
        reply = httpx.post(f"{mesh.url}/v1/chat/completions", json=body, timeout=120).json()
    (choice,) = reply["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert (choice["message"]["content"], logprobs, reply["system_fingerprint"]) == by_hand[:3]


@pytest.mark.parametrize("overrides", [None, {"eos_token_id": 71}])
def test_end_tokens_stay_the_models_unless_overridden(tmp_path, tokenizer, overrides):
    model = write_checkpoint(tmp_path, tokenizer=False)
    (model / "generation_config.json").write_text('{"eos_token_id": [70]}')
    with Engine(model, tokenizer=tokenizer, hf_overrides=overrides, **LIGHT_KEYWORDS) as engine:
        params = [{"logit_bias": {token: 100}, "max_tokens": 2} for token in (2, 70, 71)]
        lengths = [len(each["output_ids"]) for each in engine.generate(["a"] * 3, params)]
    assert lengths == ([1, 2, 1] if overrides else [1, 1, 2])


def test_wrong_value_is_refused_by_name(tiny_model, tmp_path):
    with pytest.raises(StartupError, match=r"^tokenizer='.*' has no tokenizer\.json"):
        Engine(tiny_model, tokenizer=tmp_path)
    with pytest.raises(StartupError, match="hf_overrides must be a JSON object"):
        Engine(tiny_model, hf_overrides=lambda config: config)
