"""/v1/messages in `batch` and `verify`."""

import pytest

from replique.batch.context import is_decided_by
from replique.batch.records import Record
from replique.cli import main
from replique.verify.comparison import first_difference
from tests.support.mesh import LIGHT
from tests.support.offline import CITY, batch_line, read_records, run_batch, user, write_lines

MESSAGES = "/v1/messages"
TOOLS = {"tools": [{"name": "forecast", "input_schema": CITY}], "tool_choice": {"type": "any"}}
ASKED = {"system": "Be brief.", "messages": user("Hi"), "max_tokens": 9}
CALLED = {**ASKED, **TOOLS, "max_tokens": 80, "finish_within_limit": True}


@pytest.fixture(scope="module")
def results(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("messages")
    lines = [batch_line("text", MESSAGES, **ASKED), {"custom_id": "call", "params": CALLED}]
    source = write_lines(folder / "in.jsonl", lines)
    assert run_batch(tiny_model, source, folder / "out.jsonl", "--strict") == 0
    return read_records(folder / "out.jsonl")


def test_batch_gives_the_servers_replies_and_verify_confirms_both(
    results, tiny_mesh, tiny_model, tmp_path, capsys
):
    from anthropic import Anthropic

    saved = []
    with Anthropic(base_url=tiny_mesh.url, api_key="none") as client:
        for record in results:
            request = record["request"]["body"] | {"model": tiny_mesh.model}
            extra = request | {"return_token_ids": True}
            reply = client.messages.create(**ASKED, model=tiny_mesh.model, extra_body=extra)
            assert reply.to_dict()["content"] == record["response"]["body"]["content"]
            saved.append({"request": request, "response": reply.model_dump()})
    path = write_lines(tmp_path / "all.jsonl", [*results, *saved])
    assert main(["verify", str(path), "--model", str(tiny_model), *LIGHT]) == 0
    assert capsys.readouterr().out == "4 records: 4 confirmed.\n"


def test_verify_misses_no_change_but_the_caches(results):
    reply = results[1]["response"]["body"]
    call, usage = reply["content"][0], reply["usage"]
    cached = usage | {"input_tokens": usage["input_tokens"] - 16, "cache_read_input_tokens": 16}
    assert first_difference(reply | {"usage": cached}, reply) is None
    for path, changed in [
        ("usage.input_tokens", {"usage": cached | {"cache_read_input_tokens": 32}}),
        ("stop_reason", {"stop_reason": "end_turn"}),
        ("content[0].input", {"content": [call | {"input": {}}, *reply["content"][1:]]}),
    ]:
        assert first_difference(reply | changed, reply).startswith(f"{path} is ")


def test_a_message_that_the_context_cut_short_depends_on_it(results):
    record = results[0] | {"request": ASKED | {"max_tokens": None}}
    context = sum(record["response"]["body"]["usage"].values())
    assert is_decided_by(context, Record.read(record))
    assert not is_decided_by(context + 1, Record.read(record))
