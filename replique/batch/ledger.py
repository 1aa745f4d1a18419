"""An index of one shard's input lines, and of which ones the output already answers."""

import hashlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replique.batch.context import deciding_context, shortest_context
from replique.batch.lines import Json, Line, read_lines
from replique.batch.records import Request, digest
from replique.batch.results import ResultsFile
from replique.batch.shard import Shard
from replique.errors import RequestError, StartupError
from replique.frontend import Chat, Options

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE names (custom_id BLOB PRIMARY KEY, number INTEGER, position INTEGER) WITHOUT ROWID;
    CREATE TABLE lines (number INTEGER PRIMARY KEY, text BLOB);
    CREATE TABLE answered (number INTEGER PRIMARY KEY);
    CREATE TABLE failed (number INTEGER PRIMARY KEY);
    CREATE TABLE errors (digest BLOB PRIMARY KEY) WITHOUT ROWID;
"""
_BODY_FIELDS = {
    *Options.model_fields,
    *Chat.model_fields,
    "max_completion_tokens",
    "logprobs",
    "lora_path",
}


@dataclass(frozen=True, slots=True)
class Job:
    number: int
    custom_id: Any
    request: Request | RequestError
    """The request with its seed filled in, or the error in the line."""


class Ledger:
    """Kept in a temporary SQLite file, so that memory does not grow with the input.

    The shard's lines are copied into it, so a change to the input cannot disturb a running job.
    """

    def __init__(self, shard: Shard, seed: int) -> None:
        self._shard = shard
        self._seed = seed
        self._database = sqlite3.connect("")
        self._database.executescript(_TABLES)
        self.total = 0
        self.answered = 0
        self.fingerprints: set[tuple[tuple[str | None, str | None], str]] = set()
        """Of the replies in the output, each beside its request's `model_choice`."""
        self.contexts: set[int] = set()
        """The context lengths that decided replies in the output."""
        self.shortest_context = 0
        """In which all of those replies fit."""

    def read_input(self, path: Path) -> None:
        run = self._database.execute
        for position, line in enumerate(read_lines(path)):
            try:
                key = _key(_custom_id(line.parse()))
                run("INSERT OR IGNORE INTO names VALUES (?, ?, ?)", (key, line.number, position))
            except RequestError:
                pass  # The shard that takes the line reports it.
            if self._shard.takes(position):
                run("INSERT INTO lines VALUES (?, ?)", (line.number, _bytes(line.text)))
                self.total += 1

    def read_results(self, results: ResultsFile) -> None:
        """Refuse an output that answers anything other than this shard's requests."""
        run = self._database.execute
        for line, value, record in results.read():
            if record is None:
                self._add_error(line, value)
                continue
            row = run(
                "SELECT number, text FROM names JOIN lines USING (number) WHERE custom_id = ?",
                (_key(record.custom_id),),
            ).fetchone()
            result = f"{results.path} has a result for custom_id {record.custom_id!r}"
            way_out = "Results are never overwritten or mixed, so choose another output."
            if row is None:
                where = (
                    f"shard {self._shard} of the input" if self._shard.total > 1 else "the input"
                )
                raise StartupError(f"{result}, which is not in {where}. {way_out}")
            request = self._job(*row).request
            if not isinstance(request, Request) or request.digest() != record.request.digest():
                raise StartupError(f"{result}, but line {row[0]} or --seed has changed. {way_out}")
            self.answered += run("INSERT OR IGNORE INTO answered VALUES (?)", row[:1]).rowcount
            self.fingerprints.add((record.request.model_choice, str(record.fingerprint)))
            self.contexts.update(filter(None, [deciding_context(record)]))
            self.shortest_context = max(self.shortest_context, shortest_context(record))

    def first_skipped_line(self) -> int | None:
        """A line with no record before one that has a reply. A run of this shard leaves none."""
        (number,) = self._database.execute(
            "SELECT min(number) FROM lines WHERE number NOT IN answered AND number NOT IN failed "
            "AND number < (SELECT max(number) FROM answered)"
        ).fetchone()
        return number

    def position_of(self, custom_id: Any) -> int | None:
        """A request's place among the input's lines that are not blank, counting from 0."""
        query = "SELECT position FROM names WHERE custom_id = ?"
        row = self._database.execute(query, (_key(custom_id),)).fetchone()
        return row and row[0]

    def jobs(self) -> Iterator[Job]:
        """The lines without an answer. Those that failed before are tried again."""
        for row in self._database.execute(
            "SELECT number, text FROM lines WHERE number NOT IN answered ORDER BY number"
        ):
            yield self._job(*row)

    def has_error(self, line: bytes) -> bool:
        """Whether the output already holds this error record."""
        found = self._database.execute("SELECT 1 FROM errors WHERE digest = ?", (digest(line),))
        return found.fetchone() is not None

    def close(self) -> None:
        self._database.close()

    def _add_error(self, line: bytes, value: Json) -> None:
        run, error = self._database.execute, value.get("error")
        run("INSERT OR IGNORE INTO errors VALUES (?)", (digest(line),))
        # By number and by name, since the line may have been edited or moved since.
        if isinstance(error, dict) and type(error.get("line")) is int and error["line"] < 2**63:
            run("INSERT OR IGNORE INTO failed VALUES (?)", (error["line"],))
        query = "INSERT OR IGNORE INTO failed SELECT number FROM names WHERE custom_id = ?"
        run(query, (_key(value.get("custom_id")),))

    def _job(self, number: int, text: bytes) -> Job:
        custom_id = None
        try:
            value = Line(number, text.decode(errors="surrogatepass")).parse()
            custom_id = _custom_id(value)
            (first,) = self._database.execute(
                "SELECT number FROM names WHERE custom_id = ?", (_key(custom_id),)
            ).fetchone()
            if first != number:
                raise RequestError("custom_id", f"is already used on line {first}")
            if str(method := value.get("method") or "POST").strip().upper() != "POST":
                raise RequestError("method", f"must be POST, got {method!r:.40}")
            request = Request.read(value).with_seed(derive_seed(self._seed, custom_id))
            if misplaced := value.keys() & _BODY_FIELDS:
                raise RequestError(min(misplaced), "would have no effect here; move it into body")
        except RequestError as error:
            return Job(number, custom_id, error)
        return Job(number, custom_id, request)


def derive_seed(seed: int, custom_id: str | int) -> int:
    """53 bits, which any JSON reader keeps exact. Changing this would change users' results."""
    return int.from_bytes(hashlib.sha256(b"%d:%b" % (seed, _key(custom_id))).digest()[:8]) >> 11


def _custom_id(value: Json) -> str | int:
    custom_id = value.get("custom_id")
    if type(custom_id) not in (str, int) or custom_id == "":
        raise RequestError("custom_id", "is required, and must be a string that names the request")
    return value["custom_id"]


def _key(custom_id: Any) -> bytes:
    return _bytes(str(custom_id))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
