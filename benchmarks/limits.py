"""What the costliest requests cost, apart from the model's own work.

python benchmarks/limits.py [--seed N] [--match REGEX] [--json FILE]

It sends the requests of tests/limits, with their checks and caps: each field of each route and of
the worker's gRPC messages at its limit, alone and multiplied by `n` and by the count of prompts.
The model is tiny, with SmolLM2's tokenizer. A request's cost is the CPU time and the peak memory
of the process that pays most for it. The worst are sent again at a tenth of their size, to show
how the cost grows. It needs Linux.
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
from tests.limits.trials import Request, Trial, body_trials, combination_trials, field_trials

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


def print_worst(target: Target, rows: Sequence[Row], column: str, count: int) -> None:
    """Each field once, at its costliest size."""
    print(f"  The most {column} [and at a tenth of the size]:")
    ascending = sorted(rows, key=lambda row: getattr(row[1], column))
    worst = {request.name: (request, outcome) for request, outcome in ascending}.values()
    for request, outcome in sorted(worst, key=lambda row: -getattr(row[1], column))[:count]:
        tenth = target.send(request._replace(size=max(request.size // 10, 1)))
        print(
            f"  {outcome.seconds:5.2f} s {outcome.megabytes:4.0f} MB "
            f"[{tenth.seconds:.2f} s {tenth.megabytes:3.0f} MB]  {outcome.process:9} "
            f"{outcome.bytes_sent / 1e6:5.2f} MB sent  {request.name} ({request.size:,})"
        )


def report(target: Target, rows: Sequence[Row], count: int) -> None:
    for title, is_accepted in (("Refused", False), ("Accepted", True)):
        chosen = [row for row in rows if row[1].is_accepted == is_accepted]
        over = sum(outcome.seconds > 1 or outcome.megabytes > 200 for _, outcome in chosen)
        print(f"{title}: {len(chosen)}, of which {over} took over 1 s or 200 MB")
        for column in ("seconds", "megabytes"):
            print_worst(target, chosen, column, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="chooses each field's shape")
    parser.add_argument("--match", default="", help="a regex for the names of the trials to run")
    parser.add_argument("--rows", type=int, default=5, help="rows in each table")
    parser.add_argument("--json", type=Path, help="write every request's cost here, as JSON Lines")
    arguments = parser.parse_args()

    matches = re.compile(arguments.match).search
    combined = [each for each in (*combination_trials(), *body_trials()) if matches(each.name)]
    for title, context, trials in (
        ("Combinations and whole bodies", LONG_CONTEXT, combined),
        ("Single fields", SHORT_CONTEXT, field_trials(random.Random(arguments.seed), matches)),
    ):
        if trials:
            print(f"\n{title}, with a context of {context:,}")
            with tempfile.TemporaryDirectory() as path, start_target(Path(path), context) as target:
                report(target, run(target, trials, arguments.json), arguments.rows)


if __name__ == "__main__":
    main()
