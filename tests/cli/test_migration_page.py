"""What the tables of docs/migration.md say of flags, routes and fields is true."""

import re
import shlex

import httpx
import pytest

from tests.support.commands import parser_of
from tests.support.mesh import REPO

PAGE = (REPO / "docs" / "migration.md").read_text()


def first_column(heading):
    """What stands in backticks in the first column of the table after this text."""
    table = re.search(r"\n\|---.*\n((?:\|.*\n)+)", PAGE.partition(heading)[2])[1]
    names = [name for row in table.splitlines() for name in quoted(row.split("|")[1])]
    assert names
    return names


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def test_flags_that_work_are_our_own():
    own = re.findall(r"(?<![\w-])--[a-z-]+", parser_of("serve").format_help())
    assert set(first_column("### Flags that work")) <= set(own)


def test_flags_with_no_effect_say_so(capsys):
    for flag in first_column("### Flags with no effect"):
        parser_of("serve").parse(["m", f"{flag}=1"])
        assert f"{flag} has no effect" in capsys.readouterr().err


def test_refused_flags_say_so(capsys):
    for line in first_column("### Flags that are refused"):
        with pytest.raises(SystemExit):
            parser_of("serve").parse(["m", *shlex.split(line)])
        assert re.search(f"{line.split()[0]} .*is not supported", capsys.readouterr().err)


def test_constraints_that_work_are_enforced(tiny_mesh):
    schema, grammar = {"const": 42}, 'root ::= "4" [2]'
    values = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
        "structured_outputs": {"grammar": 'start: "4" /2/'},
        **dict.fromkeys(["guided_json", "json_schema"], schema),
        **dict.fromkeys(["guided_regex", "regex"], "42"),
        **dict.fromkeys(["guided_grammar", "ebnf"], grammar),
        "guided_choice": ["42"],
    }
    for field in quoted(re.search(r"\| Constraints \|.*", PAGE)[0]):
        body = {"prompt": "Hi", "max_tokens": 3, field: values[field]}
        reply = httpx.post(f"{tiny_mesh.url}/v1/completions", json=body, timeout=120)
        assert reply.json()["choices"][0]["text"] == "42", field


def test_missing_fields_are_refused_by_name(tiny_mesh):
    for field in first_column("A request for something missing"):
        body = {"input": "Hi", "max_output_tokens": 1, field: "x"}
        reply = httpx.post(f"{tiny_mesh.url}/v1/responses", json=body, timeout=120)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


def test_routes_exist_or_answer_404(tiny_mesh):
    def status(route):
        return httpx.post(f"{tiny_mesh.url}{route}", json={}, timeout=120).status_code

    assert 404 not in map(status, quoted(re.search(r"\| Routes \|.*\n.*", PAGE)[0]))
    refused = quoted(re.search(r"over NCCL, such as\s.*", PAGE)[0])
    assert set(map(status, refused)) == {400}
    assert set(map(status, ["/score", "/rerank"])) == {404}
