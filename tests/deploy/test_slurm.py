import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mesh import REPO, environment

FOLDER = REPO / "deploy/slurm"


def run_array(model, prompts, results, tasks):
    """Run the batch script as Slurm would for `--array=1-TASKS`, and merge the results."""
    for task in range(1, tasks + 1):
        variables = environment(
            PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            SLURM_SUBMIT_DIR=str(FOLDER),
            SLURM_ARRAY_TASK_ID=str(task),
            SLURM_ARRAY_TASK_MIN="1",
            SLURM_ARRAY_TASK_COUNT=str(tasks),
        )
        script = ["bash", FOLDER / "generate.sbatch", model, prompts, results]
        subprocess.run([*script, "--max-new-tokens=8"], env=variables, check=True)
    lines = [line for path in results.iterdir() for line in path.read_text().splitlines()]
    return sorted(map(json.loads, lines), key=lambda record: record["line"])


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_tasks(tiny_model, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "One"}\n\n{"prompt": "日本"}\n{"prompt": "Three"}\n')
    alone = run_array(tiny_model, prompts, tmp_path / "alone", tasks=1)
    assert [record["line"] for record in alone] == [1, 3, 4]
    assert run_array(tiny_model, prompts, tmp_path / "shared", tasks=2) == alone
