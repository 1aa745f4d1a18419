"""Rank 0's hold on the other ranks: starting them, feeding them batches, noticing their death."""

import json
import os
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

import replique
from replique.errors import StartupError, UnavailableError
from replique.inference.config import WorkerConfig
from replique.inference.execution.batch import Batch

FRAME_HEADER = struct.Struct("<I")
STARTED = b"started\n"

_Result = TypeVar("_Result")


class Followers:
    """Ranks 1 and up, as `python -m` subprocesses, so that a script needs no `__main__` guard.

    Batches go down each one's standard input. It exits when that pipe closes, which also happens
    when this process is killed. Its standard output carries `STARTED`, then its last words.
    """

    def __init__(self, config: WorkerConfig, folder: Path) -> None:
        self.failure: str | None = None
        self._on_failure: Callable[[Exception], None] = lambda error: None
        self._closing = False
        self._failed = threading.Event()
        self._scratch = tempfile.TemporaryDirectory(prefix="replique-ranks-")
        self.rendezvous = Path(self._scratch.name) / "rendezvous"

        settings = json.dumps(asdict(replace(config, model=str(folder))))
        # The caller may have found this package or its libraries through paths only it knows.
        home = str(Path(replique.__file__).parents[1])
        search_path = [*map(str, sys.path), home]
        command = [sys.executable, "-P", "-m", "replique.inference.execution.follower"]
        self._processes = [
            subprocess.Popen(
                [*command, settings, str(self.rendezvous), str(rank)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search_path))},
            )
            for rank in range(1, config.tp_size)
        ]

    def await_start(self) -> None:
        """Return once every rank is about to join the group, and watch them from then on."""
        for rank, process in enumerate(self._processes, 1):
            assert process.stdout
            if (line := process.stdout.readline()) != STARTED:
                raise StartupError(_obituary(rank, process, line))
        for rank, process in enumerate(self._processes, 1):
            threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()

    def on_failure(self, callback: Callable[[Exception], None]) -> None:
        """Call this one, in place of any other, when a rank dies or if one already has."""
        self._on_failure = callback
        if self.failure:
            callback(UnavailableError(self.failure))

    def unless_one_dies(self, meet: Callable[[], _Result]) -> _Result:
        """Run a rendezvous, which cannot tell a dead rank from a slow one."""
        meeting: Future[_Result] = Future()

        def attend() -> None:
            try:
                meeting.set_result(meet())
            except Exception as error:
                meeting.set_exception(error)

        threading.Thread(target=attend, name="replique-rendezvous", daemon=True).start()
        while not wait([meeting], timeout=0.1).done:
            if self.failure:
                raise StartupError(self.failure)
        return meeting.result()

    def send(self, batch: Batch) -> None:
        data = batch.to_bytes()
        for process in self._processes:
            assert process.stdin
            process.stdin.write(FRAME_HEADER.pack(len(data)) + data)
            process.stdin.flush()

    def explain(self) -> str | None:
        """Why a collective broke, if it was a rank's death. The news may lag a moment behind."""
        self._failed.wait(1)
        return self.failure

    def close(self) -> None:
        self._closing = True
        for process in self._processes:
            process.kill()  # They hold nothing worth saving, and may be stuck in a collective.
            process.wait()
            assert process.stdin
            with suppress(OSError):
                process.stdin.close()
        self._scratch.cleanup()

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        with process.stdout:
            obituary = _obituary(rank, process, process.stdout.read())
        if not self._closing and self.failure is None:
            self.failure = obituary
            self._failed.set()
            self._on_failure(UnavailableError(obituary))


def _obituary(rank: int, process: "subprocess.Popen[bytes]", last_words: bytes) -> str:
    status = process.wait()
    cause = last_words.decode(errors="replace").strip() or f"it exited with status {status}."
    return f"Tensor-parallel rank {rank} stopped: {cause}"
