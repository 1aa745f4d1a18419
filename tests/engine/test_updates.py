"""An engine whose weights were updated gives the bits of one that started on them."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from replique import LLM, Engine, SamplingParams
from replique.errors import RequestError
from replique.inference.execution.graphs import Graphs
from replique.inference.models.manifest import Manifest
from tests.support import gpu
from tests.support.checkpoints import write_checkpoint
from tests.support.updates import MODELS, SIZES, bits, save_beside, trained

Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


def start(folder, device="cpu", **keywords):
    return Engine(folder, device=device, **SIZES | keywords, disable_tma=not gpu.tma)


def fresh_bits(folder, **keywords):
    with start(folder, **keywords) as engine:
        return bits(engine)


def on_gpu(kind, **keywords):
    return pytest.param(kind, {"device": "cuda", **keywords}, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        *((kind, {}) for kind in MODELS),
        *(pytest.param(kind, {"tp_size": 2}, marks=pytest.mark.slow) for kind in MODELS),
        on_gpu("dense"),
        on_gpu("qwen3.5"),
    ],
    ids=str,
)
def test_an_update_gives_the_bits_of_a_fresh_start(tmp_path, monkeypatch, kind, keywords):
    first = MODELS[kind](tmp_path / "first")
    model, device = trained(first), keywords.get("device", "cpu")
    second = save_beside(model, first, tmp_path / "second")
    before, after = fresh_bits(first, device=device), fresh_bits(second, device=device)
    assert all(old != new for old, new in zip(before, after, strict=True))
    model.to(device)

    with start(first, **keywords) as engine:
        assert bits(engine) == before
        with monkeypatch.context() as patch:
            patch.delattr(Graphs, "__init__")  # None may be captured again.
            engine.update_weights_from_disk(second)
            assert (bits(engine), engine.fingerprint) == (after, after[-1])
            engine.update_weights_from_disk(first)
            assert bits(engine) == before
            engine.update_weights_from_tensor(model.state_dict())
            assert bits(engine) == after
            engine.update_weights_from_tensor(load_file(first / "model.safetensors"))
            assert bits(engine) == before
            for named in model.named_parameters():
                engine.update_weights_from_tensor([named])
            for values in model.parameters():
                values.data.zero_()  # The engine has copies.
            assert bits(engine) == after

        shutil.rmtree(first)
        engine.sleep()
        engine.wake_up()
        assert bits(engine) == after


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="module")
def serving(first):
    with start(first) as engine:
        yield engine, bits(engine)


@pytest.fixture
def engine(serving, first):
    """Whatever a test tries, the first weights must still be served."""
    engine, expected = serving
    yield engine
    engine.flush_cache()
    assert (bits(engine), engine.fingerprint) == (expected, expected[-1])


@pytest.fixture
def second(tmp_path):
    return write_checkpoint(tmp_path / "second", seed=1)


def test_some_weights_alone_leave_the_others(engine, first, second, tmp_path):
    new = load_file(second / "model.safetensors")
    some = {name: new[name] for name in (Q_PROJ, "lm_head.weight")}
    save_file(some, tmp_path / "some.safetensors")
    mixed = shutil.copytree(first, tmp_path / "mixed")
    save_file(load_file(first / "model.safetensors") | some, mixed / "model.safetensors")
    expected = fresh_bits(mixed)

    engine.update_weights_from_disk(tmp_path / "some.safetensors")
    assert bits(engine) == expected
    engine.update_weights_from_disk(first)
    engine.update_weights_from_tensor({name: each.T.contiguous().T for name, each in some.items()})
    assert bits(engine) == expected
    engine.update_weights_from_disk(first)


def test_a_folder_needs_no_config_as_prime_rl_writes_none(engine, first, second):
    expected = fresh_bits(second)
    (second / "config.json").unlink()
    engine.update_weights_from_disk(second)
    assert bits(engine) == expected
    engine.update_weights_from_disk(first)


def test_random_weights_become_a_checkpoints_once_all_are_replaced(serving, first):
    *most, last = load_file(first / "model.safetensors").items()
    with start(first, load_format="dummy") as engine:
        fingerprints = {engine.fingerprint, serving[0].fingerprint}
        engine.update_weights_from_tensor(most)
        assert engine.fingerprint not in fingerprints
        engine.update_weights_from_tensor([last])
        assert bits(engine) == serving[1]


def test_a_tied_head_follows_its_embedding(tmp_path):
    folders = [
        write_checkpoint(tmp_path / str(seed), seed=seed, tie_word_embeddings=True)
        for seed in (0, 1)
    ]
    old, new = (load_file(folder / "model.safetensors") for folder in folders)
    embedding = new.pop("model.embed_tokens.weight")
    # Some checkpoints store the head too, and transformers leaves it out when it saves them.
    twice = {"lm_head.weight": old["model.embed_tokens.weight"].clone()}
    save_file(old | twice, folders[0] / "model.safetensors")
    with start(folders[0]) as engine:
        with pytest.raises(RequestError, match=r"lm_head.weight is tied .* and differs"):
            engine.update_weights_from_tensor(twice | {"model.embed_tokens.weight": embedding})
        engine.update_weights_from_tensor(new | {"lm_head.weight": embedding})
        assert bits(engine) == fresh_bits(folders[1])


GOOD = torch.zeros(128, 128, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ((f"module.{Q_PROJ}", GOOD), f"no weight module.{Q_PROJ}; did you mean {Q_PROJ}"),
        ((Q_PROJ, GOOD[:64]), r"shape \[64, 128\] where the model has \[128, 128\]"),
        ((Q_PROJ, GOOD.float()), "is torch.float32 and the model is torch.bfloat16"),
        ((Q_PROJ, GOOD.view(torch.int16)), "is torch.int16"),
        ((Q_PROJ, GOOD.to("meta")), "must be a plain tensor"),
        ((Q_PROJ, [0.0]), "must be a plain tensor"),
        ((Q_PROJ.replace("q_proj", "o_proj"), GOOD), "given twice"),
        (GOOD, "must be pairs"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_tensor_is_refused_with_those_before_it(engine, bad, reason):
    with pytest.raises(RequestError, match=f"^named_tensors: .*{reason}"):
        engine.update_weights_from_tensor([(Q_PROJ.replace("q_proj", "o_proj"), GOOD), bad])


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def spoil_last_layer(change):
    def spoil(folder):
        path, name = folder / "model.safetensors", "model.layers.1.mlp.down_proj.weight"
        tensors = {key: each.clone() for key, each in load_file(path).items()}
        save_file(tensors | change(name, tensors.pop(name)), path)

    return spoil


def without_config(change):
    def spoil(folder):
        spoil_last_layer(change)(folder)
        (folder / "config.json").unlink()

    return spoil


def configure(**values):
    def spoil(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | values))

    return spoil


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (truncate, "is truncated"),
        (spoil_last_layer(lambda name, values: {}), "lack model.layers.1.mlp.down_proj"),
        (spoil_last_layer(lambda name, values: {name: values[1:].clone()}), r"shape \[127, 256\]"),
        (spoil_last_layer(lambda name, values: {name: values.int()}), "stored as I32"),
        (without_config(lambda name, values: {}), "lack model.layers.1.mlp.down_proj"),
        (without_config(lambda name, values: {name: values.float()}), "is torch.float32 and"),
        (without_config(lambda name, values: {name.replace("1", "2"): values}), "no weight model"),
        (configure(rope_theta=5e5), "differs in its layers"),
        (configure(torch_dtype="float32"), "differs in its dtype"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "a.bin"), "no safetensors"),
        (shutil.rmtree, "neither a folder nor a .safetensors file"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_checkpoint_is_refused(engine, second, spoil, reason):
    spoil(second)
    with pytest.raises(RequestError, match=f"^model_path: .*{reason}"):
        engine.update_weights_from_disk(second)


def test_files_that_change_after_they_were_hashed_are_refused(engine, second, monkeypatch):
    read = Manifest.read

    def read_then_replace(*arguments):
        manifest = read(*arguments)
        other = write_checkpoint(second.parent / "third", seed=2)
        (other / "model.safetensors").replace(second / "model.safetensors")
        return manifest

    monkeypatch.setattr(Manifest, "read", read_then_replace)
    with pytest.raises(RequestError, match="still being written"):
        engine.update_weights_from_disk(second)


def test_requests_go_on_while_an_update_waits_for_its_storage(engine, tmp_path):
    expected, path = bits(engine), tmp_path / "model.safetensors"
    os.mkfifo(path)
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(engine.update_weights_from_disk, tmp_path)
        # Another process, since a read that holds the GIL would stop this one.
        with subprocess.Popen(["cp", "/dev/stdin", path], stdin=subprocess.PIPE) as storage:
            assert bits(engine) == expected
            assert not update.done()
            storage.communicate(b"version 1")
        with pytest.raises(RequestError, match="Git LFS pointer"):
            update.result()


def test_llm_sleeps_updates_and_wakes_as_a_colocated_trainer_has_it(first, second):
    def reply(llm):
        (output,) = llm.generate("Hello", SamplingParams(seed=1, logprobs=1))
        return output.outputs, output.system_fingerprint

    tensors = load_file(second / "model.safetensors")
    with LLM(first, device="cpu", enable_sleep_mode=True, **SIZES) as llm:
        llm.sleep(level=2)
        with pytest.raises(RequestError, match="wake up the tag 'weights' first"):
            llm.update_weights_from_tensor(tensors)
        assert not llm.wake_up(tags=["weights"])
        llm.update_weights_from_tensor(tensors)
        assert llm.reset_prefix_cache()
        assert llm.wake_up(tags=["kv_cache"])
        with LLM(second, device="cpu", **SIZES) as fresh:
            assert reply(llm) == reply(fresh)
