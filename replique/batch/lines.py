"""Reading JSON Lines, however an editor or a shell has saved them."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from replique.errors import RequestError, StartupError

Json = dict[str, Any]

MAX_LINE_CHARACTERS = 2**28
_UNDECODABLE = "\udcff"
"""Replaces bytes that cannot be decoded. It is a lone surrogate, so no valid text has it."""
_PADDING = " \t\n\ufeff\x1a"  # Concatenated files have inner BOMs; DOS files end in Ctrl-Z.
_NOT_TEXT = {
    b"\x1f\x8b": "is compressed; unpack it first, as in <(zcat FILE)",
    b"\x28\xb5\x2f\xfd": "is compressed; unpack it first, as in <(zstdcat FILE)",
    b"PK\x03\x04": "is a zip archive or a spreadsheet; save it as JSON Lines",
    b"PAR1": "is a Parquet file; save it as JSON Lines",
}


class Line(NamedTuple):
    number: int
    """From 1, counting blank lines."""
    text: str

    def parse(self) -> Json:
        if len(self.text) >= MAX_LINE_CHARACTERS:
            raise RequestError("", f"it has {MAX_LINE_CHARACTERS} characters or more; split it")
        if _UNDECODABLE in self.text:
            raise RequestError("", "it has bytes that are not UTF-8; save the file as UTF-8")
        try:
            value = json.loads(self.text)
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at').lower()} at column {error.pos + 1}"
            raise RequestError(
                "", f"it is not valid JSON ({problem}); write one object on each line"
            ) from None
        except (ValueError, RecursionError):
            raise RequestError("", "it is nested too deeply, or has too long a number") from None
        if not isinstance(value, dict):
            raise RequestError("", "it is not a JSON object; write one object on each line")
        return value


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank. The file is read once, so it may be a pipe."""
    codecs.register_error(__name__, _mark_undecodable)
    try:
        with path.open("rb") as file:
            head = file.peek(4)[:4]
            for magic, problem in _NOT_TEXT.items():
                if head.startswith(magic):
                    raise StartupError(f"{path} {problem}.")
            with io.TextIOWrapper(file, json.detect_encoding(head), errors=__name__) as text:
                for line in _numbered(text):
                    if line == (1, "["):
                        raise StartupError(f"{path} is one JSON array; split it with jq -c '.[]'.")
                    yield line
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from error


def _numbered(text: io.TextIOWrapper) -> Iterator[Line]:
    number = 0
    while line := text.readline(MAX_LINE_CHARACTERS):
        number, rest = number + 1, line
        while rest and not rest.endswith("\n"):
            rest = text.readline(MAX_LINE_CHARACTERS)
        if len(line) < MAX_LINE_CHARACTERS:
            line = line.strip(_PADDING).strip()
        if line:
            yield Line(number, line)


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return _UNDECODABLE, error.end
