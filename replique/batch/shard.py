"""Which lines of the input one job takes."""

from collections.abc import Mapping
from typing import NamedTuple

from replique.errors import StartupError


class Shard(NamedTuple):
    """Every `total`th line that is not blank, from the one at `number`. Both count from 0."""

    number: int = 0
    total: int = 1

    @classmethod
    def from_slurm(cls, variables: Mapping[str, str]) -> "Shard":
        """A job array's share for this task, or the whole file outside an array."""
        if not variables.get("SLURM_ARRAY_TASK_ID"):
            return cls()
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
