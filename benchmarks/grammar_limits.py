"""The most CPU time and memory that it takes to accept or refuse a constraint.

python benchmarks/grammar_limits.py TOKENIZER [--only TEXT]

Each family of costly constraints is tried at growing sizes, until it is past `source_bytes` or
has been refused or relaxed three times. A trial is a compilation and the first mask, in a process
of its own. `stretch` is the most CPU time between two checkpoints.
It exits 1 if a trial takes more than 1 s or 200 MB.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.costly_constraints import FAMILIES
from replique import GrammarCompiler, GrammarError
from replique.core.constraints import GrammarSpec
from replique.grammar_service.compiler.schema.relaxer import TOO_COSTLY
from replique.grammar_service.compiler.work import checkpoint_hook
from replique.grammar_service.garbage import collect_in_short_pauses
from replique.grammar_service.stats import Stats
from replique.grammar_service.warmup import prime, warm_up

SIZES = (8, 25, 80, 250, 800, 2500, 8000, 25_000, 80_000, 200_000, 500_000)
MAX_SECONDS, MAX_MEGABYTES = 1.0, 200
GIVE_UP_SECONDS = 5


class Trial(NamedTuple):
    seconds: float
    stretch: float
    megabytes: float
    size: int
    refusal: str
    is_past_limit: bool = True


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def run_trial(compiler: GrammarCompiler, family: str, size: int, results: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (GIVE_UP_SECONDS, GIVE_UP_SECONDS))
    spec, refusal = GrammarSpec(FAMILIES[family](size)), ""
    before, marks = peak_megabytes(), [time.process_time()]
    try:
        with checkpoint_hook(lambda: marks.append(time.process_time())):
            (matcher := compiler.compile(spec)).mask()
        is_past_limit = any(TOO_COSTLY in warning for warning in matcher.grammar.warnings)
    except GrammarError as error:
        refusal, is_past_limit = error.reason[-60:], "grammar limit" in error.reason
    marks.append(time.process_time())
    stretch = max(map(float.__sub__, marks[1:], marks))
    results.send(
        Trial(
            marks[-1] - marks[0], stretch, peak_megabytes() - before, size, refusal, is_past_limit
        )
    )


def trials(compiler: GrammarCompiler, family: str) -> Iterator[Trial]:
    context, refusals = multiprocessing.get_context("fork"), 0
    for size in SIZES:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=run_trial, args=(compiler, family, size, sender))
        child.start()
        child.join()
        if child.exitcode:
            yield Trial(GIVE_UP_SECONDS, 0, 0, size, f"the process ended with {child.exitcode}")
            return
        yield (trial := receiver.recv())
        refusals += trial.is_past_limit
        if refusals == 3 or "source_bytes" in trial.refusal:
            return


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of families' names")
    arguments = parser.parse_args()
    compiler = GrammarCompiler.from_tokenizer(arguments.tokenizer)
    warm_up()
    prime(compiler)
    collect_in_short_pauses(Stats())

    print(f"{'family':48}{'CPU s':>7}{'stretch':>9}{'MB':>5}  slowest at")
    rows = []
    for family in FAMILIES:
        if any(part in family for part in arguments.only):
            found = list(trials(compiler, family))
            rows.append([max(trial[column] for trial in found) for column in range(3)])
            slowest = max(found)
            outcome = slowest.refusal.rpartition("grammar limit ")[2] or "accepted"
            print(_row(family, *rows[-1]), f" n={slowest.size}: {outcome}", flush=True)
    seconds, stretch, megabytes = map(max, zip(*rows, strict=True))
    print(_row("worst", seconds, stretch, megabytes))
    return int(seconds > MAX_SECONDS or megabytes > MAX_MEGABYTES)


def _row(name: str, seconds: float, stretch: float, megabytes: float) -> str:
    return f"{name:48}{seconds:7.2f}{stretch:9.3f}{megabytes:5.0f}"


if __name__ == "__main__":
    sys.exit(main())
