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

_RECORDS_READ = 8


def check_other_outputs(pattern: str, shard: Shard, ledger: Ledger) -> None:
    """Look at the first and the last of the other tasks' outputs, as there may be hundreds."""
    outputs = existing_outputs(pattern)
    outputs.pop(shard.number, None)
    for number in sorted({min(outputs), max(outputs)} if outputs else ()):
        path = outputs[number]
        if not _may_be_output_of(Shard(number, shard.total), path, ledger):
            raise _other_division(f"{path} is not shard {number} of {shard.total}", shard)


def check_own_output(path: Path, shard: Shard, ledger: Ledger) -> None:
    if (number := ledger.first_skipped_line()) is not None:
        raise _other_division(f"{path} skips line {number}, which is in shard {shard}", shard)


def _may_be_output_of(shard: Shard, path: Path, ledger: Ledger) -> bool:
    """A shard's Nth record is for its Nth line, or for an earlier one that had failed."""
    if not path.stat().st_size:
        return shard.number < shard.total
    for count, line in enumerate(islice(read_lines(path), _RECORDS_READ), 1):
        with suppress(RequestError):  # Its task may be writing it now.
            record = line.parse()
            # An error may be for a custom_id that is used twice.
            position = None if record.get("error") else ledger.position_of(record.get("custom_id"))
            if position is None:
                continue
            if not shard.takes(position) or position >= count * shard.total:
                return False
    return True


def _other_division(evidence: str, shard: Shard) -> StartupError:
    tasks = f"{shard.total} task{'s' * (shard.total > 1)}"
    return StartupError(
        f"This Slurm array has {tasks}, but the input was divided another way before: {evidence}. "
        "Submit the whole of the first array again, or rerun part of it with --shard I/N."
    )
