"""Prompt logprobs are written from arrays. Here each shape is written again, entry by entry."""

import json
import math
import random
from array import array

import pytest

from replique.api import encoding, prompt_logprobs
from replique.api.encoding import encode, encode_in_pieces
from replique.api.prompt_logprobs import PromptLogprobsWriter
from replique.core.logprob_table import LogprobTable
from replique.core.request import TokenEvent, TokenLogprobs
from replique.proto.worker_conversions import event_from_message, event_to_message
from replique.text.detokenizer import Detokenizer
from tests.support.scripted import read_events, scripted_frontend, smol_tokenizer

TOKEN_IDS = sorted({*smol_tokenizer().encode('a A%b %f\\",\n🦉鷹é<|im_end|>'), 49151})
TWINS = TOKEN_IDS[-2:]


def label(token_id):
    return "twin" if token_id in TWINS else type(smol_tokenizer()).label(smol_tokenizer(), token_id)


@pytest.fixture
def writer(monkeypatch):
    monkeypatch.setattr(prompt_logprobs, "_BLOCK_LOGPROBS", 64)
    monkeypatch.setattr(scripted_frontend().tokenizer, "label", label)
    prompt_logprobs._vocabulary.cache_clear()
    yield PromptLogprobsWriter(scripted_frontend())
    prompt_logprobs._vocabulary.cache_clear()


def random_entries(count, top):
    rng, entries = random.Random(top), []
    for _ in range(count):
        values = [-0.0, -1e-7, -math.inf, *(-rng.random() * 30 for _ in TOKEN_IDS[3:])]
        values = array("f", values).tolist()  # As the kernels give them.
        order = list(zip(rng.sample(TOKEN_IDS, len(values)), sorted(values)[::-1], strict=True))
        rank = rng.randrange(len(order))
        entries.append(TokenLogprobs(*order[rank], tuple(order[:top]), rank + 1))
    return entries


def by_label(entry, top):
    labelled = {}
    for token_id, logprob in (*entry.top[:top], entry[:2]):
        labelled.setdefault(label(token_id), max(logprob, -9999.0))
    return labelled


def ranked(entry, top):
    ranks = [(*entry[:2], entry.rank), *((*each, at) for at, each in enumerate(entry.top[:top], 1))]
    return {
        str(token): {"logprob": max(value, -9999.0), "rank": rank, "decoded_token": label(token)}
        for token, value, rank in ranks
    }


@pytest.mark.parametrize(("count", "given", "top"), [(0, 0, 0), (99, 0, 0), (99, 1, 1), (99, 9, 6)])
def test_each_shape_has_the_bytes_of_a_plain_encoding(writer, count, given, top):
    entries = random_entries(count, given)
    token_ids = [TOKEN_IDS[0], *(entry.token_id for entry in entries)]
    texts = list(map(Detokenizer(smol_tokenizer().decode_token_with_controls).feed, token_ids))
    assert encode(writer.ranked(entries, top)) == encode([None, *(ranked(e, top) for e in entries)])
    assert encode(writer.columns(token_ids[0], entries, top, "".join(texts))) == encode(
        {
            "tokens": list(map(label, token_ids)),
            "token_logprobs": [None, *(max(entry.logprob, -9999.0) for entry in entries)],
            "top_logprobs": [None, *(by_label(entry, top) for entry in entries)],
            "text_offset": [len("".join(texts[:at])) for at in range(len(texts))],
        }
    )
    triples = [(entry.logprob, entry.token_id, None) for entry in entries]
    assert encode(writer.triples(entries, has_text=False)) == encode(triples)
    if given:
        tops = [[(value, token, label(token)) for token, value in each.top] for each in entries]
        assert encode(writer.top_triples(entries, has_text=True)) == encode(tops)


@pytest.mark.parametrize("top", [0, 1, 9])
def test_a_table_crosses_the_wire_unchanged(top):
    entries = random_entries(5, top)
    message = event_to_message(TokenEvent("a", prompt_logprobs=entries), as_table=True)
    table = event_from_message("a", message).prompt_logprobs
    assert isinstance(table, LogprobTable)
    assert (list(table), table[-1], list(table[1:3])) == (entries, entries[-1], entries[1:3])


@pytest.mark.parametrize("number", [1, 2**70])
def test_pieces_join_up_to_the_whole(monkeypatch, number):
    monkeypatch.setattr(encoding, "_PIECE_BYTES", 8)
    value = {"a": ["\0", lambda: {"b": [lambda: b"1,2", 3]}], "c": lambda: [number, lambda: None]}
    expected = {"a": ["\0", {"b": [1, 2, 3]}], "c": [number, None]}
    pieces = list(encode_in_pieces(value))
    assert len(pieces) > 2
    assert json.loads(b"".join(pieces)) == expected


def test_a_large_reply_is_sent_in_pieces_and_equals_its_stream(http):
    body = {"prompt": TOKEN_IDS * 200, "echo": True, "logprobs": 20, "max_tokens": 1}
    reply = http.post("/v1/completions", json=body)
    assert reply.headers["transfer-encoding"] == "chunked"
    chunk, _ = read_events(http.post("/v1/completions", json=body | {"stream": True}))
    assert chunk["choices"] == reply.json()["choices"]
    assert len(chunk["choices"][0]["logprobs"]["top_logprobs"]) == len(body["prompt"]) + 1


def test_a_deferred_string_may_come_in_pieces():
    reply = {"a": lambda: iter([b'"', b"bc", b'"']), "d": 1}
    assert b"".join(encoding.encode_in_pieces(reply)) == encode(reply) == b'{"a":"bc","d":1}'
