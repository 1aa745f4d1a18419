"""The real hub client against a small hub of our own."""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, snapshot_download

from replique import Engine
from replique.errors import StartupError
from replique.inference.config import WorkerConfig
from replique.inference.worker import Worker
from replique.runtime.hub import resolve_adapter, resolve_model, weight_files
from replique.runtime.model_source import ModelSource
from tests.support.adapters import write_modules as write_adapter
from tests.support.checkpoints import write_checkpoint
from tests.support.offline import LIGHT_KEYWORDS
from tests.support.pooling import write_modules

MODEL = "team/tiny"
OLD, NEW = "a" * 40, "b" * 40
SHARDS = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
TEXT = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
MLX = {"group_size": 64, "bits": 4}
GPTQ = {"quant_method": "gptq", "bits": 4}
FP8 = {"quant_method": "fp8"}
GPT_OSS = {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
INDEX = "model.safetensors.index.json"
NVFP4 = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 4}}},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        route = path.removeprefix("/api/models").removeprefix(f"/{MODEL}")
        kind, revision, name = [*route.split("/", 3), "", "", ""][1:4]
        commit = {"": hub.main, "main": hub.main, OLD: OLD, NEW: NEW}.get(revision)
        paths = filter(Path.is_file, hub.folder.rglob("*"))
        files = {str(each.relative_to(hub.folder)): each.read_bytes() for each in paths}
        if MODEL not in path:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif commit is None:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": etag(data)}
                for name, data in files.items()
            ]
            self.reply(200, {}, json.dumps(tree).encode())
        elif kind != "resolve":
            info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            self.reply(200, {}, json.dumps(info).encode())
        elif hub.gated:
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        else:
            self.reply(200, {"X-Repo-Commit": commit, "ETag": etag(files[name])}, files[name])

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = write_checkpoint(tmp_path / "repository", shards=2)
        for unneeded in ("consolidated.safetensors", "pytorch_model.bin", "trainer_state.json"):
            (server.folder / unneeded).write_text(unneeded)
        server.cache, server.requests = tmp_path / "cache", []
        server.main, server.gated = OLD, False
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def names(folder):
    return {path.name for path in folder.iterdir()}


def state(folder):
    return {path: path.lstat().st_ctime_ns for path in folder.rglob("*")}


def test_only_the_needed_files_are_fetched(hub):
    assert names(resolve_model(MODEL, weights=False)) == TEXT
    assert names(resolve_model(MODEL)) == TEXT | SHARDS | {INDEX}


def test_an_embedding_models_pooling_comes_with_its_config(hub):
    write_modules(hub.folder, "mean_tokens")
    folder = resolve_model(MODEL, weights=False)
    assert names(folder) == TEXT | {"modules.json", "1_Pooling"}
    assert names(folder / "1_Pooling") == {"config.json"}


def test_an_adapter_is_its_two_files_and_is_fetched_once(hub):
    write_adapter(hub.folder, {"model.layers.0.mlp.up_proj": (4, 4)})
    folder = resolve_adapter(MODEL)
    assert names(folder) == {"adapter_config.json", "adapter_model.safetensors"}
    hub.requests.clear()
    assert resolve_adapter(MODEL) == folder
    assert not hub.requests
    with pytest.raises(StartupError, match="neither a folder nor a model on the hub"):
        resolve_adapter("team/other")


def test_download_dir_takes_the_place_of_the_cache(hub, tmp_path):
    source = ModelSource(MODEL, download_dir=str(tmp_path / "downloads"))
    folder = source.model_folder(weights=True)
    assert folder.is_relative_to(tmp_path / "downloads")
    assert names(folder) > SHARDS
    hub.requests.clear()
    assert source.model_folder(weights=True) == folder
    assert not hub.requests
    assert not hub.cache.exists()


def test_a_tokenizers_repository_needs_no_model(hub, tmp_path):
    (hub.folder / "config.json").unlink()
    source = ModelSource("another/model", "v2", tokenizer=MODEL, tokenizer_revision=NEW)
    folder = source.tokenizer_folder(tmp_path)
    assert (folder.name, names(folder)) == (NEW, TEXT - {"config.json"})
    hub.requests.clear()
    assert source.tokenizer_folder(tmp_path) == folder
    assert not hub.requests


@pytest.mark.parametrize("file_list", [True, False])
@pytest.mark.parametrize("revision", [None, OLD])
def test_a_downloaded_model_needs_no_request_and_no_write(hub, revision, file_list):
    folder = resolve_model(MODEL, revision)
    if not file_list:
        shutil.rmtree(folder.parents[1] / "trees", ignore_errors=True)
    shutil.rmtree(hub.cache / ".locks")
    hub.requests.clear()
    before = state(hub.cache)
    assert resolve_model(MODEL, revision) == resolve_model(MODEL, revision, weights=False) == folder
    assert (hub.requests, state(hub.cache)) == ([], before)


def test_a_newer_commit_is_used_only_when_named_or_downloaded(hub):
    resolve_model(MODEL)
    hub.main = NEW
    assert resolve_model(MODEL, NEW).name == NEW
    assert resolve_model(MODEL).name == OLD
    snapshot_download(MODEL)  # What `hf download` calls.
    assert resolve_model(MODEL).name == NEW


def test_a_partial_snapshot_is_completed_at_its_own_commit(hub):
    folder = resolve_model(MODEL, weights=False)
    hub.main = NEW
    assert resolve_model(MODEL) == folder
    assert names(folder) > SHARDS


@pytest.mark.parametrize("lost", [min(SHARDS), INDEX, "tokenizer.json"])
def test_an_interrupted_download_is_finished(hub, lost):
    (resolve_model(MODEL) / lost).unlink()
    assert (resolve_model(MODEL) / lost).exists()


def test_offline_a_minor_file_is_done_without_but_a_shard_is_not(hub, monkeypatch, caplog):
    folder = resolve_model(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (folder / "generation_config.json").unlink()
    assert resolve_model(MODEL) == folder
    assert "without generation_config.json" in caplog.text
    (folder / min(SHARDS)).unlink()
    with pytest.raises(StartupError, match=r"not fully downloaded.*HF_HUB_OFFLINE"):
        resolve_model(MODEL)


def remove(hub, pattern):
    for path in hub.folder.glob(pattern):
        path.unlink()


@pytest.mark.parametrize(
    ("arguments", "prepare", "message"),
    [
        (["team/absent"], None, "neither a folder nor a model on the hub"),
        (["./absent/folder"], None, "neither a folder nor a hub id"),
        (["team/a--b"], None, "neither a folder nor a model on the hub"),
        ([""], None, "neither a folder nor a hub id"),
        ([sys.executable], None, "is a file"),
        ([MODEL, "v9"], None, "no revision 'v9'"),
        ([MODEL], lambda hub: setattr(hub, "gated", True), "gated.*HF_TOKEN"),
        ([MODEL], lambda hub: remove(hub, "model*"), "no safetensors weights"),
        ([MODEL], lambda hub: remove(hub, "config.json"), "no config.json"),
        ([MODEL], lambda hub: hub.cache.touch(), "cannot be saved in .*HF_HOME"),
        ([MODEL], lambda hub: (hub.shutdown(), hub.server_close()), "cannot be downloaded"),
    ],
)
def test_each_failure_is_one_sentence(hub, arguments, prepare, message):
    if prepare:
        prepare(hub)
    with pytest.raises(StartupError, match=message) as caught:
        resolve_model(*arguments)
    assert "\n" not in str(caught.value)


def test_a_folder_is_taken_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    assert resolve_model(str(tmp_path)) == resolve_model(f"~/{tmp_path.name}") == tmp_path


def test_weights_may_have_a_quantisers_name(tmp_path):
    for name in ("gptq_model-4bit-128g", "consolidated", "adapter_model", "._gptq_model"):
        (tmp_path / f"{name}.safetensors").touch()
    assert weight_files(tmp_path) == [tmp_path / "gptq_model-4bit-128g.safetensors"]


def test_importing_is_light():
    heavy = "{'huggingface_hub', 'httpx', 'numpy', 'torch', 'numba'}"
    modules = "replique.runtime.hub, replique.runtime.build_caches"
    code = f"import sys, {modules}; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def list_in_index(hub, tensor):
    edit(hub.folder / INDEX, lambda old: {"weight_map": old["weight_map"] | {tensor: min(SHARDS)}})


def assert_refused_without_weights(hub, cause, model=MODEL, **settings):
    with pytest.raises(StartupError, match=cause):
        Engine(model, **LIGHT_KEYWORDS, **settings)
    assert [request for request in hub.requests if request.endswith(".safetensors")] == []


@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        ({"model_type": "gpt2"}, {}, "gpt2"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "bitsandbytes"),
        ({"quantization_config": {"load_in_8bit": True}}, {}, "bitsandbytes"),
        ({"quantization": MLX}, {}, "MLX"),
        ({"quantization": MLX, "quantization_config": MLX}, {}, "MLX"),
        ({"quantization_config": {"quant_algo": "NVFP4"}}, {}, "modelopt"),
        ({"quantization_config": GPTQ | {"pack_dtype": "int16"}}, {}, "GPTQ packed in int16"),
        ({"quantization_config": GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}}, {}, "mlp.* 2 bits"),
        ({"quantization_config": NVFP4}, {}, "nvfp4-pack-quantized"),
        ({"compression_config": NVFP4}, {}, "nvfp4-pack-quantized"),
        ({"torch_dtype": "float8_e4m3fn"}, {}, "float8_e4m3fn without a quantization_config"),
        ({}, {"tp_size": 3}, "tensor-parallel size of 3"),
        ({}, {"max_model_len": 99_999}, "own context"),
        ({}, {"lora_paths": {"sql": "/absent/sql"}}, "'sql' cannot be used.* not a folder"),
        ({}, {"lora_paths": {"sql": "team/absent"}}, "'sql' cannot be used.* neither a folder"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_weight_is_fetched(
    hub, config, settings, cause
):
    edit(hub.folder / "config.json", lambda stored: stored | config)
    assert_refused_without_weights(hub, cause, **settings)


@pytest.mark.parametrize(
    ("config", "tensor", "cause"),
    [
        (GPT_OSS | {"quantization_config": FP8}, "experts.down_proj_scale_inv", "only in MXFP4"),
        (GPT_OSS | {"quantization_config": FP8}, "experts.down_proj_weight_scale", "only in MXFP4"),
        (GPT_OSS, "experts.gate_up_proj.weight_packed", "only in MXFP4"),
        (GPT_OSS, "experts.gate_up_proj_blocks", "is in MXFP4, but nothing says how"),
        ({"quantization_config": GPTQ}, "experts.down_proj.qweight", "stack .* GPTQ or AWQ"),
        ({"quantization_config": GPTQ}, "up_proj.weight_packed", "compressed-tensors, .* say gptq"),
        ({}, "up_proj.qweight", "is in GPTQ or AWQ, but nothing says how"),
        ({}, "up_proj.weight.absmax", "bitsandbytes, which is not supported"),
    ],
)
def test_a_format_that_the_index_shows_is_refused_before_any_weight_is_fetched(
    hub, config, tensor, cause
):
    edit(hub.folder / "config.json", lambda stored: stored | config)
    list_in_index(hub, f"model.layers.0.mlp.{tensor}")
    assert_refused_without_weights(hub, f"{tensor} .*{cause}")


def test_a_shard_that_the_repository_lacks_is_named_before_the_others_are_fetched(hub):
    remove(hub, max(SHARDS))
    assert_refused_without_weights(hub, f"lacks {max(SHARDS)}")


def test_a_draft_models_index_is_checked_too(hub, tiny_model):
    list_in_index(hub, "model.layers.0.mlp.up_proj.SCB")
    assert_refused_without_weights(hub, "draft model .* bitsandbytes", tiny_model, spec_model=MODEL)


def test_an_index_that_a_merge_left_behind_refuses_nothing(hub):
    list_in_index(hub, "model.layers.0.mlp.up_proj.qweight")
    remove(hub, "model-*")
    write_checkpoint(hub.folder)
    with Engine(MODEL, **LIGHT_KEYWORDS) as engine:
        assert engine.generate("Hi", {"max_tokens": 2, "ignore_eos": True})["output_ids"]


@pytest.mark.parametrize(
    ("shape", "config", "cause"),
    [((256, 128), {"use_dora": True}, "use_dora"), ((64, 64), {}, "model that it was trained on")],
)
def test_an_adapter_is_refused_before_any_weight_is_fetched(hub, tmp_path, shape, config, cause):
    adapter = write_adapter(tmp_path / "sql", {"model.layers.0.mlp.up_proj": shape}, **config)
    assert_refused_without_weights(hub, cause, lora_paths={"sql": adapter})


def test_an_adapter_takes_the_dtype_that_only_the_weights_show(hub, tmp_path):
    write_checkpoint(hub.folder, shards=2, dtype="float32")
    edit(hub.folder / "config.json", lambda stored: stored | {"dtype": None, "torch_dtype": None})
    adapter = write_adapter(tmp_path / "sql", {"model.layers.0.mlp.up_proj": (256, 128)})
    scores = []
    for model in (MODEL, hub.folder):
        with Engine(model, lora_paths={"sql": adapter}, **LIGHT_KEYWORDS) as engine:
            scores.append(engine.score([5, 6], [7, 8], lora_path="sql"))
    assert scores[0] == scores[1]


def test_a_worker_refuses_a_tokenizer_before_any_weight_is_fetched(hub):
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    edit(hub.folder / "tokenizer.json", lambda stored: stored | {"decoder": decoder})
    with pytest.raises(StartupError, match="WordPiece"):
        Worker(WorkerConfig(MODEL, device="cpu"))
    assert [request for request in hub.requests if request.endswith(".safetensors")] == []


def test_modelopt_is_refused_by_its_own_file_before_any_weight_is_fetched(hub):
    (hub.folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_refused_without_weights(hub, "ModelOpt NVFP4")


@pytest.mark.parametrize("on_hub", [True, False])
@pytest.mark.parametrize(
    ("weights", "has_config", "kind"),
    [
        ("tiny-Q4_K_M.gguf", False, "GGUF is not supported"),
        ("adapter_model.safetensors", False, "LoRA adapter, which is loaded beside its base"),
        ("consolidated.safetensors", True, "Mistral.* is not supported"),
        ("pytorch_model.bin", True, "PyTorch.* is not supported"),
    ],
)
def test_another_kind_of_file_is_named_and_not_fetched(hub, on_hub, weights, has_config, kind):
    for pattern in ("*.safetensors*", "*.bin", *([] if has_config else ["config.json"])):
        remove(hub, pattern)
    (hub.folder / weights).write_text("weights")
    with pytest.raises(StartupError, match=kind):
        Engine(MODEL if on_hub else str(hub.folder), device="cpu")
    assert [request for request in hub.requests if request.endswith(weights)] == []
