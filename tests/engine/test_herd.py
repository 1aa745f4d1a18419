"""Many Engines that start at once and share a home folder, as the jobs of a cluster do."""

import json
import os
import shutil
from contextlib import ExitStack

import pytest

from replique.runtime.hub import resolve_model
from tests.support.mesh import SMOL_MODEL, environment
from tests.support.offline import finish, snapshot, start_script

JOB = """
    import json, sys

    def forbid_network(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            print("Traceback: the job used the network", arguments, file=sys.stderr)
            raise OSError("there is no network")

    sys.addaudithook(forbid_network)
    from replique import Engine

    engine = Engine(model_path=sys.argv[1], device="cpu", **json.loads(sys.argv[2]))
    params = [{"temperature": 0, "max_new_tokens": 8}, {"seed": 1, "regex": "[a-z]{12}"}]
    results = engine.generate(["The capital of France is"] * 2, params, return_logprob=True)
    kept = ("output_token_logprobs", "system_fingerprint")
    print(json.dumps([[each["text"], *map(each["meta_info"].get, kept)] for each in results]))
"""
_PLACING = ("CACHE", "HF_", "XDG_", "FLASHINFER")


def run_herd(tmp_path, count, model, *, variables=None, **keywords):
    """The one output that all the jobs gave."""
    home = tmp_path / "home"
    home.mkdir(exist_ok=True)
    before = snapshot(home)
    env = {
        name: value
        for name, value in environment().items()
        if not any(word in name for word in _PLACING)
    }
    env |= {"HOME": str(home), **(variables or {})}
    with ExitStack() as stack:
        jobs = []
        for _ in range(count):
            jobs.append(start_script(tmp_path, JOB, model, json.dumps(keywords), env=env, cwd=home))
            stack.callback(jobs[-1].kill)
        outputs = [finish(job) for job in jobs]
    assert snapshot(home) == before
    assert len(set(outputs)) == 1
    return json.loads(outputs[0])


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [4, pytest.param(32, marks=pytest.mark.slow)])
def test_engines_started_at_once_agree_and_leave_home_untouched(tmp_path, tiny_model, count):
    (_, logprobs, _), (letters, _, _) = run_herd(tmp_path, count, tiny_model, kv_cache_tokens=4096)
    assert logprobs
    assert len(letters) == 12


def test_hub_id_loads_from_a_cache_that_it_leaves_untouched(tmp_path):
    downloaded = resolve_model(SMOL_MODEL)
    repository = downloaded.parents[1]
    copy = tmp_path / "home/.cache/huggingface/hub" / repository.name
    shutil.copytree(repository, copy, copy_function=os.symlink)
    (text, _, _), _ = run_herd(tmp_path, 1, SMOL_MODEL, kv_cache_tokens=8192)
    assert "Paris" in text


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_tensor_parallel_engines_that_compile_privately_agree(tmp_path, tiny_model):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    keywords = {"tp_size": 2, "disable_disk_cache": True, "kv_cache_tokens": 4096}
    output = run_herd(tmp_path, 8, tiny_model, variables={"TMPDIR": str(scratch)}, **keywords)
    assert not list(scratch.iterdir())
    assert output == run_herd(tmp_path, 1, tiny_model, kv_cache_tokens=4096)
