import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from replique.errors import StartupError
from replique.inference.models.config import read_model_spec
from replique.inference.models.digest import model_digest
from replique.inference.models.manifest import Manifest
from tests.support.checkpoints import write_checkpoint
from tests.support.decoding import DEVICES, edit_tensors, greedy, load, logits_of, random_tokens

NAME = "model.layers.1.mlp.up_proj.weight"


def digest(folder, dtype="auto", dummy=False):
    spec = read_model_spec(folder, dtype)
    return model_digest(spec, Manifest.read(spec, folder, dummy))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:100], "truncated or not a safetensors file"),
        (lambda data: b"", "truncated or not a safetensors file"),
        (lambda data: b"<html>Sign in</html>", "not a safetensors file"),
        (lambda data: data.replace(b"[128]", b"[129]", 1), "not a safetensors file.*shape"),
        (lambda data: b"version 1\noid sha256:0\nsize 1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    for start in (load, digest):
        with pytest.raises(StartupError, match=f"model.safetensors.*{message}"):
            start(tmp_path)


@pytest.mark.parametrize(
    ("shards", "file", "message"),
    [
        (1, "model.safetensors", "no safetensors weights"),
        (2, "model-00002-of-00002.safetensors", "00002-of-00002.safetensors is missing"),
    ],
)
def test_a_missing_file_is_named(tmp_path, shards, file, message):
    (write_checkpoint(tmp_path, shards=shards) / file).unlink()
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensor: None, f"lack {NAME}"),
        (lambda tensor: tensor.T, rf"{NAME}.*\[128, 256\] where config.json implies \[256, 128\]"),
        (lambda tensor: tensor.to(torch.float8_e4m3fn), f"{NAME}.*stored as F8_E4M3"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, message):
    edit_tensors(write_checkpoint(tmp_path), NAME, change)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_weights_of_layers_that_the_config_lacks_are_reported(tmp_path, caplog):
    path = write_checkpoint(tmp_path) / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "num_hidden_layers": 1}))
    load(tmp_path)
    assert "more layers" in caplog.text


def test_two_models_in_one_folder_are_refused(tmp_path):
    for seed in range(2):
        file = write_checkpoint(tmp_path, seed=seed) / "model.safetensors"
        file.rename(tmp_path / f"try-{seed}.safetensors")
    with pytest.raises(StartupError, match="different weights"):
        load(tmp_path)


def test_a_tied_table_may_be_stored_as_the_head(tmp_path):
    path = write_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    expected = logits_of(load(tmp_path), random_tokens(5))
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, path)
    assert logits_of(load(tmp_path), random_tokens(5)).equal(expected)


def test_a_stored_head_is_shared_only_if_it_equals_the_embedding(tmp_path):
    path = write_checkpoint(tmp_path) / "config.json"
    expected = logits_of(load(tmp_path), random_tokens(5))
    path.write_text(json.dumps({**json.loads(path.read_text()), "tie_word_embeddings": True}))
    assert logits_of(load(tmp_path), random_tokens(5)).equal(expected)
    table = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"].clone()
    edit_tensors(tmp_path, "lm_head.weight", lambda head: table)
    embedding, head = load(tmp_path).head_weights["table"]
    assert head is embedding


def test_a_loaded_model_no_longer_needs_its_files(tmp_path):
    decoder = load(write_checkpoint(tmp_path))
    expected = logits_of(decoder, random_tokens(5))
    write_checkpoint(tmp_path, seed=1)
    assert logits_of(decoder, random_tokens(5)).equal(expected)


def test_an_index_beside_a_single_file_counts_only_if_it_adds_to_it(tmp_path):
    """Quantisers put an MTP layer in a file of its own, and a merge leaves a stale index."""
    expected = digest(write_checkpoint(tmp_path))
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {NAME: "model-00001-of-00002.safetensors"}}))
    assert digest(tmp_path) == expected

    save_file({NAME: load_file(tmp_path / "model.safetensors")[NAME]}, tmp_path / "x.safetensors")
    edit_tensors(tmp_path, NAME, lambda tensor: None)
    places = {"model.norm.weight": "model.safetensors", NAME: "x.safetensors"}
    index.write_text(json.dumps({"weight_map": places}))
    assert digest(tmp_path) == expected


def test_digest_ignores_place_sharding_and_idle_settings(tmp_path):
    single = write_checkpoint(tmp_path / "single")
    sharded = write_checkpoint(tmp_path / "sharded", shards=3, max_position_embeddings=99, note="x")
    shutil.copy(single / "model.safetensors", sharded / "consolidated.safetensors")
    assert digest(single) == digest(sharded)


def test_digest_follows_every_weight_bit_and_every_constant(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", vocab_size=5000)
    path = write_checkpoint(tmp_path / "flipped", vocab_size=5000) / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    settings = [{"rope_theta": 10001.0}, {"rms_norm_eps": 1e-6}, {"architecture": "mistral"}]
    others = [write_checkpoint(tmp_path / next(iter(s)), vocab_size=5000, **s) for s in settings]
    digests = [digest(folder) for folder in (plain, path.parent, *others)]
    digests += [digest(plain, "float16"), digest(plain, dummy=True)]
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("granitemoe", {"embedding_multiplier": 12.0, "attention_multiplier": 1 / 64}),
        ("qwen2", {"dtype": "float16", "quantization_config": {"bits": 4, "group_size": 64}}),
    ],
)
def test_deep_dummy_models_are_finite_varied_and_repeatable(
    tmp_path, architecture, options, device
):
    path = write_checkpoint(tmp_path, architecture, **options) / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "num_hidden_layers": 40}))
    (tmp_path / "model.safetensors").unlink()
    decoder, again = (load(tmp_path, device=device, dummy=True) for _ in range(2))
    logits = logits_of(decoder, random_tokens(8))
    assert 2 < logits.std() < 4
    assert logits.equal(logits_of(again, random_tokens(8)))
    assert len(set(greedy(decoder, [5, 6, 7], 40))) >= 25
