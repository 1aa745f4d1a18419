"""The openai client against real services."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import openai
import pytest

from replique import Engine
from replique.proto.worker_pb2 import GenerateRequest, Pooling, Sampling
from replique.proto.worker_pb2_grpc import WorkerStub
from tests.support import mesh
from tests.support.offline import LIGHT_KEYWORDS
from tests.support.pooling import write_classifier, write_embedder

TEXTS = ["A lamp stood in the hall.", "東京", "The rain came down. " * 40]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folder = write_embedder(tmp_path_factory.mktemp("mesh"), "mean_tokens")
    settings = {"modality_config": {"text": {}, "message": {}}}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    flags = ("--api-key", "key", "--failover-timeout", mesh.START_SECONDS)
    with (
        mesh.start_worker(folder, (), *mesh.LIGHT, wait=False) as worker,
        mesh.start_gateway(folder, worker, *flags) as gateway,
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="key", max_retries=0) as client,
    ):
        mesh.wait_until_healthy(gateway)
        yield worker, gateway, client


def embed(client, inputs, **options):
    reply = client.embeddings.create(model=client.models.list().data[0].id, input=inputs, **options)
    return [each.embedding for each in reply.data]


def test_openai_client_gets_the_engines_bits(services):
    _, gateway, client = services
    with Engine(gateway.model, **LIGHT_KEYWORDS) as engine:
        whole, cut = (
            [each["embedding"] for each in engine.encode(TEXTS, dimensions=count)]
            for count in (None, 16)
        )
    assert embed(client, TEXTS) == embed(client, TEXTS, encoding_format="float") == whole
    assert embed(client, TEXTS, dimensions=16) == cut
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").embeddings.create(model="", input="Hi")
    with pytest.raises(openai.BadRequestError, match="generates no text"):
        client.responses.create(model=gateway.model, input="Hi")


def test_a_model_saved_for_messages_gets_its_text_as_one(services):
    *_, client = services
    assert embed(client, TEXTS[0]) == embed(client, [{"role": "user", "content": TEXTS[0]}])


def test_worker_pools_for_a_grpc_caller(services):
    worker, _, client = services
    request = GenerateRequest(prompt_ids=[5, 6, 7], pooling=Pooling(task="embed"))
    with grpc.insecure_channel(worker.address) as channel:
        *_, last = WorkerStub(channel).Generate(request)
        assert [np.frombuffer(last.pooled, "<f4").tolist()] == embed(client, [5, 6, 7])
        for wrong in (
            {"pooling": Pooling()},
            {"pooling": Pooling(task="embed", dimensions=0)},
            {"sampling": Sampling(max_tokens=1)},
            {"sampling": Sampling(prompt_logprobs=1)},
            {"pooling": None},
        ):
            with pytest.raises(grpc.RpcError) as error:
                fields = {"prompt_ids": [5], "pooling": request.pooling, **wrong}
                list(WorkerStub(channel).Generate(GenerateRequest(**fields)))
            assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.slow
def test_a_worker_killed_in_mid_request_changes_no_bit(services):
    worker, gateway, client = services
    inputs = [random.Random(seed).choices(range(512), k=1500) for seed in range(60)]
    expected, steps = embed(client, inputs), worker.metric("replique_worker_steps_total")
    with ThreadPoolExecutor(1) as thread:
        disturbed = thread.submit(embed, client, inputs)
        mesh.wait_until(lambda: worker.metric("replique_worker_steps_total") > steps + 4, 60, 0.01)
        worker.restart()
        assert disturbed.result() == expected
    assert gateway.metric("replique_gateway_failovers_total", {"x-api-key": "key"}, reason="lost")


@pytest.mark.slow
def test_serve_takes_the_flags_and_suggests_a_request_that_works(tmp_path):
    flags = ("--is-embedding", "--pooler-config.use_activation", "false", *mesh.LIGHT)
    with mesh.serve(write_classifier(tmp_path, labels=1), *flags) as service:
        assert f"curl {service.url}/pooling" in service.log()
        by_default, raw = (
            httpx.post(f"{service.url}/classify", json={"input": "Hi", **body}, timeout=120).json()
            for body in ({}, {"use_activation": False})
        )
        assert by_default["data"] == raw["data"]
