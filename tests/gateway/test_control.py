"""Who may call the control routes, and how gateways agree on the workers' state."""

import asyncio
import threading
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from replique.cli import main
from replique.errors import UnavailableError
from replique.proto.worker_pb2 import WorkerStatus
from tests.support.control import controlled, gateway
from tests.support.scripted_worker import serving, until

pytestmark = pytest.mark.anyio

CHANGING = """/update_weights_from_disk /update_weights /pause /resume /sleep /wake_up /flush_cache
/reset_prefix_cache /release_memory_occupation /resume_memory_occupation /release_kv_cache_memory
/v1/load_lora_adapter /v1/unload_lora_adapter /load_lora_adapter /unload_lora_adapter
/pause_generation /continue_generation"""


@pytest.fixture
async def workers():
    async with AsyncExitStack() as stack:
        yield [controlled(await stack.enter_async_context(serving())) for _ in range(2)]


async def test_the_routes_are_off_without_the_flag(tiny_model, workers):
    async with gateway(tiny_model, workers, enable_control_routes=False) as client:
        for route in CHANGING.split():
            reply = await client.post(route, json={"model_path": "x"})
            assert reply.status_code == 403
            assert "--enable-control-routes" in reply.text
        assert (await client.get("/is_paused")).json() == {"is_paused": False}
    assert [worker.info.control.version for worker in workers] == [0, 0]


async def test_a_worker_needs_the_flag_too(tiny_model):
    async with serving() as worker, gateway(tiny_model, [worker]) as client:
        reply = await client.post("/pause")
        assert reply.status_code == 400
        assert "without --enable-control-routes" in reply.text


async def test_they_need_the_key_and_without_one_no_browser_may_call(tiny_model, workers):
    page = {"origin": "http://page.test"}
    async with gateway(tiny_model, workers) as client:
        assert (await client.post("/pause", headers=page)).status_code == 403
    async with gateway(tiny_model, workers, api_key="k") as client:
        for route in CHANGING.split():
            assert (await client.post(route)).status_code == 401
        assert not workers[0].info.control.paused
        await client.post("/pause", headers=page | {"x-api-key": "k"})
        assert workers[0].info.control.paused


@pytest.mark.parametrize(
    ("command", "way_out"),
    [("gateway", "--api-key"), ("worker", "--rpc-secret")],
)
def test_a_service_off_loopback_does_not_start_unprotected(command, way_out, capsys, monkeypatch):
    listener = SimpleNamespace(getsockname=lambda: ("0.0.0.0", 1))
    monkeypatch.setattr("replique.cli.service.listen_on", lambda _: listener)
    monkeypatch.setattr("replique.runtime.observability.configure_logging", lambda *_: None)
    assert main([command, "./none", "--enable-control-routes"]) == 1
    assert f"does not allow; set {way_out}" in capsys.readouterr().err


async def test_transfers_pickles_and_calls_by_name_are_refused(tiny_model, workers):
    async with gateway(tiny_model, workers) as client:
        for route, reason in {
            "/init_weight_transfer_engine": "NCCL; save the weights",
            "/update_weights": "NCCL; save the weights",
            "/update_weights_from_tensor": "pickle",
            "/load_lora_adapter_from_tensors": "pickle",
            "/collective_rpc": "by name",
        }.items():
            reply = await client.post(route, json={"update_info": {}})
            assert reply.status_code == 400
            assert f"{route} is not supported" in reply.text
            assert reason in reply.text


async def test_bad_fields_are_refused_by_name(tiny_model, workers):
    update = "/update_weights_from_disk"
    async with gateway(tiny_model, workers) as client:
        for route, body, field in [
            ("/pause?mode=freeze", None, "mode"),
            ("/pause?clear_cache=maybe", None, "clear_cache"),
            ("/pause_generation", {"mode": "keep"}, "mode"),
            ("/sleep?level=3", None, "level"),
            ("/sleep?levels=2", None, "levels"),
            ("/sleep?mode=keep", {"mode": "wait"}, "mode"),
            ("/wake_up?tags=all", None, "tags"),
            ("/release_memory_occupation", {"tags": ["weights"] * 17}, "tags"),
            (update, {}, "model_path"),
            (update, {"model_path": "x" * 4097}, "model_path"),
            (update, {"model_path": "x", "load_format": "pt"}, "load_format"),
            (update, {"model_path": "x", "abort_all_requests": True}, "abort_all_requests"),
        ]:
            reply = await client.post(route, json=body)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
        assert (await client.post(update, json={"model_path": "x" * 2**16})).status_code == 413
    assert [worker.info.control.version for worker in workers] == [0, 0]


async def test_an_option_counts_in_the_query_and_in_the_body(tiny_model, workers):
    async with gateway(tiny_model, workers) as client:
        for route, options, mode, asleep in [
            ("/pause", {"mode": "wait"}, "wait", set()),
            ("/pause", {"wait_for_inflight_requests": True}, "wait", set()),
            ("/sleep", {"level": 0, "mode": "keep"}, "keep", {"scheduling"}),
            ("/release_memory_occupation", {"tags": ["weights"]}, "wait", {"weights"}),
        ]:
            for places in ["json"], ["params"], ["json", "params"]:
                await client.post(route, **dict.fromkeys(places, options))
                state = workers[0].info.control
                assert (state.mode, state.asleep) == (mode, asleep)
                await client.post("/resume")
                await client.post("/sleep")
                await client.post("/wake_up", **{each: {"tags": ["weights"]} for each in places})
                assert workers[0].info.control.asleep - asleep == {"kv_cache"}
                await client.post("/wake_up")


async def test_new_requests_still_wait_once_a_pause_has_released_the_memory(tiny_model, workers):
    async with gateway(tiny_model, workers) as client:
        for route in "/pause_generation", "/release_memory_occupation", "/resume_memory_occupation":
            await client.post(route)
            state = workers[0].info.control
            assert (state.halted, state.mode) == (True, "keep")


async def test_an_update_that_crashes_workers_is_given_to_only_two(tiny_model, workers):
    tried = []

    def crash(state):
        tried.append(state.weights_path)
        raise UnavailableError("The worker has stopped.")

    async with serving() as third:
        fleet = [*workers, controlled(third)]
        for worker in fleet:
            worker.server._controller.apply = crash
        async with gateway(tiny_model, fleet) as client:
            reply = await client.post("/update_weights_from_disk", json={"model_path": "new"})
    assert (reply.status_code, tried) == (503, ["new", "new"])


async def test_a_worker_that_hangs_in_an_update_is_left_out_until_it_is_done(tiny_model, workers):
    released, hung = threading.Event(), []
    for worker in workers:

        def apply(state, worker=worker, usual=worker.server._controller.apply):
            hung[:] = hung or [worker]
            if worker is hung[0]:
                released.wait()
            usual(state)

        worker.server._controller.apply = apply

    async with gateway(tiny_model, workers, control_timeout=1) as client:
        try:
            reply = await client.post("/update_weights_from_disk", json={"model_path": "new"})
            assert reply.status_code == 200
            # The worker's deadline is later than the gateway's, by the call's time in transit.
            await until(lambda: hung[0].server._status().state == WorkerStatus.STATE_STALLED)
            assert [each.info.fingerprint == "new" for each in workers].count(True) == 1
        finally:
            released.set()
        while (await client.get("/get_world_size")).json()["world_size"] < 2:
            await asyncio.sleep(0.01)
    assert hung[0].info.fingerprint == "new"


@pytest.mark.parametrize("pools", [False, True])
async def test_model_info_says_whether_the_model_generates(tiny_model, pools):
    async with serving(pools=pools) as worker, gateway(tiny_model, [worker]) as client:
        assert (await client.get("/get_model_info")).json()["is_generation"] is not pools


async def test_one_gateway_builds_on_what_another_just_did(tiny_model, workers):
    async with gateway(tiny_model, workers) as one, gateway(tiny_model, workers) as other:
        await one.post("/pause?mode=keep")
        await other.post("/update_weights_from_disk", json={"model_path": "new"})
        assert (await one.get("/is_paused")).json() == {"is_paused": True}
        await one.post("/resume")
    states = {(each.info.control.paused, each.info.fingerprint) for each in workers}
    assert states == {(False, "new")}


async def test_a_new_gateway_brings_up_a_worker_that_missed_an_update(tiny_model, workers):
    async with gateway(tiny_model, workers[:1]) as client:
        await client.post("/update_weights_from_disk", json={"model_path": "new"})
        await client.post("/sleep")
    async with gateway(tiny_model, workers, enable_control_routes=False):
        await until(lambda: workers[1].info == workers[0].info)
    assert workers[1].info.control.asleep == {"weights", "kv_cache"}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9},
        ),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 9}),
        ("/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 9}}),
    ],
)
async def test_requests_leave_a_worker_that_cannot_catch_up(tiny_model, workers, route, body):
    for worker in workers:
        worker.hold_at = 4
    async with gateway(tiny_model, workers) as client:
        old = (await client.get("/v1/models/m")).json()["system_fingerprint"]
        asking = asyncio.create_task(client.post(route, json=body))
        while "output_tokens_total 4" not in (await client.get("/metrics")).text:
            await asyncio.sleep(0.005)
        stuck, healthy = sorted(workers, key=lambda worker: not worker.live)
        stuck.unreadable, healthy.hold_at = {"new"}, None
        async with gateway(tiny_model, [healthy]) as other:
            updated = await other.post("/update_weights_from_disk", json={"model_path": "new"})
        reply = (await asking).json()
    reply = reply.get("meta_info", reply)
    assert reply["system_fingerprint"] is None
    assert reply.get("choices", [reply])[0]["fingerprint_spans"] == [
        {"start": 0, "end": 4, "system_fingerprint": old},
        {"start": 4, "end": 9, "system_fingerprint": updated.json()["system_fingerprint"]},
    ]
