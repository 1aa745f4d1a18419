"""What the costliest requests cost, apart from the model's own work.

python benchmarks/limits.py [--seed N] [--match REGEX] [--json FILE]

It sends the requests of tests/limits, with their checks and caps: each field of each route and of
the worker's gRPC messages at its limit, alone and multiplied by `n` and by the count of prompts.
The model is tiny, with SmolLM2's tokenizer. A request's cost is the CPU time and the peak memory
of the process that pays most for it. The worst are sent again at a tenth of their size, to show
how the cost grows. It exits 1 if one takes over 1 s or 200 MB, or grows faster than its size.
It needs Linux.
"""

import argparse
import json
import random
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from tests.limits.target import LONG_CONTEXT, SHORT_CONTEXT, Outcome, Target, start_target
from tests.limits.trials import (
    Request,
    Trial,
    body_trials,
    combination_trials,
    control_trials,
    field_trials,
)

MAX_SECONDS, MAX_MEGABYTES = 1, 200
MAX_GROWTH = 12.5
"""A cost that is in proportion to the size measures 10, give or take a quarter."""

Row = tuple[Request, Outcome]


def run(target: Target, trials: Sequence[Trial], log: Path | None) -> list[Row]:
    rows = []

    def send(request: Request) -> bool:
        outcome = target.send(request)
        rows.append((request, outcome))
        if log:
            with log.open("a") as file:
                facts = {"name": request.name, "size": request.size, **outcome._asdict()}
                print(json.dumps(facts), file=file)
        return outcome.is_accepted

    for trial in tqdm(trials, disable=None):
        trial.run(send)
    target.check_unharmed()
    return rows


def is_over(outcome: Outcome) -> bool:
    return outcome.seconds > MAX_SECONDS or outcome.megabytes > MAX_MEGABYTES


def growth(target: Target, request: Request) -> tuple[float, float]:
    """The least CPU time of three more runs, and its ratio to the same at a tenth of the size."""
    tenth = request._replace(size=max(request.size // 10, 1))
    runs = [[target.send(each).seconds for each in (request, tenth)] for _ in range(3)]
    large, small = map(min, zip(*runs, strict=True))
    return large, large / small


def print_worst(target: Target, rows: Sequence[Row], column: str, count: int) -> float:
    """Each field once, at its costliest size. Returns the most growth."""
    print(f"  The most {column} [sent again, and how many times a tenth of the size that is]:")
    ascending = sorted(rows, key=lambda row: getattr(row[1], column))
    worst = {request.name: (request, outcome) for request, outcome in ascending}.values()
    ratios = [0.0]
    for request, outcome in sorted(worst, key=lambda row: -getattr(row[1], column))[:count]:
        least, ratio = growth(target, request)
        ratios.append(ratio)
        print(
            f"  {outcome.seconds:5.2f} s {outcome.megabytes:4.0f} MB [{least:.2f} s {ratio:4.1f}]  "
            f"{outcome.process:9} {outcome.bytes_sent / 1e6:5.2f} MB sent  "
            f"{request.name} ({request.size:,})",
            flush=True,
        )
    return max(ratios)


def report(target: Target, rows: Sequence[Row], count: int) -> bool:
    """Whether every request was within the bounds."""
    ratios = []
    for title, is_accepted in (("Refused", False), ("Accepted", True)):
        chosen = [row for row in rows if row[1].is_accepted == is_accepted]
        over = sum(is_over(outcome) for _, outcome in chosen)
        print(f"{title}: {len(chosen)}, of which {over} took over 1 s or 200 MB")
        ratios += [print_worst(target, chosen, each, count) for each in ("seconds", "megabytes")]
    return max(ratios) <= MAX_GROWTH and not any(is_over(outcome) for _, outcome in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="chooses each field's shape")
    parser.add_argument("--match", default="", help="a regex for the names of the trials to run")
    parser.add_argument("--rows", type=int, default=5, help="rows in each table")
    parser.add_argument("--json", type=Path, help="write every request's cost here, as JSON Lines")
    arguments = parser.parse_args()

    matches = re.compile(arguments.match).search
    combined = [each for each in (*combination_trials(), *body_trials()) if matches(each.name)]
    fields = field_trials(random.Random(arguments.seed), matches)
    fields += [each for each in control_trials() if matches(each.name)]
    passed = True
    for title, context, trials in (
        ("Combinations and whole bodies", LONG_CONTEXT, combined),
        ("Single fields", SHORT_CONTEXT, fields),
    ):
        if trials:
            print(f"\n{title}, with a context of {context:,}")
            with tempfile.TemporaryDirectory() as path, start_target(Path(path), context) as target:
                passed &= report(target, run(target, trials, arguments.json), arguments.rows)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
