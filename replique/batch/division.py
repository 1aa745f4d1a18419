"""Notices outputs that were written by a Slurm array of another size.

Records do not name their shard, since the shards must add up to the bytes of one whole run. The
division shows in which lines an output holds.
"""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from replique.batch.ledger import Ledger
from replique.batch.lines import read_lines
from replique.batch.shard import Shard, existing_outputs
from replique.errors import RequestError, StartupError


def check_other_outputs(pattern: str, shard: Shard, ledger: Ledger) -> None:
    """Look at the first and the last of the other tasks' outputs, as there may be hundreds."""
    outputs = existing_outputs(pattern)
    outputs.pop(shard.number, None)
    for number in sorted({min(outputs), max(outputs)} if outputs else ()):
        path = outputs[number]
        if path.stat().st_size:
            is_foreign = any(each % shard.total != number for each in _positions(path, ledger))
        else:
            is_foreign = number >= shard.total
        if is_foreign:
            raise _other_division(f"{path} is not shard {number} of {shard.total}", shard)


def check_own_output(path: Path, shard: Shard, ledger: Ledger) -> None:
    if (number := ledger.first_skipped_line()) is not None:
        raise _other_division(f"{path} skips line {number}, which is in shard {shard}", shard)


def _positions(path: Path, ledger: Ledger) -> list[int]:
    """Of the requests that an output's first two records answer. They show its stride."""
    positions = []
    for line in islice(read_lines(path), 2):
        with suppress(RequestError):  # Its task may be writing it now.
            record = line.parse()
            if not record.get("error"):  # An error may be for a custom_id that is used twice.
                positions.append(ledger.position_of(record.get("custom_id")))
    return [position for position in positions if position is not None]


def _other_division(evidence: str, shard: Shard) -> StartupError:
    tasks = f"{shard.total} task{'s' * (shard.total > 1)}"
    return StartupError(
        f"This Slurm array has {tasks}, but the input was divided another way before: {evidence}. "
        "Submit the whole of the first array again, or rerun part of it with --shard I/N."
    )
