"""What release 0.1.0 stored. It wrote the sample with this command, and it is never written again:

replique batch TINY_MODEL input-1.jsonl records-1.jsonl --device cpu --dtype float32

In float32, another order of sums does not change a greedy token. So the greedy records stay true
under a later fingerprint, while those with samples and logprobs may not. Nor does the tool call,
since its keys may now come in any order.
"""

import json
from pathlib import Path

import pytest

from replique.batch.records import Record
from replique.cli import main
from tests.support.mesh import LIGHT
from tests.support.offline import read_records, run_batch, write_lines
from tests.support.shapes import assert_matches

INPUT = Path(__file__).with_name("samples") / "input-1.jsonl"
SAMPLE = INPUT.with_name("records-1.jsonl")
RECORDS = read_records(SAMPLE)
REPLIES = [record for record in RECORDS if record["error"] is None]
FLOAT32 = ("--dtype", "float32")


def fingerprint(records):
    return records[0]["response"]["body"]["system_fingerprint"]


def stays_true(record):
    body = record["request"]["body"]
    return body.get("temperature") == 0 and record["custom_id"] != "tool call"


@pytest.fixture(scope="module")
def fresh(tiny_model, tmp_path_factory):
    """Today's records for the sample's input."""
    output = tmp_path_factory.mktemp("fresh") / "out.jsonl"
    assert run_batch(tiny_model, INPUT, output, *FLOAT32) == 0
    return read_records(output)


@pytest.fixture
def current(fresh, tmp_path):
    """A copy of the sample that claims today's fingerprint."""
    path = tmp_path / "out.jsonl"
    path.write_text(SAMPLE.read_text().replace(fingerprint(RECORDS), fingerprint(fresh)))
    return path


@pytest.fixture
def verify(tiny_model, capsys):
    def verify(path, *flags):
        capsys.readouterr()
        flags = flags or ("--model", tiny_model, *LIGHT, *FLOAT32)
        status = main(["verify", *map(str, (path, "--json", *flags))])
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return verify


def test_every_record_is_read_whole():
    assert (len(RECORDS), len(REPLIES)) == (12, 10)
    for stored in RECORDS:
        record = Record.read(stored)
        if stored["error"]:
            assert record is None
        else:
            assert record.custom_id == stored["custom_id"]
            assert {"url": record.request.url, "body": record.request.body} == stored["request"]
            assert record.reply == stored["response"]["body"]


def test_the_same_input_gives_the_same_ids_seeds_and_fields(fresh, current):
    for new, old in zip(fresh, read_records(current), strict=True):
        if old["error"]:  # Its wording may change, and its ids with it.
            old["id"] = old["response"]["request_id"] = str
            old["error"]["message"] = old["response"]["body"]["error"]["message"] = str
        elif not stays_true(old) and fingerprint(fresh) != fingerprint(RECORDS):
            old["response"]["body"] = dict.fromkeys(old["response"]["body"], object)
        assert_matches(new, old)


def test_verify_knows_the_records_of_another_fingerprint(verify, tiny_mesh):
    status, verdicts = verify(SAMPLE, "--url", tiny_mesh.url)  # Which serves bfloat16.
    expected = [
        {
            "line": line,
            "custom_id": record["custom_id"],
            "finding": "no_reply" if record["error"] else "other_fingerprint",
            "detail": str,
            "tokens": 0,
        }
        for line, record in enumerate(RECORDS, 1)
    ]
    assert_matches(verdicts, expected)
    assert status == 3


def test_verify_confirms_the_records_that_are_still_true(verify, fresh, current):
    same_bits = fingerprint(fresh) == fingerprint(RECORDS)
    for verdict, record in zip(verify(current)[1], RECORDS, strict=True):
        if record["error"]:
            assert verdict["finding"] == "no_reply"
        elif same_bits or stays_true(record):
            assert verdict["finding"] == "confirmed", verdict
        else:
            assert verdict["finding"] in ("confirmed", "differs"), verdict


def test_verify_exits_by_what_it_finds(verify, current):
    greedy = [each for each in read_records(current) if not each["error"] and stays_true(each)]
    assert verify(write_lines(current, greedy))[0] == 0
    for record in greedy:
        body = record["response"]["body"]
        body.get("choices", [body])[0]["token_ids"][0] ^= 1
    status, verdicts = verify(write_lines(current, greedy))
    assert (status, [each["finding"] for each in verdicts]) == (1, ["differs"] * 5)
    status, verdicts = verify(write_lines(current, [greedy[0] | {"version": 999}]))
    assert (status, verdicts[0]["finding"]) == (3, "unchecked")
    assert verify(current.with_name("absent.jsonl")) == (2, [])


@pytest.mark.parametrize("lost_bytes", [0, 40])
def test_batch_resumes_and_keeps_every_byte(tiny_model, current, lost_bytes):
    whole = current.read_bytes()
    kept = whole[: whole.rindex(b"\n", 0, len(whole) - lost_bytes) + 1]
    current.write_bytes(whole[: len(whole) - lost_bytes])
    assert run_batch(tiny_model, INPUT, current, *FLOAT32) == 0
    assert current.read_bytes().startswith(kept)
    answered = [record["id"] for record in read_records(current) if record["error"] is None]
    assert answered == [record["id"] for record in REPLIES]


def test_batch_leaves_the_records_of_another_fingerprint_alone(tiny_model, tmp_path, capsys):
    output = tmp_path / "out.jsonl"
    output.write_bytes(SAMPLE.read_bytes())
    assert run_batch(tiny_model, INPUT, output, "--dtype", "bfloat16") == 1
    assert fingerprint(RECORDS) in capsys.readouterr().err
    assert output.read_bytes() == SAMPLE.read_bytes()


def test_shards_divide_the_input_as_they_did(tiny_model, fresh, tmp_path, monkeypatch):
    output = tmp_path / "{shard}.jsonl"
    assert run_batch(tiny_model, INPUT, output, *FLOAT32, "--shard", "0/2") == 0
    for name, value in {"ID": 1, "MIN": 0, "MAX": 1, "COUNT": 2, "STEP": 1}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert run_batch(tiny_model, INPUT, output, *FLOAT32) == 0
    assert [read_records(tmp_path / f"{n}.jsonl") for n in (0, 1)] == [fresh[::2], fresh[1::2]]
