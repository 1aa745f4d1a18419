import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mesh import REPO, environment

FOLDER = REPO / "deploy/slurm"


def run_task(task, tasks, *arguments):
    """Run the batch script as Slurm would for one task of an array."""
    variables = environment(
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        SLURM_SUBMIT_DIR=str(FOLDER),
        SLURM_ARRAY_TASK_ID=str(task),
        SLURM_ARRAY_TASK_MIN=str(tasks[0]),
        SLURM_ARRAY_TASK_COUNT=str(len(tasks)),
    )
    script = ["bash", FOLDER / "generate.sbatch", *arguments]
    return subprocess.run(script, env=variables, stderr=subprocess.PIPE, text=True)


def run_array(model, prompts, results, tasks):
    """Run `--array=1-TASKS`, and merge the results."""
    array = range(1, tasks + 1)
    for task in array:
        job = run_task(task, array, model, prompts, results, "--max-new-tokens=8")
        assert job.returncode == 0, job.stderr
    lines = [line for path in results.iterdir() for line in path.read_text().splitlines()]
    return sorted(map(json.loads, lines), key=lambda record: record["line"])


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_tasks(tiny_model, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "One"}\n\n{"prompt": "日本"}\n{"prompt": "Three"}\n')
    alone = run_array(tiny_model, prompts, tmp_path / "alone", tasks=1)
    assert [record["line"] for record in alone] == [1, 3, 4]
    assert run_array(tiny_model, prompts, tmp_path / "shared", tasks=2) == alone


@pytest.mark.parametrize(
    ("tasks", "flags", "problem"),
    [
        ([7], [], "0-of-8.jsonl is from an array of another size"),
        ([0, 7], [], "shard 7 is not one of 2"),
        ([7], ["--shard=7", "--shards=8"], ""),
    ],
    ids=["one task", "with a gap", "with its share given"],
)
def test_part_of_an_array_does_not_divide_the_prompts_again(tmp_path, tasks, flags, problem):
    (prompts := tmp_path / "prompts").write_text('{"prompt": "One"}\n')
    (tmp_path / "0-of-8.jsonl").touch()
    job = run_task(7, tasks, "./no-model", prompts, tmp_path, *flags)
    assert problem in job.stderr
    assert job.returncode == (2 if problem else 0)
    written = {path.name for path in tmp_path.glob("*.jsonl")} - {"0-of-8.jsonl"}
    assert written == (set() if problem else {"7-of-8.jsonl"})
