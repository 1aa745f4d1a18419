import pytest

from replique.batch.shard import Shard
from replique.errors import StartupError


def slurm(**values):
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize("tasks", [range(4), range(1, 193), range(10, 21, 5), range(7, 8)], ids=str)
def test_tasks_of_an_array_take_each_share_once(tasks):
    array = {"COUNT": len(tasks), "MIN": tasks[0], "MAX": tasks[-1], "STEP": tasks.step}
    shards = [Shard.from_slurm(slurm(ID=task, **array)) for task in tasks]
    assert shards == [Shard(number, len(tasks)) for number in range(len(tasks))]


def test_job_outside_an_array_has_no_share():
    assert Shard.from_slurm({"SLURM_JOB_ID": "5"}) is None


@pytest.mark.parametrize(
    "variables", [slurm(ID=1), slurm(ID=1, COUNT=3, MIN=1, MAX=9), slurm(ID="x", COUNT=0)]
)
def test_array_that_gives_no_clear_share_is_refused(variables):
    with pytest.raises(StartupError, match="give --shard"):
        Shard.from_slurm(variables)
