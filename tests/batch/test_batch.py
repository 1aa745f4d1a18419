"""`replique batch` as a user runs it."""

import json
import random
import signal
import subprocess

import httpx
import jsonschema
import pytest
from openai.types.chat import ChatCompletion

from replique.batch.ledger import derive_seed
from replique.batch.results import ResultsFile
from tests.support.mesh import LIGHT, REPLIQUE, environment, wait_until
from tests.support.offline import (
    CHAT,
    CITY,
    COMPLETIONS,
    RESPONSES,
    batch_line,
    read_records,
    run_batch,
    sampled_lines,
    user,
    write_lines,
)

LINES = sampled_lines(20)
LINES[3:3] = ["not json"]
LINES[9:9] = [batch_line("refused", messages=user("a"), temperature=-1)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("batch") / "in.jsonl", LINES)


@pytest.fixture(scope="module")
def whole(tiny_model, source):
    """The bytes of one uninterrupted run."""
    output = source.with_name("whole.jsonl")
    assert run_batch(tiny_model, source, output) == 0
    return output.read_bytes()


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def answer(tiny_model, output):
    """The output's records after a run on these lines."""

    def answer(lines, *flags):
        assert (
            run_batch(tiny_model, write_lines(output.with_name("in"), lines), output, *flags) == 0
        )
        return read_records(output)

    return answer


def test_records_are_in_openais_shape_and_the_inputs_order(whole):
    records = [json.loads(line) for line in whole.splitlines()]
    names = [line["custom_id"] if isinstance(line, dict) else None for line in LINES]
    assert [record["custom_id"] for record in records] == names
    first = records[0]
    assert list(first) == ["id", "custom_id", "response", "error", "request", "version"]
    assert (first["response"]["status_code"], first["error"], first["version"]) == (200, None, 1)
    reply = ChatCompletion.model_validate(first["response"]["body"])
    assert reply.system_fingerprint.startswith("fp_")
    assert len(reply.choices[0].token_ids) == reply.usage.completion_tokens
    assert first["request"] == {"url": CHAT, "body": LINES[0]["body"] | {"seed": reply.seed}}


def test_each_route_gives_the_servers_bits(answer, tiny_mesh):
    lines = [
        batch_line("chat", messages=user("a"), max_tokens=9, n=2, logprobs=True, top_logprobs=2),
        batch_line("plain", COMPLETIONS, prompt=["a", "b"], max_tokens=9, echo=True, logprobs=1),
        batch_line("responses", RESPONSES, input="a", max_output_tokens=9, top_logprobs=1),
    ]
    for record in answer(lines):
        request, reply = record["request"], record["response"]["body"]
        body = request["body"] | {"model": None}
        served = httpx.post(tiny_mesh.url + request["url"], json=body, timeout=120).json()
        for part in (reply, *reply.get("choices", ())):
            part.pop("token_ids", None)
        varying = dict.fromkeys(["id", "created", "created_at", "model"])
        assert reply | varying == served | varying


def test_constraints_hold_and_a_bad_one_fails_only_its_line(answer):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    bad, good = answer(
        [
            batch_line("bad", messages=user("a"), guided_regex="(a"),
            batch_line("good", messages=user("a"), response_format=schema),
        ]
    )
    assert bad["error"]["param"] == "guided_regex"
    (choice,) = good["response"]["body"]["choices"]
    jsonschema.validate(json.loads(choice["message"]["content"]), CITY)


def test_derived_seeds_never_change():
    # printf '0:request-1' | sha256sum, of which the first 53 bits.
    assert derive_seed(0, "request-1") == 0xA00E6B948540C45A >> 11


def test_seed_comes_from_the_line_or_else_from_the_flag_and_the_custom_id(answer):
    body = {"messages": user("a"), "max_tokens": 12}
    lines = [batch_line("a", **body), batch_line("b", **body), batch_line("c", **body, seed=0)]
    replies = [record["response"]["body"] for record in answer(lines, "--seed", 5)]
    assert [reply["seed"] for reply in replies] == [derive_seed(5, "a"), derive_seed(5, "b"), 0]
    assert len({tuple(reply["choices"][0]["token_ids"]) for reply in replies}) == 3


def test_bad_lines_get_records_with_their_numbers_and_the_rest_go_on(answer, capsys):
    good = batch_line("good", messages=user("a"), max_tokens=1)
    faults = [
        ('{"custom_id": "cut', "it is not valid JSON"),
        ({"body": good["body"]}, "custom_id: is required"),
        (good, "custom_id: is already used on line 1"),
        (good | {"custom_id": "get", "method": "GET"}, "method: must be POST"),
        (good | {"custom_id": "url", "url": "/v1/embeddings"}, "url: '/v1/embeddings' is not"),
        (good | {"custom_id": "stray", "temperature": 0}, "temperature: would have no effect"),
        ({"custom_id": "bare", "prompt": "a"}, "body: is required"),
        (batch_line("long", messages=user("x" * 9000)), "messages: has"),
        (batch_line("nan", **good["body"], user=float("nan")), "body: has NaN"),
        (batch_line("half", messages=user("\ud83d")), "messages[0].content: is not valid Unicode"),
        (batch_line("typo", messages=user("a"), temprature=0), "temprature: is not a known"),
    ]
    azure = good | {"custom_id": 7, "url": "/chat/completions"}
    first, *failed, last = answer([good, "", *(line for line, _ in faults), azure])
    assert first["error"] is last["error"] is None
    for number, (record, (_, message)) in enumerate(zip(failed, faults, strict=True), 3):
        assert (record["response"]["status_code"], record["error"]["line"]) == (400, number)
        assert record["error"]["message"].startswith(f"line {number}: {message}")
    assert "2 answered, 11 failed" in capsys.readouterr().err


def test_file_with_no_good_line_fails_the_job(tiny_model, tmp_path, output):
    assert run_batch(tiny_model, write_lines(tmp_path / "in.csv", ["id,prompt"]), output) == 1
    assert read_records(output)[0]["error"]["line"] == 1


def test_file_saved_on_windows_gives_the_same_bytes(tiny_model, source, whole, tmp_path, output):
    saved = tmp_path / "in.jsonl"
    saved.write_bytes((source.read_text() + "\n\n").replace("\n", "\r\n").encode("utf-16"))
    assert run_batch(tiny_model, saved, output) == 0
    assert output.read_bytes() == whole


def test_output_cut_at_any_byte_resumes_to_the_same_bytes(tiny_model, source, whole, output):
    rng, newline = random.Random(0), whole.index(b"\n", len(whole) // 2)
    cuts = [5, newline, newline + 1, len(whole), *rng.sample(range(len(whole)), 3)]
    for kept in [*(whole[:cut] for cut in cuts), whole[: newline + 40] + bytes(100)]:
        output.write_bytes(kept)
        assert run_batch(tiny_model, source, output, "--max-num-seqs", rng.randint(1, 8)) == 0
        assert output.read_bytes() == whole


@pytest.mark.parametrize("kills", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_killed_batch_resumes_to_the_same_bytes(tiny_model, tmp_path, output, kills):
    source = write_lines(tmp_path / "in.jsonl", sampled_lines(100 * kills + 100, max_tokens=24))
    assert run_batch(tiny_model, source, tmp_path / "whole.jsonl") == 0
    whole = (tmp_path / "whole.jsonl").read_bytes()

    output.touch()
    command = [*REPLIQUE, "batch", tiny_model, source, output, *LIGHT, "--max-num-seqs", "1"]
    for size in sorted(random.Random(kills).sample(range(len(whole) // 2), kills)):
        target = max(size, output.stat().st_size)
        with subprocess.Popen(command, env=environment()) as job:
            try:
                wait_until(lambda: job.poll() or output.stat().st_size > target, 300, 0.005)  # noqa: B023
            finally:
                job.kill()
        assert job.returncode == -signal.SIGKILL
        assert output.stat().st_size < len(whole)
    assert run_batch(tiny_model, source, output) == 0
    assert output.read_bytes() == whole


def test_four_shards_make_up_the_whole(tiny_model, source, whole, tmp_path, monkeypatch):
    pattern = tmp_path / "results/out-{shard}.jsonl"
    for name, value in {"ID": 4, "COUNT": 4, "MIN": 1, "MAX": 4}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    for flags in (["--shard", "0/4"], ["--shard", "1/4"], ["--shard", "2/4"], []):
        assert run_batch(tiny_model, source, pattern, *flags) == 0
    for number in range(4):
        share = (tmp_path / f"results/out-{number}.jsonl").read_bytes()
        assert share.splitlines() == whole.splitlines()[number::4]


def test_next_run_answers_only_mended_and_added_lines(answer, whole, output, capsys):
    output.write_bytes(whole)
    lines = [*LINES, batch_line("added", messages=user("a"), max_tokens=1)]
    lines[9] = batch_line("refused", messages=user("a"), max_tokens=1)
    added = answer(lines)[len(LINES) :]
    assert [(each["custom_id"], each["error"]) for each in added] == [
        ("refused", None),
        ("added", None),
    ]
    assert output.read_bytes().startswith(whole)
    assert "2 answered, 20 kept from before, 1 failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (LINES, ["--dtype", "float32"], "has results from fingerprint fp_"),
        (LINES, ["--template-date", "2020-02-02"], "has results from fingerprint fp_"),
        (LINES, ["--seed", "1"], "line 1 or --seed has changed"),
        (LINES, ["--shard", "1/2"], "'r0', which is not in shard 1/2"),
        (LINES[1:], [], "'r0', which is not in the input"),
        ([batch_line("r0", messages=user("New")), *LINES[1:]], [], "line 1 or --seed has changed"),
    ],
)
def test_results_are_never_mixed(tiny_model, whole, output, capsys, lines, flags, message):
    output.write_bytes(kept := whole[: len(whole) // 2])
    assert run_batch(tiny_model, write_lines(output.with_name("in"), lines), output, *flags) == 1
    assert message in capsys.readouterr().err
    assert output.read_bytes() == kept


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"my notes, with no newline", "is not a batch result"),
        (json.dumps(LINES[0]).encode(), "not written by `replique batch`"),
        (b'{"id":"batch_req_0","version":2}\n', "upgrade Replique"),
    ],
)
def test_other_files_are_left_alone_before_any_model_loads(
    source, output, capsys, content, message
):
    output.write_bytes(content)
    assert run_batch("./no-model", source, output) == 1
    assert message in capsys.readouterr().err
    assert output.read_bytes() == content


def test_second_writer_is_refused(source, output, capsys):
    with ResultsFile(output):
        assert run_batch("./no-model", source, output) == 1
    assert "Another process is writing" in capsys.readouterr().err
