"""The routes, `Engine.encode` and `LLM`'s methods give one result, each in its own shape."""

import asyncio
import base64
import contextlib
from dataclasses import replace

import numpy as np
import pytest

from replique import LLM, Engine, PoolingParams
from replique.api.routes import Api
from replique.core.pooling import Pooler
from replique.errors import RequestError
from tests.support.checkpoints import write_checkpoint
from tests.support.decoding import edit_tensors
from tests.support.pooling import SMALL, STEP_TAG, write_classifier, write_embedder
from tests.support.scripted import scripted_frontend, serve_gateway

TEXTS = ["A lamp stood in the hall.", "The rain came down."]
CHAT = [{"role": "user", "content": "Name a river."}, {"role": "assistant", "content": "Nile."}]
RAW = {"use_activation": False}


@contextlib.contextmanager
def served(folder):
    with (
        Engine(folder, device="cpu", **SMALL) as engine,
        serve_gateway(engine._model.frontend) as client,
    ):
        client.engine, client.folder = engine, folder
        yield client


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    with served(write_classifier(tmp_path_factory.mktemp("scorer"))) as client:
        yield client


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with served(write_embedder(tmp_path_factory.mktemp("embedder"))) as client:
        yield client


def post(client, route, **body):
    return client.post(route, json=body).raise_for_status().json()


def column(client, route, name, **body):
    return [each[name] for each in post(client, route, **body)["data"]]


def refusal(client, route, **body):
    response = client.post(route, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_classify_has_vllms_reply(scorer):
    reply = post(scorer, "/classify", model="smol", input=TEXTS)
    raw = np.array(column(scorer, "/classify", "probs", input=TEXTS, **RAW))
    tokens = sum(post(scorer, "/tokenize", prompt=TEXTS)["count"])
    assert (reply["object"], reply["system_fingerprint"]) == ("list", scorer.engine.fingerprint)
    assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == tokens
    for index, (entry, scores) in enumerate(zip(reply["data"], raw, strict=True)):
        probs = pytest.approx(np.exp(scores) / np.exp(scores).sum())
        label = f"class {scores.argmax()}"
        assert entry == {"index": index, "label": label, "probs": probs, "num_classes": 3}
    assert post(scorer, "/v1/classify", input=TEXTS)["data"] == reply["data"]
    assert 'route="/classify",status="200"' in scorer.get("/metrics").text


def test_every_way_to_ask_gives_the_same_raw_scores(scorer):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(scorer.folder)
    text = tokenizer.apply_chat_template(CHAT, tokenize=False)
    ids, engine = tokenizer.encode(text), scorer.engine
    (expected,) = column(scorer, "/classify", "probs", input=text, **RAW)  # As verl asks vLLM.
    results = [
        *column(scorer, "/v1/embeddings", "embedding", input=text),  # As it asks SGLang.
        *column(scorer, "/classify", "probs", input=ids, **RAW),
        *column(scorer, "/classify", "probs", input=[ids, ids], activation=False),
        *column(scorer, "/classify", "probs", messages=CHAT, **RAW),
        *column(scorer, "/pooling", "data", input=[CHAT, CHAT], **RAW),
        column(scorer, "/pooling", "data", input=ids, task="token_classify", **RAW)[0][-1],
        post(scorer, "/classify", text=text)["embedding"],
        post(scorer, "/encode", input_ids=[ids])[0]["embedding"],
        engine.encode(text)["embedding"],
        engine.encode([CHAT])[0]["embedding"],
        asyncio.run(engine.async_encode(input_ids=np.array(ids)))["embedding"],
    ]
    assert results == [expected] * 13
    opened = post(scorer, "/classify", messages=CHAT, add_generation_prompt=True)["usage"]
    assert opened["prompt_tokens"] > len(ids)


def test_embeddings_come_as_floats_or_base64(embedder, monkeypatch):
    monkeypatch.setattr("replique.api.pooling._BLOCK_VALUES", 5)
    expected = np.float32(column(embedder, "/v1/embeddings", "embedding", input=TEXTS))
    assert np.linalg.norm(expected, axis=1) == pytest.approx([1, 1])
    for endianness, dtype in (("native", "<f4"), ("big", ">f4")):
        body = {"input": TEXTS, "encoding_format": "base64", "endianness": endianness}
        for route, name in (("/v1/embeddings", "embedding"), ("/pooling", "data")):
            texts = column(embedder, route, name, **body)
            assert np.array_equal(
                [np.frombuffer(base64.b64decode(t), dtype) for t in texts], expected
            )
    results = embedder.engine.encode(TEXTS, rid=["a", "b"])
    assert [each["embedding"] for each in results] == expected.tolist()
    assert [each["meta_info"]["id"] for each in results] == ["a", "b"]
    assert embedder.engine.encode([]) == []


def test_truncation_keeps_the_start_and_may_fill_the_context(embedder):
    ids = [3 + index % 500 for index in range(600)]

    def embed(ids, **options):
        return column(embedder, "/v1/embeddings", "embedding", input=ids, **options)

    assert embed(ids, truncate_prompt_tokens=-1) == embed(ids[:512])
    assert embed(ids, truncate_prompt_tokens=9, truncation_side="left") == embed(ids[-9:])
    assert "maximum context length is 512" in refusal(embedder, "/v1/embeddings", input=ids)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": None}, "input: give either"),
        ({"messages": CHAT}, "input: give either"),
        ({"input": None, "messages": "Hi"}, "messages: must be an array of messages"),
        ({"input": []}, "input: must have at least one token"),
        ({"input": ["a", ""]}, "input[1]: must have at least one token"),
        ({"input": ["a", 1]}, "input: must be a string"),
        ({"input": [[1], [512]]}, "input[1]: token id 512"),
        ({"input": [CHAT, "a"]}, "input[1]: must be an array of messages"),
        ({"input": [CHAT, [{"role": "cat"}]]}, "input[1][0].role"),
        ({"input": ["a"] * 1025}, "input: asks for 1025"),
        ({"input": [CHAT * 200] * 100}, "input: has more than 8192 messages"),
        ({"input": [CHAT] * 99, "chat_template_kwargs": {"a": "b" * 2**14}}, "input: would repeat"),
        ({"input": [[5] * 512] * 130, "task": "token_embed"}, "input: would give 8519680 values"),
        ({"dimensions": 0}, "dimensions: must be between 1 and 128"),
        ({"dimensions": 2**70}, "dimensions: must be between 1 and 128"),
        ({"dimension": 8}, "dimension: is not a known option; did you mean dimensions?"),
        ({"task": "classify"}, "task: this model serves embed and token_embed"),
        ({"encoding_format": "bytes"}, "encoding_format: must be 'float' or 'base64'"),
        ({"embed_dtype": "float16"}, "embed_dtype"),
        ({"padding": "max_length"}, "padding"),
        ({"priority": 2**63}, "priority"),
        ({"input_type": "query"}, "input_type: adds no prompt"),
        ({"add_generation_prompt": True}, "add_generation_prompt: is for messages"),
        ({"stream": True}, "stream"),
    ],
)
def test_bad_request_names_its_field(embedder, body, message):
    assert refusal(embedder, "/pooling", **{"input": "Hi", **body}).startswith(message)


def test_a_route_for_another_kind_of_model_says_which_to_use(scorer, embedder):
    assert "use /classify" in refusal(scorer, "/v1/completions", prompt="Hi")
    assert "use /v1/embeddings" in refusal(embedder, "/v1/chat/completions", messages=CHAT)
    assert "use /v1/embeddings" in refusal(embedder, "/classify", input="Hi")
    assert "is for embedding models" in refusal(scorer, "/v1/embeddings", input="Hi", dimensions=2)
    with pytest.raises(RequestError, match="generates no text"):
        scorer.engine.generate("Hi")
    for route in ("/classify", "/pooling", "/v1/embeddings", "/encode"):
        with pytest.raises(RequestError, match="--runner pooling"):
            Api(scripted_frontend()).prepare(route, {"input": "Hi"})


@pytest.mark.parametrize(
    ("route", "prompt", "message"),
    [
        ("/classify", [STEP_TAG], "use /pooling"),
        ("/v1/embeddings", [STEP_TAG], "use /pooling"),
        ("/pooling", [5], "input: has no step; end each with the token 9"),
        ("/pooling", [STEP_TAG] * 4097, "input: would give 8390656 values.*shorten it"),
    ],
)
def test_a_model_of_steps_refuses_what_it_cannot_give(route, prompt, message):
    frontend = scripted_frontend()
    pooler = Pooler(("token_classify",), 2048, "softmax", step_tag_id=STEP_TAG)
    frontend.stream.model = replace(frontend.stream.model, pooler=pooler)
    with pytest.raises(RequestError, match=message):
        Api(frontend).prepare(route, {"input": prompt})


def test_an_overflow_is_an_error_and_harms_no_other_prompt(tmp_path):
    def poisoned(table):
        table[7] = float("inf")
        return table

    edit_tensors(write_classifier(tmp_path), "model.embed_tokens.weight", poisoned)
    with served(tmp_path) as client:
        expected = column(client, "/classify", "probs", input=[5, 6])
        message = refusal(client, "/classify", input=[[5], [6, 7, 8]])
        assert message.startswith("input[1]: gives values that are not finite")
        assert column(client, "/classify", "probs", input=[5, 6]) == expected


def test_llm_has_vllms_outputs(scorer, embedder, tmp_path):
    with LLM(scorer.folder, device="cpu", runner="pooling", **SMALL) as llm:
        outputs = llm.classify(TEXTS)
        probs = column(scorer, "/classify", "probs", input=TEXTS)
        assert [each.outputs.probs for each in outputs] == probs
        assert (outputs[0].outputs.num_classes, outputs[0].finished) == (3, True)
        assert outputs[0].system_fingerprint == scorer.engine.fingerprint
        (steps,) = llm.reward({"prompt_token_ids": outputs[0].prompt_token_ids})
        assert steps.outputs.data[-1].tolist() == probs[0]
        assert llm.encode(TEXTS[1])[0].outputs.data.tolist() == probs[1]
        with pytest.raises(RequestError, match="serves classify and token_classify, and not embed"):
            llm.embed(TEXTS)
    with LLM(embedder.folder, device="cpu", task="embed", **SMALL) as llm:
        (output,) = llm.embed(TEXTS[0], pooling_params=PoolingParams(dimensions=8))
        assert output.outputs.hidden_size == 8
        assert (
            output.outputs.embedding == embedder.engine.encode(TEXTS[0], dimensions=8)["embedding"]
        )
    generator = LLM(write_checkpoint(tmp_path), device="cpu", **SMALL)
    with generator, pytest.raises(RequestError, match="generates text"):
        generator.embed(TEXTS)
