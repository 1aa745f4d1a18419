"""Runs services as child processes. If one exits, the others are stopped."""

import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Self

from replique.cli.service import READY
from replique.errors import RepliqueError

_TICK_SECONDS = 0.1
_EXIT_SECONDS = 8.0


@dataclass(slots=True)
class _Child:
    name: str
    process: subprocess.Popen[bytes]
    control: socket.socket
    """The child sends `READY` or an error on it, and kills itself once we close it."""
    received: bytes = b""

    @property
    def ready(self) -> bool:
        return self.received.startswith(f"{READY}\n".encode())

    @property
    def error(self) -> str:
        text = self.received.decode(errors="replace").removeprefix(f"{READY}\n")
        return text.strip() if text.endswith("\n") else ""


class Supervisor:
    def __init__(self, drain_timeout: float) -> None:
        self._drain_timeout = drain_timeout
        self._children: list[_Child] = []
        self._selector = selectors.DefaultSelector()
        self._signals: list[int] = []

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda number, _: self._signals.append(number))
        return self

    def __exit__(self, *exception: object) -> None:
        """Stop the children in reverse order, so each drains while the ones it calls still run."""
        serving = all(child.ready and child.process.poll() is None for child in self._children)
        drain = serving and self._signals == [signal.SIGTERM]
        for _, alike in groupby(reversed(self._children), attrgetter("name")):
            self._stop(list(alike), drain)

    def start(
        self,
        name: str,
        words: Sequence[str],
        listener: socket.socket,
        variables: Mapping[str, str],
        files: Sequence[int] = (),
    ) -> None:
        """Start `replique NAME`, and hand `listener` over to it. It inherits `files` too."""
        ours, theirs = socket.socketpair()
        descriptors = listener.fileno(), theirs.fileno()
        supervision = [f"--listen-fd={descriptors[0]}", f"--control-fd={descriptors[1]}"]
        with listener, theirs:
            process = subprocess.Popen(
                # -P keeps the working folder off the child's import path.
                [sys.executable, "-P", "-m", "replique", name, *words, *supervision],
                env={**os.environ, **variables, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=(*descriptors, *files),
                start_new_session=True,  # Ctrl-C then reaches only us, and we stop them in order.
            )
        child = _Child(name, process, ours)
        self._children.append(child)
        self._selector.register(ours, selectors.EVENT_READ, child)

    def watch(self, on_ready: Callable[[], None]) -> None:
        """Return on a signal, or raise if a child fails."""
        announced = False
        while not self._signals:
            for key, _ in self._selector.select(_TICK_SECONDS):
                self._read_from(key.data)
            if not announced and all(child.ready for child in self._children):
                announced = True
                on_ready()

    def _stop(self, children: list[_Child], drain: bool) -> None:
        for child in children:
            if child.ready:
                child.process.send_signal(signal.SIGTERM if drain else signal.SIGINT)
        for child in children:
            if child.ready:
                self._wait(child, _EXIT_SECONDS + (self._drain_timeout if drain else 0))
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.process.pid, signal.SIGKILL)
            child.process.wait()
            child.control.close()

    def _read_from(self, child: _Child) -> None:
        data = child.control.recv(65536)
        child.received += data
        if child.error:
            raise RepliqueError(child.error)
        # A job scheduler signals every process at once, so a clean exit counts as our SIGTERM.
        if not data and child.process.wait() != 0 and not self._signals:
            raise RepliqueError(
                f"The {child.name} process {_describe_exit(child.process.returncode)}."
            )
        if not data:
            self._selector.unregister(child.control)
            self._signals += [] if self._signals else [signal.SIGTERM]

    def _wait(self, child: _Child, timeout: float) -> None:
        for _ in range(int(timeout / _TICK_SECONDS)):
            if len(self._signals) > 1:  # A second signal ends the wait.
                return
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(_TICK_SECONDS)
                return


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    if status < 0:
        return f"died of {signal.Signals(-status).name}"
    return f"exited with status {status}; its log is above"
