"""Adapters through a gateway, with real workers."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from replique import Engine
from replique.cli import main
from tests.support.adapters import write_adapter
from tests.support.mesh import LIGHT, start_gateway, start_worker, wait_until
from tests.support.offline import LIGHT_KEYWORDS, write_lines

pytestmark = pytest.mark.slow

CONTROL = "--enable-control-routes"


def request(model, seed):
    sampling = {"seed": seed, "max_tokens": 40, "ignore_eos": True}
    return {"model": model, "prompt": [5, 6], "logprobs": 0, "return_token_ids": True, **sampling}


def check_spans(engine, names, body, reply):
    """Each span against the adapter that has its fingerprint. Returns their names."""
    (choice,) = reply["choices"]
    tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    whole = {"start": 0, "end": len(tokens), "system_fingerprint": reply["system_fingerprint"]}
    for span in (spans := choice.get("fingerprint_spans", [whole])):
        start, end, name = span["start"], span["end"], names[span["system_fingerprint"]]
        assert (
            engine.score([5, 6, *tokens[:start]], tokens[start:end], lora_path=name)
            == (logprobs[start:end])
        )
    return {names[span["system_fingerprint"]] for span in spans}


def test_a_fleet_changes_adapters_under_load_and_a_restarted_worker_catches_up(
    tiny_model, tmp_path
):
    folders = {name: write_adapter(tmp_path / name, tiny_model, seed=ord(name)) for name in "abc"}
    flags = (*LIGHT, CONTROL, "--lora-modules", f"policy={folders['a']}", f"kept={folders['a']}")
    with ExitStack() as stack:
        workers = [
            stack.enter_context(start_worker(tiny_model, (), *flags, wait=False)) for _ in range(2)
        ]
        engine = stack.enter_context(Engine(tiny_model, lora_paths=folders, **LIGHT_KEYWORDS))
        names = {
            engine.generate("x", lora_path=name)["meta_info"]["system_fingerprint"]: name
            for name in (None, *folders)
        }
        patient = ("--worker-timeout", 120, "--failover-timeout", 120)
        gateway = stack.enter_context(start_gateway(tiny_model, workers, CONTROL, *patient))
        client = stack.enter_context(httpx.Client(base_url=gateway.url, timeout=300))
        stop, replies = threading.Event(), []

        def call(route, **body):
            return client.post(route, json=body).raise_for_status().json()

        def await_workers(state, count):
            wait_until(
                lambda: gateway.metric("replique_gateway_workers", state=state) == count, 300, 0.2
            )

        def await_reply_from(name):
            wait_until(lambda: name in {names.get(r["system_fingerprint"]) for _, r in replies[:]})

        def replace_policy(name):
            loaded = call("/load_lora_adapter", lora_name="policy", lora_path=str(folders[name]))
            assert names[loaded["system_fingerprint"]] == name

        def load(model, seed):
            while not stop.is_set():
                body = request(model, seed)
                replies.append((body, call("/v1/completions", **body)))

        await_workers("serving", 2)
        with ThreadPoolExecutor(4) as pool:
            loads = list(map(pool.submit, [load] * 4, [None, "kept", "policy", "policy"], range(4)))
            try:
                await_reply_from("a")
                replace_policy("b")
                await_reply_from("b")
                replace_policy("c")
                workers[0].kill()
                await_reply_from("c")
            finally:
                stop.set()
            for each in loads:
                each.result()
        made_by = {None: set(), "kept": set(), "policy": set()}
        for body, reply in replies:
            made_by[body["model"]] |= check_spans(engine, names, body, reply)
        assert made_by == {None: {None}, "kept": {"a"}, "policy": set("abc")}

        # It comes back while the folder holds another adapter.
        shutil.copytree(folders["b"], folders["c"], dirs_exist_ok=True)
        workers[0].restart()
        await_workers("behind", 1)
        assert call("/resume")["workers_behind"] == [workers[0].address]
        write_adapter(folders["c"], tiny_model, seed=ord("c"))
        await_workers("serving", 2)
        workers[1].kill()
        body = request("policy", 0)
        reply = call("/v1/completions", **body)
        assert check_spans(engine, names, body, reply) == {"c"}

        records = write_lines(tmp_path / "records.jsonl", [{"request": body, "response": reply}])
        assert main(["verify", str(records), "--url", gateway.url]) == 0
