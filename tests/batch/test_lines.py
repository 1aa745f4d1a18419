import gzip
import json
import os
from pathlib import Path

import pytest

from replique.batch import lines
from replique.batch.lines import Line, read_lines
from replique.errors import RequestError, StartupError

VALUES = [{"text": "Grüße 👋"}, {"text": "one\u2028line\x85still"}, {"text": "上"}]
CLEAN = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES)


def read(tmp_path, data):
    (tmp_path / "in.jsonl").write_bytes(data)
    return list(read_lines(tmp_path / "in.jsonl"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\t\n", "\n\ufeff"])
def test_saved_forms_read_as_the_clean_file(tmp_path, encoding, mark, newline):
    text = mark + CLEAN.replace("\n", newline)
    for form in (text, text.rstrip(), text + "\x1a", mark + newline + CLEAN):
        assert [line.parse() for line in read(tmp_path, form.encode(encoding))] == VALUES


def test_lines_are_numbered_as_an_editor_does(tmp_path):
    assert [line.number for line in read(tmp_path, b"\r\n{}\r\n\r\n\r\n{}")] == [2, 5]


def test_bytes_of_another_encoding_spoil_only_their_line(tmp_path):
    bad, good = read(tmp_path, '{"a": "Köln"}\n{"a": 1}\n'.encode("cp1252"))
    with pytest.raises(RequestError, match="save the file as UTF-8"):
        bad.parse()
    assert good.parse() == {"a": 1}


def test_overlong_line_is_not_held_whole_and_spoils_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 16)
    long, short = read(tmp_path, b'{"a": "%b"}\n{}\n' % (b"x" * 100))
    assert len(long.text) == 16
    with pytest.raises(RequestError, match="16 characters or more"):
        long.parse()
    assert short == Line(2, "{}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{'a': 1}", "not valid JSON .* at column 2"),
        ("{}{}", "one object on each line"),
        ("[{}]", "not a JSON object"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_line_says_what_is_wrong(text, message):
    with pytest.raises(RequestError, match=message):
        Line(1, text).parse()


def test_unreadable_files_are_refused_whole(tmp_path):
    with pytest.raises(StartupError, match="is compressed"):
        read(tmp_path, gzip.compress(b"{}\n"))
    with pytest.raises(StartupError, match="is one JSON array"):
        read(tmp_path, json.dumps(VALUES, indent=2).encode())
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(StartupError, match="cannot be read"):
            list(read_lines(path))


def test_pipe_is_read():
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        os.write(writer, CLEAN.encode("utf-16"))
        os.close(writer)
        assert [line.parse() for line in read_lines(Path(f"/dev/fd/{reader}"))] == VALUES
