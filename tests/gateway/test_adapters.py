"""How requests choose an adapter, and how a fleet comes to have the same ones."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support.control import controlled, gateway
from tests.support.scripted_worker import serving, until

pytestmark = pytest.mark.anyio

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
PROMPT = {"prompt": [5], "max_tokens": 9}
GENERATING = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/completions": PROMPT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 2}},
    "/inference/v1/generate": {"token_ids": [5], "sampling_params": {"max_tokens": 2}},
}
POOLING = {
    **dict.fromkeys(("/v1/embeddings", "/pooling", "/classify"), {"input": "Hi"}),  # noqa: RUF024
    "/encode": {"text": "Hi"},
}


@pytest.fixture
async def workers():
    async with AsyncExitStack() as stack:
        yield [controlled(await stack.enter_async_context(serving()), a="1") for _ in range(2)]


@pytest.fixture
async def client(tiny_model, workers):
    async with gateway(tiny_model, workers, model_names=("base",)) as client:
        yield client


async def post(client, route, **body):
    reply = await client.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def refusal(client, route, **body):
    reply = await client.post(route, json=body)
    return reply.status_code, reply.json()["error"]["param"]


async def fingerprints(client):
    cards = (await client.get("/v1/models")).json()["data"]
    return {card["id"]: card["system_fingerprint"] for card in cards}


def made_by(reply):
    return reply.get("meta_info", reply)["system_fingerprint"]


def names(worker):
    return {each.name for each in worker.info.control.adapters}


@pytest.mark.parametrize("pools", [False, True])
async def test_every_route_takes_an_adapter_in_model_or_lora_path(tiny_model, pools):
    async with (
        serving(pools=pools) as worker,
        gateway(tiny_model, [controlled(worker, a="1", b="2")], model_names=("base",)) as client,
    ):
        expected = await fingerprints(client)
        assert len(set(expected.values())) == 3
        for route, body in (POOLING if pools else GENERATING).items():
            for name, choice in [
                ("base", {"model": "base", "lora_path": None}),
                ("a", {"model": "a"}),
                ("a", {"model": "base:a"}),
                ("b", {"model": "base", "lora_path": "b"}),
            ]:
                assert made_by(await post(client, route, **body, **choice)) == expected[name], route
            for choice, outcome in [
                ({"model": "c"}, (404, "model")),
                ({"model": "base:c"}, (404, "model")),
                ({"lora_path": "c"}, (404, "lora_path")),
                ({"lora_path": 1}, (400, "lora_path")),
                ({"lora_path": ["a", "b"]}, (400, "lora_path")),
                ({"model": "a", "lora_path": "b"}, (400, "lora_path")),
            ]:
                assert await refusal(client, route, **body, **choice) == outcome, route


async def test_a_batch_has_an_adapter_for_each_prompt(client):
    expected = await fingerprints(client)
    body = {"text": ["x", "y"], "sampling_params": {"max_new_tokens": 2}, "lora_path": [None, "a"]}
    results = await post(client, "/generate", **body)
    assert list(map(made_by, results)) == [expected["base"], expected["a"]]
    results = await post(client, "/generate", **body | {"lora_path": []})
    assert list(map(made_by, results)) == [expected["base"]] * 2


async def test_an_adapter_among_the_sampling_params_is_refused(client):
    for route, prompt in ("/generate", "input_ids"), ("/inference/v1/generate", "token_ids"):
        body = {prompt: [5], "sampling_params": {"lora_path": "a"}}
        assert await refusal(client, route, **body) == (400, "sampling_params.lora_path")


async def test_loading_and_unloading_keep_the_adapters_of_the_start(client, workers):
    loaded = await post(client, LOAD, lora_name="org/b", lora_path="2")
    assert loaded["loaded_adapters"] == {"a": "1", "org/b": "2"}
    card = (await client.get("/v1/models/org/b")).json()
    assert (card["root"], card["parent"]) == ("2", "base")
    reply = await post(client, "/v1/completions", **PROMPT, model="org/b")
    assert (reply["model"], made_by(reply)) == ("org/b", made_by(card))
    assert made_by(card) == made_by(loaded)

    await post(client, UNLOAD, lora_name="a")
    assert list(await fingerprints(client)) == ["base", "org/b"]
    assert list(map(names, workers)) == [{"org/b"}] * 2


async def test_an_adapter_under_the_models_name_takes_its_requests(client):
    own = await post(client, "/v1/completions", **PROMPT, model="base")
    loaded = await post(client, LOAD, lora_name="base", lora_path="2")
    reply = await post(client, "/v1/completions", **PROMPT, model="base")
    assert made_by(reply) == made_by(loaded) == (await fingerprints(client))["base"] != made_by(own)


async def test_a_refused_call_changes_nothing(client, workers):
    for worker in workers:
        worker.unreadable = {"damaged"}
    for route, body, outcome in [
        (LOAD, {"lora_name": "a", "lora_path": "2"}, (400, "lora_name")),
        (LOAD, {"lora_name": "b", "lora_path": "a\0"}, (400, "lora_path")),
        (LOAD, {"lora_name": "b\n", "lora_path": "2"}, (400, "lora_name")),
        (LOAD, {"lora_name": "b"}, (400, "lora_path")),
        (LOAD, {"lora_name": "b", "lora_path": "x" * 4097}, (400, "lora_path")),
        (LOAD, {"lora_name": "a", "lora_path": "damaged", "upsert": True}, (400, "lora_path")),
        (UNLOAD, {"lora_name": "b"}, (404, "lora_name")),
    ]:
        assert await refusal(client, route, **body) == outcome
    assert [worker.info.control.version for worker in workers] == [0, 0]


async def test_the_most_adapters_with_the_longest_names_fit_in_a_call(tiny_model):
    longest = {f"{number:03}".ljust(1024, "\U0001f600"): "x" * 2048 for number in range(256)}
    async with serving() as worker, gateway(tiny_model, [controlled(worker, **longest)]) as client:
        await post(client, "/pause")
        assert await refusal(client, LOAD, lora_name="b", lora_path="2") == (400, "lora_name")


async def test_workers_that_started_with_other_adapters_get_none_of_their_requests(tiny_model):
    async with serving() as one, serving() as two, serving() as odd:
        fleet = [controlled(one, a="1"), controlled(two, a="1"), controlled(odd, a="2", b="3")]
        async with gateway(tiny_model, fleet) as client:
            for name, expected in (await fingerprints(client)).items():
                asked = (post(client, "/v1/completions", **PROMPT, model=name) for _ in range(6))
                assert set(map(made_by, await asyncio.gather(*asked))) == {expected}
                assert bool(odd.submissions) == (name == "b")
            await post(client, "/resume")
    assert len({worker.info.control for worker in fleet}) == 1


async def test_adapters_are_served_while_some_workers_still_take_none(tiny_model):
    async with serving(max_model_len=64) as old, serving() as new:
        fleet = [old, controlled(new, a="1")]
        async with gateway(tiny_model, fleet) as client:
            reply = await post(client, "/v1/completions", **PROMPT, model="a")
            assert (await fingerprints(client)) == {"a": made_by(reply)}


async def test_gateways_that_change_adapters_at_once_lose_none(tiny_model, workers):
    async with gateway(tiny_model, workers) as one, gateway(tiny_model, workers) as other:
        await asyncio.gather(
            post(one, UNLOAD, lora_name="a"),
            *(
                post(client, LOAD, lora_name=name, lora_path=name)
                for name, client in zip("bcdefg", [one, other] * 3, strict=True)
            ),
        )
        await until(lambda: workers[0].info == workers[1].info)
    assert names(workers[0]) == set("bcdefg")


@pytest.mark.parametrize("change", ["none", "replaced", "unloaded"])
async def test_a_request_that_moves_says_what_its_adapter_has_become(client, workers, change):
    for worker in workers:
        worker.hold_at = 4
    await post(client, LOAD, lora_name="b", lora_path="2")
    first = (await fingerprints(client))["a"]
    asking = asyncio.create_task(client.post("/v1/completions", json=PROMPT | {"model": "a"}))
    while "output_tokens_total 4" not in (await client.get("/metrics")).text:
        await asyncio.sleep(0.005)
    if change == "replaced":
        second = made_by(await post(client, "/load_lora_adapter", lora_name="a", lora_path="3"))
    elif change == "unloaded":
        await post(client, UNLOAD, lora_name="a")
    lost, survivor = sorted(workers, key=lambda worker: not worker.live)
    survivor.hold_at = None
    await lost.rpc.stop()

    reply = (await asking).json()
    if change == "none":
        assert made_by(reply) == first
    elif change == "replaced":
        assert reply["choices"][0]["fingerprint_spans"] == [
            {"start": 0, "end": 4, "system_fingerprint": first},
            {"start": 4, "end": 9, "system_fingerprint": second},
        ]
    else:
        assert "its adapter is unloaded" in reply["error"]["message"]
