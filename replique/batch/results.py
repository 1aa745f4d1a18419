"""The output file. It only ever grows by whole records, from one process at a time."""

import fcntl
import json
import logging
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from replique.batch.lines import Json, Line
from replique.batch.records import RECORD_START, Record
from replique.errors import RequestError, StartupError

_SYNC_SECONDS = 10
_ONE_WRITER = "give each job its own output, as in out-{shard}.jsonl"

logger = logging.getLogger(__name__)


class ResultsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reporting("opened"):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            self._lock()
        except StartupError:
            os.close(self._descriptor)
            raise
        self._size = self._intact_size = os.fstat(self._descriptor).st_size
        self._lacks_newline = False
        self._synced = time.monotonic()

    def read(self) -> Iterator[tuple[bytes, Json, Record | None]]:
        """Each line, its JSON and its record, or None for an error's. Read all before appending."""
        with self._reporting("read"), open(self._descriptor, "rb", closefd=False) as file:
            for number, line in enumerate(file, 1):
                if _is_truncated(line):
                    self._intact_size -= len(line)
                    continue
                self._lacks_newline = not line.endswith(b"\n")
                if line.strip():
                    yield line.strip() + b"\n", *self._read_record(number, line)

    def repair(self) -> None:
        """Drop the part of a record that a kill left behind."""
        self._check_unchanged()
        if self._intact_size < self._size:
            with self._reporting("written"):
                os.ftruncate(self._descriptor, self._intact_size)
            self._size = self._intact_size
        if self._lacks_newline:
            self.append(b"\n")

    def append(self, data: bytes) -> None:
        self._check_unchanged()
        with self._reporting("written"):
            while data:
                written = os.write(self._descriptor, data)
                self._size, data = self._size + written, data[written:]
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        """Once this returns, the records are on the disk and under the output's name."""
        with self._reporting("written"):
            os.fsync(self._descriptor)
        self._check_unchanged()
        self._synced = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)

    def _read_record(self, number: int, line: bytes) -> tuple[Json, Record | None]:
        try:
            value = Line(number, line.decode("utf-8-sig", "replace")).parse()
            if "version" not in value:
                raise RequestError("", "it was not written by `replique batch`")
            return value, Record.read(value)
        except RequestError as error:
            raise StartupError(
                f"Line {number} of {self.path} is not a batch result ({error}). Nothing is "
                "overwritten, so choose another output or remove the line."
            ) from None

    def _lock(self) -> None:
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise StartupError(f"{self.path} is not a plain file, which resuming needs.")
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another process is writing {self.path}; {_ONE_WRITER}.") from None
        except OSError as error:
            logger.warning(f"{self.path} cannot be locked ({error.strerror}); {_ONE_WRITER}.")

    def _check_unchanged(self) -> None:
        with self._reporting("written"):
            ours = os.fstat(self._descriptor)
            try:
                is_ours = os.path.samestat(ours, self.path.stat())
            except (FileNotFoundError, NotADirectoryError):
                is_ours = False
        if not is_ours:
            raise StartupError(
                f"{self.path} was replaced, moved or removed during the run, perhaps by an editor "
                "or a sync tool, so new records would be lost. Run the command again to resume."
            )
        # On some cluster file systems a lock holds only within one node.
        if ours.st_size != self._size:
            raise StartupError(
                f"Another process has changed {self.path}. If that was an editor or a sync tool, "
                f"run the command again to resume. Otherwise {_ONE_WRITER}."
            )

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(f"{self.path} cannot be {action}: {error.strerror}.") from error


def _is_truncated(line: bytes) -> bool:
    if line.endswith(b"\n"):
        return False
    with suppress(ValueError):
        json.loads(line)
        return False
    written = line.rstrip(b"\0")  # After a power cut, a file may end in zeros.
    return RECORD_START.startswith(written[: len(RECORD_START)])
