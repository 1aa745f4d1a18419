"""`replique verify` as a user runs it."""

import json

import openai
import pytest

from replique.cli import main
from tests.support.mesh import LIGHT, free_port
from tests.support.offline import read_records, run_batch, sampled_lines, user, write_lines


@pytest.fixture(scope="module")
def results(tiny_model, tmp_path_factory):
    """A batch's output: six replies and an error."""
    folder = tmp_path_factory.mktemp("verify")
    source = write_lines(folder / "in.jsonl", [*sampled_lines(6), "not json"])
    assert run_batch(tiny_model, source, folder / "out.jsonl") == 0
    return folder / "out.jsonl"


@pytest.fixture(params=["model", "server"])
def target(request, tiny_model):
    if request.param == "model":
        return ["--model", tiny_model, *LIGHT]
    return ["--url", request.getfixturevalue("tiny_mesh").url + "/v1"]


def verify(*words):
    return main(["verify", *map(str, words)])


def test_batch_results_are_confirmed(results, target, capsys):
    assert verify(results, *target) == 0
    assert capsys.readouterr().out == "7 records: 6 confirmed, 1 skipped as errors with no reply.\n"


@pytest.mark.parametrize("false_token", [7, 99_999])
def test_changed_token_is_named_and_fails_the_run(results, target, tmp_path, capsys, false_token):
    records = read_records(results)
    tokens = records[1]["response"]["body"]["choices"][0]["token_ids"]
    true_token, tokens[4] = tokens[4], false_token
    assert verify(write_lines(tmp_path / "changed.jsonl", records), *target) == 1
    finding, summary = capsys.readouterr().out.splitlines()
    assert finding == f"line 2 (r1): token 4 is {false_token}, but the model gives {true_token}"
    assert "5 confirmed, 1 not what this model gives" in summary


def test_another_fingerprint_is_reported_once_and_not_as_a_difference(results, tiny_model, capsys):
    assert verify(results, "--model", tiny_model, "--dtype", "float32", *LIGHT) == 3
    note, summary = capsys.readouterr().out.splitlines()
    assert read_records(results)[0]["response"]["body"]["system_fingerprint"] in note
    assert "6 from another fingerprint" in summary


# OpenAI's SDK marks its completions route as deprecated, and scripts still call it.
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_replies_saved_from_openais_client_are_confirmed(tiny_mesh, tiny_model, tmp_path, capsys):
    records = []
    with openai.OpenAI(base_url=f"{tiny_mesh.url}/v1", api_key="none") as client:
        for create, request in [
            (client.chat.completions.create, {"messages": user("a"), "max_tokens": 9}),
            (client.completions.create, {"prompt": "a", "max_tokens": 9, "logprobs": 2}),
            (client.responses.create, {"input": "a", "max_output_tokens": 9}),
        ]:
            request["model"] = tiny_mesh.model
            reply = create(**request, extra_body={"return_token_ids": True})
            records.append({"request": request, "response": reply.model_dump()})
    path = write_lines(tmp_path / "saved.jsonl", [*records, "{"])
    assert verify(path, "--model", tiny_model, "--json", *LIGHT) == 3
    verdicts = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [each["finding"] for each in verdicts] == ["confirmed"] * 3 + ["unchecked"]
    assert list(verdicts[3]) == ["line", "custom_id", "finding", "detail", "tokens"]


def test_empty_file_is_not_a_success(tiny_mesh, tmp_path, capsys):
    assert verify(write_lines(tmp_path / "empty.jsonl", []), "--url", tiny_mesh.url) == 3
    assert "nothing to check" in capsys.readouterr().out


def test_run_that_cannot_start_says_why_and_exits_with_2(results, tiny_mesh, capsys):
    for words, message in [
        ([results], "Give either --url"),
        ([results, "--url", tiny_mesh.url, "--dtype", "half"], "is for a model loaded here"),
        ([results, "--url", f"127.0.0.1:{free_port()}"], "does not answer"),
        ([results, "--url", f"{tiny_mesh.url}/elsewhere"], "answered 404"),
        ([results.with_name("missing"), "--model", "./no-model"], "missing cannot be read"),
    ]:
        assert verify(*words) == 2
        assert message in capsys.readouterr().err
