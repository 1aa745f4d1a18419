"""Which lines of the input one job takes, and which file it writes."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from replique.errors import StartupError

_PLACEHOLDER = "{shard}"


class Shard(NamedTuple):
    """Every `total`th line that is not blank, from the one at `number`. Both count from 0."""

    number: int = 0
    total: int = 1

    @classmethod
    def from_slurm(cls, variables: Mapping[str, str]) -> "Shard | None":
        """This task's share of a job array, or None outside an array."""
        if not variables.get("SLURM_ARRAY_TASK_ID"):
            return None
        try:
            task, total = (int(variables[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "COUNT"))
            first = int(variables.get("SLURM_ARRAY_TASK_MIN", 0))
            step = int(variables.get("SLURM_ARRAY_TASK_STEP", 1))
            tasks = range(first, first + total * step, step)
            if int(variables.get("SLURM_ARRAY_TASK_MAX", tasks[-1])) == tasks[-1]:
                return cls(tasks.index(task), total)
        except (LookupError, ValueError):
            pass
        raise StartupError(
            "Slurm's array variables do not describe evenly spaced tasks, so this task's share "
            "is unknown; give --shard I/N."
        )

    def takes(self, position: int) -> bool:
        return position % self.total == self.number

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


def output_path(pattern: str, number: int) -> Path:
    return Path(pattern.replace(_PLACEHOLDER, str(number)))


def existing_outputs(pattern: str) -> dict[int, Path]:
    """By shard number. Empty if the pattern does not name the shard."""
    parts = str(Path(pattern)).split(_PLACEHOLDER)
    if len(parts) == 1:
        return {}
    name = re.compile(r"(\d+)".join(map(re.escape, parts)))
    found = map(name.fullmatch, glob.iglob("*".join(map(glob.escape, parts))))  # noqa: PTH207
    paths = {int(match[1]): output_path(pattern, int(match[1])) for match in found if match}
    return {number: path for number, path in paths.items() if path.is_file()}
