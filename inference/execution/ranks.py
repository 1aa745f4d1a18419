"""Rank 0's side of the other ranks: starting them, sending commands, noticing when one dies."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

import replique
from replique.errors import Message, Setting, StartupError, UnavailableError
from replique.inference.config import WorkerConfig
from replique.inference.execution.commands import Command, encode

STARTED = b"started\n"

_Result = TypeVar("_Result")


class Followers:
    """Ranks 1 and up, as `python -m` subprocesses, so that a script needs no `__main__` guard.

    Commands go down each one's standard input. It exits when that pipe closes, which also happens
    when this process is killed. Its standard output carries `STARTED`, then any error.
    """

    def __init__(self, config: WorkerConfig, folder: Path) -> None:
        self.failure: Message | None = None
        self._on_failure: Callable[[Exception], None] = lambda error: None
        self._closing = False
        self._failed = threading.Event()
        self._scratch = tempfile.TemporaryDirectory(prefix="replique-ranks-")
        self.rendezvous = Path(self._scratch.name) / "rendezvous"

        method = "mtp" if config.proposer == "mtp" else "auto"  # A draft model is rank 0's alone.
        settings = json.dumps(
            asdict(config) | {"model": str(folder), "spec_method": method, "spec_model": None}
        )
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
                raise StartupError(_exit_message(rank, process, line))
        for rank, process in enumerate(self._processes, 1):
            threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()

    def on_failure(self, callback: Callable[[Exception], None]) -> None:
        """Replace the callback for a rank's death. It is called at once if one has died."""
        self._on_failure = callback
        if self.failure:
            callback(UnavailableError(str(self.failure)))

    def unless_one_dies(self, rendezvous: Callable[[], _Result]) -> _Result:
        """Run a rendezvous, which cannot tell a dead rank from a slow one."""
        future: Future[_Result] = Future()

        def run() -> None:
            try:
                future.set_result(rendezvous())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="replique-rendezvous", daemon=True).start()
        while not wait([future], timeout=0.1).done:
            if self.failure:
                raise StartupError(self.failure)
        return future.result()

    def send(self, command: Command) -> None:
        data = encode(command)
        for process in self._processes:
            assert process.stdin
            process.stdin.write(data)
            process.stdin.flush()

    def cause_of_failure(self) -> Message | None:
        """Why a collective broke, if it was a rank's death. That may be noticed a moment later."""
        self._failed.wait(1)
        return self.failure

    def kill(self) -> None:
        self._closing = True
        for process in self._processes:
            process.kill()  # They hold nothing worth saving, and may be stuck in a collective.
            process.wait()
            assert process.stdin
            with suppress(OSError):
                process.stdin.close()

    def remove_rendezvous(self) -> None:
        """Only once the group is closed, since its store uses the file until then."""
        self._scratch.cleanup()

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        with process.stdout:
            message = _exit_message(rank, process, process.stdout.read())
        if not self._closing and self.failure is None:
            self.failure = message
            self._failed.set()
            self._on_failure(UnavailableError(str(message)))


def _exit_message(rank: int, process: "subprocess.Popen[bytes]", output: bytes) -> Message:
    status = process.wait()
    try:
        cause = [Setting(*part) if isinstance(part, list) else part for part in json.loads(output)]
    except ValueError:  # It was killed before it could say.
        cause = [f"it exited with status {status}."]
    return Message(f"Tensor-parallel rank {rank} stopped: ", *cause)
