"""Real grammar pods, and a stand-in worker to load them with, for the pod benchmarks."""

import argparse
import contextlib
import functools
import json
import logging
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from replique.core.constraints import GrammarSpec, JsonSchema
from replique.core.vocabulary import Vocabulary
from replique.inference.masks.remote import RemoteMasks
from replique.inference.masks.source import SessionMasks

_WORDS = (
    *("account", "address", "amount", "author", "balance", "category", "city"),
    *("code", "colour", "comment", "country", "currency", "date", "email"),
    *("group", "height", "identifier", "label", "language", "level", "message"),
    *("name", "owner", "phone", "price", "quantity", "rating", "region"),
    *("score", "source", "status", "summary", "tags", "title", "total"),
)


class Pod(NamedTuple):
    address: str
    pid: int

    def is_running(self) -> bool:
        return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE


def cpu_seconds(pid: int | None) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tokenizer", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument(
        "--cases", type=Path, help='a file of {"schema": ...} lines; default: generated schemas'
    )
    parser.add_argument("--json", type=Path, help="write the figures here too")


def report(figures: dict[str, Any], destination: Path | None) -> None:
    print(json.dumps(figures, indent=2))
    if destination:
        destination.write_text(json.dumps(figures))


def load_schemas(cases: Path | None) -> list[Any]:
    if cases is None:
        return [_random_object(random.Random(seed), depth=2) for seed in range(300)]
    records = (json.loads(line) for line in cases.read_text().split("\n") if line.strip())
    return [record["schema"] for record in records if "schema" in record]


def as_served(schema: Any) -> GrammarSpec:
    """With the options that the gateway uses by default."""
    return GrammarSpec(JsonSchema(json.dumps(schema), listed_keys_only=True, plain_integers=True))


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def start_pods(count: int, *flags: str) -> Iterator[list[Pod]]:
    with contextlib.ExitStack() as stack:
        pods = []
        for _ in range(count):
            address = free_address()
            command = ["-m", "replique", "grammar", f"--listen={address}", "--log-level=warning"]
            process = subprocess.Popen(
                [sys.executable, *command, *flags], cwd=Path(__file__).parents[1]
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            pods.append(Pod(address, process.pid))
        yield pods


class Client:
    """A worker's `RemoteMasks`, with random picks in place of a model."""

    def __init__(self, vocabulary: Vocabulary, pods: Sequence[Pod]) -> None:
        logging.disable(logging.WARNING)  # A pod that is still starting is no news.
        addresses = [pod.address for pod in pods]
        self.source = RemoteMasks(vocabulary, 4096, lambda: None, addresses=addresses)
        self.refusals = 0
        self._table: dict[int, NDArray[np.int32]] = {}
        self._ends = vocabulary.eos_token_ids
        self._sessions = 0
        self._tokens = vocabulary.tokens
        deadline = time.monotonic() + 300
        while len(self.source.pods.usable()) < len(pods):
            if time.monotonic() > deadline or not all(pod.is_running() for pod in pods):
                raise SystemExit(f"A pod did not start: {self.source.pods.last_error}")
            time.sleep(0.05)

    @functools.cached_property
    def _closers(self) -> NDArray[np.int32]:
        marks = re.compile(rb'[",\]}]')
        closers = [bool(marks.search(token)) for token in self._tokens]
        closers += [False] * (-len(closers) % 32)
        return np.packbits(closers, bitorder="little").view(np.int32)

    def open(self, spec: GrammarSpec) -> int:
        self._sessions += 1
        self.source.open(self._sessions, spec, ())
        return self._sessions

    def exchange(self) -> tuple[list[SessionMasks], list[int]]:
        """Send the calls so far, and wait for some answers and refusals."""
        self.source.flush()
        update = self.source.poll(1)
        self._table |= update.writes
        self.refusals += len(update.failed)
        for _, error in update.failed:
            if not isinstance(error, ValueError):
                raise error
        return update.ready, [session for session, _ in update.failed]

    def pick(self, masks: SessionMasks, rng: random.Random) -> int | None:
        """An allowed token, or None for an end token. Now and then it prefers to close a value."""
        words = self._table[masks.rows[0]]
        if rng.random() < 0.25 and (closing := words & self._closers).any():
            words = closing
        index = int(rng.choice((words != 0).nonzero()[0].data))
        word = int(words[index])
        token = 32 * index + rng.choice([bit for bit in range(32) if word >> bit & 1])
        return None if token in self._ends else token

    def walk(self, specs: Sequence[GrammarSpec], length: int, seed: int = 0) -> list[list[int]]:
        """Take up to `length` tokens under each spec, all at once."""
        walks: dict[int, list[int]] = {self.open(spec): [] for spec in specs}
        pickers = {session: random.Random(f"{seed} {index}") for index, session in enumerate(walks)}
        while pickers:
            answers, refused = self.exchange()
            for session in refused:
                del pickers[session]
            for masks in answers:
                tokens = walks[masks.session]
                token = self.pick(masks, pickers[masks.session])
                if token is None or len(tokens) == length:
                    self.source.close(masks.session)
                    del pickers[masks.session]
                else:
                    tokens.append(token)
                    self.source.advance(masks.session, (token,))
        self.source.flush()
        return list(walks.values())


def _random_object(rng: random.Random, depth: int) -> dict[str, Any]:
    names = ["_".join(rng.sample(_WORDS, 2)) for _ in range(rng.randint(4, 10))]
    properties = {name: _random_value(rng, depth) for name in names}
    required = [name for name in properties if rng.random() < 0.8]
    return {"type": "object", "properties": properties, "required": required}


def _random_value(rng: random.Random, depth: int) -> dict[str, Any]:
    if depth and rng.random() < 0.15:
        return _random_object(rng, depth - 1)
    if depth and rng.random() < 0.2:
        return {"type": "array", "items": _random_value(rng, depth - 1), "minItems": 2}
    choices: list[dict[str, Any]] = [
        {"type": "string"},
        {"type": "string", "maxLength": rng.randint(8, 80)},
        {"type": "string", "format": rng.choice(["date", "date-time", "uuid", "email"])},
        {"type": "string", "pattern": f"^[A-Z]{{2}}-[0-9]{{{rng.randint(2, 8)}}}$"},
        {"type": "integer", "minimum": 0, "maximum": rng.randint(10, 10_000)},
        {"type": ["number", "null"]},
        {"type": "boolean"},
        {"enum": rng.sample(_WORDS, 5)},
    ]
    return rng.choice(choices)
