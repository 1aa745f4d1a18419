"""Mistakes around a job that would lose or mix its results. The job at fault is a real process."""

import json
import shutil
import subprocess

import pytest

from replique.batch.results import ResultsFile
from replique.cli import main
from replique.errors import StartupError
from tests.support.mesh import LIGHT, REPLIQUE, environment, wait_until
from tests.support.offline import (
    COMPLETIONS,
    RESPONSES,
    batch_line,
    read_records,
    run_batch,
    sampled_lines,
    user,
    write_lines,
)


def start(model, source, output, *flags, **variables):
    command = [*REPLIQUE, "batch", *map(str, (model, source, output, *LIGHT, *flags))]
    env = environment(**variables)
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)


def outcome(job):
    with job:
        errors = job.communicate()[1]
    return job.returncode, errors


def replace_by_a_copy(path):
    shutil.copy(path, path.with_name("copy")).replace(path)


def test_job_stops_when_its_output_is_replaced_and_then_resumes(tiny_model, tmp_path):
    lines, output = sampled_lines(5000), tmp_path / "out.jsonl"
    source = write_lines(tmp_path / "in.jsonl", lines)
    output.touch()
    job = start(tiny_model, source, output, "--max-num-seqs", 1)
    wait_until(lambda: job.poll() is not None or output.stat().st_size, 300, 0.005)
    replace_by_a_copy(output)
    status, errors = outcome(job)
    assert status == 1
    assert f"{output} was replaced, moved or removed during the run" in errors

    lines = lines[: output.read_bytes().count(b"\n") + 3]
    assert run_batch(tiny_model, write_lines(source, lines), output) == 0
    assert [each["custom_id"] for each in read_records(output)] == [x["custom_id"] for x in lines]


@pytest.mark.parametrize(
    "fault",
    [
        replace_by_a_copy,
        lambda path: path.unlink(),
        lambda path: path.rename(path.with_name("elsewhere")),
        lambda path: path.parent.rename(path.parent.with_name("elsewhere")),
    ],
    ids=["replaced", "removed", "moved", "folder moved"],
)
def test_output_that_loses_its_name_after_the_last_record_still_fails_the_job(tmp_path, fault):
    with ResultsFile(tmp_path / "results" / "out.jsonl") as results:
        results.append(b"{}\n")
        fault(results.path)
        with pytest.raises(StartupError, match="was replaced, moved or removed"):
            results.sync()


def test_output_that_is_saved_in_place_stops_the_job_with_the_cause(tmp_path):
    with ResultsFile(tmp_path / "out.jsonl") as results:
        results.append(b"{}\n")
        results.path.write_bytes(b"")
        with pytest.raises(StartupError, match="an editor or a sync tool, run the command again"):
            results.append(b"{}\n")
    assert results.path.read_bytes() == b""


def test_strict_fails_a_job_with_one_bad_line_and_still_answers_the_rest(tiny_model, tmp_path):
    source, output = write_lines(tmp_path / "in", ["bad", *sampled_lines(2)]), tmp_path / "out"
    status, errors = outcome(start(tiny_model, source, output, "--strict"))
    assert status == 1
    assert "2 answered, 1 failed" in errors
    assert run_batch(tiny_model, source, output) == 0
    assert run_batch(tiny_model, write_lines(source, sampled_lines(2)), output, "--strict") == 0


ENDLESS = {"ignore_eos": True}
TEXT = {"guided_json": {"type": "string"}, "finish_within_limit": True}
DECIDED_BY_THE_CONTEXT = [
    batch_line("chat", messages=user("a"), n=2, **ENDLESS),
    batch_line("responses", RESPONSES, input="a", **ENDLESS),
    batch_line("steered", COMPLETIONS, prompt="a", **TEXT),
    batch_line("cut prompt", COMPLETIONS, prompt=[5] * 99, max_tokens=4, truncate_prompt_tokens=-1),
    batch_line("cut turns", RESPONSES, input=user("a" * 20) * 3, truncation="auto", **ENDLESS),
    batch_line("resumed", COMPLETIONS, prompt="a", resume_token_ids=[40] * 9, **ENDLESS),
    batch_line("equal prompts", COMPLETIONS, prompt=[[5], [6]], **ENDLESS),
    batch_line("unequal prompts", COMPLETIONS, prompt=[[5], [6, 7]], **ENDLESS),
]
THIRTY_TOKENS = {"min_tokens": 19, "logit_bias": {"2": 100}}
"""With a prompt of ten, and the end token."""
UNAFFECTED = [
    batch_line("limited", COMPLETIONS, prompt=[5] * 60, max_tokens=4, **ENDLESS),
    batch_line("fits", COMPLETIONS, prompt=[5] * 9, max_tokens=4, truncate_prompt_tokens=-1),
    batch_line("a span", COMPLETIONS, prompt="a", resume_token_ids=[40], max_tokens=9, **ENDLESS),
    batch_line("only responses drop turns", messages=user("a"), truncation="auto", max_tokens=1),
    batch_line("ended", COMPLETIONS, prompt=[[5], [5] * 10], **THIRTY_TOKENS),
]


@pytest.fixture(scope="module")
def short_context(tiny_model, tmp_path_factory):
    """An input, and its records from a context of 64."""
    folder = tmp_path_factory.mktemp("context")
    source = write_lines(folder / "in.jsonl", DECIDED_BY_THE_CONTEXT + UNAFFECTED)
    assert run_batch(tiny_model, source, folder / "out", "--max-model-len", 64, "--strict") == 0
    return source, read_records(folder / "out")


def test_context_is_recorded_only_where_it_decided_the_reply(short_context):
    contexts = [record.get("max_model_len") for record in short_context[1]]
    assert contexts == [64] * len(DECIDED_BY_THE_CONTEXT) + [None] * len(UNAFFECTED)


def test_job_with_another_context_stops(tiny_model, short_context, tmp_path):
    source, records = short_context
    kept = write_lines(output := tmp_path / "out", records[:1]).read_bytes()
    status, errors = outcome(start(tiny_model, source, output, "--max-model-len", 96))
    assert status == 1
    assert "resume with --max-model-len 64" in errors
    assert output.read_bytes() == kept


def test_record_without_the_field_resumes_only_with_the_context_that_cut_it(
    tiny_model, short_context, tmp_path, capsys
):
    source, records = short_context
    older = {name: value for name, value in records[0].items() if name != "max_model_len"}
    output = write_lines(tmp_path / "out", [older])
    assert run_batch(tiny_model, source, output, "--max-model-len", 96) == 1
    assert "resume with --max-model-len 64" in capsys.readouterr().err
    assert run_batch(tiny_model, source, output, "--max-model-len", 64) == 0
    assert read_records(output) == [older, *records[1:]]


def test_unaffected_replies_resume_with_any_context_that_holds_them(
    tiny_model, short_context, tmp_path, capsys
):
    source = write_lines(tmp_path / "in", UNAFFECTED)
    output = write_lines(tmp_path / "out", short_context[1][-len(UNAFFECTED) :])
    assert run_batch(tiny_model, source, output, "--max-model-len", 29) == 1
    assert "needs a context of 30 tokens" in capsys.readouterr().err
    assert run_batch(tiny_model, source, output, "--max-model-len", 30) == 0


def findings(capsys, path, *target):
    main(["verify", "--json", *map(str, (path, *target))])
    verdicts = map(json.loads, capsys.readouterr().out.splitlines())
    return {each["custom_id"]: each["detail"] or each["finding"] for each in verdicts}


def test_verify_replays_with_the_recorded_context(short_context, tiny_mesh, tmp_path, capsys):
    _, records = short_context
    false = records[0] | {"custom_id": "false", "max_model_len": 65}
    unstated = records[0] | {"custom_id": "unstated", "max_model_len": None}
    path = write_lines(tmp_path / "out", [*records, false, unstated])
    found = findings(capsys, path, "--url", tiny_mesh.url)
    assert "is missing; the model goes on" in found.pop("false")
    for name in ("unequal prompts", "unstated"):
        assert found.pop(name) == "it needs a --max-model-len of 64, and this model has 2048"
    assert set(found.values()) == {"confirmed"}


def test_verify_with_too_short_a_context_calls_nothing_false(
    tiny_model, short_context, tmp_path, capsys
):
    path = write_lines(tmp_path / "out", short_context[1])
    found = findings(capsys, path, "--model", tiny_model, *LIGHT, "--max-model-len", 29)
    assert found["chat"] == "it needs a --max-model-len of 64, and this model has 29"
    assert found["ended"] == "it needs a --max-model-len of 30 or more, and this model has 29"


def slurm(task, tasks):
    values = {"ID": task, "COUNT": len(tasks), "MIN": tasks[0], "MAX": tasks[-1]}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


@pytest.fixture(scope="module")
def whole_run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("array")
    lines = sampled_lines(16, max_tokens=2)
    lines[4] = "not json"
    assert run_batch(tiny_model, write_lines(folder / "in", lines), folder / "out") == 0
    return folder / "in", (folder / "out").read_text().splitlines()


@pytest.mark.parametrize(
    ("task", "tasks", "name", "lengths", "evidence"),
    [
        (2, range(2, 3), "{shard}.jsonl", [3, 3, 3, 3], "1.jsonl is not shard 1 of 1"),
        (2, range(2, 3), "{shard}.jsonl", [0, 0, 0, 0], "1.jsonl is not shard 1 of 1"),
        (2, range(2, 3), "2.jsonl", [3, 3, 1, 3], "2.jsonl skips line 1, which is in shard 0/1"),
        (2, range(2, 4), "{shard}.jsonl", [3, 3, 3, 3], "1.jsonl is not shard 1 of 2"),
        (1, range(2), "{shard}.jsonl", [3], "0.jsonl is not shard 0 of 2"),
        (5, range(8), "{shard}.jsonl", [3, 3, 3, 3], "3.jsonl is not shard 3 of 8"),
    ],
    ids=["one task", "no record yet", "named by task", "half", "half, none started", "larger"],
)
def test_array_of_another_size_stops(whole_run, tmp_path, task, tasks, name, lengths, evidence):
    source, records = whole_run
    for number, length in enumerate(lengths):
        write_lines(tmp_path / f"{number}.jsonl", records[number::4][:length])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, errors = outcome(start("./no-model", source, tmp_path / name, **slurm(task, tasks)))
    assert status == 1
    assert f"divided another way before: {tmp_path}/{evidence}" in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_array_of_the_same_size_resumes_past_its_failed_line(
    tiny_model, whole_run, tmp_path, monkeypatch, capsys
):
    source, records = whole_run
    for number in range(4):
        write_lines(tmp_path / f"{number}.jsonl", records[number::4][:3])
    write_lines(tmp_path / "2024.jsonl", [batch_line("from another input")])
    for name, value in slurm(0, range(4)).items():
        monkeypatch.setenv(name, value)
    assert run_batch(tiny_model, source, tmp_path / "{shard}.jsonl") == 0
    assert (tmp_path / "0.jsonl").read_text().splitlines() == records[::4]
    assert "takes shard 0/4" in capsys.readouterr().err
