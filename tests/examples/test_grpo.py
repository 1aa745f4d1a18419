import json
import subprocess
import sys

import pytest

from tests.support.mesh import REPO, environment

SMALL = "--steps 3 --groups 1 --max-new-tokens 12 --trainer-threads 1"


def run(flags):
    command = [sys.executable, REPO / "examples" / "grpo.py", *f"{SMALL} {flags}".split()]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_a_training_run_repeats_under_other_limits_and_traffic():
    alone = run("")
    *rollouts, _ = alone
    assert len(rollouts) == 12
    assert len({rollout["reward"] for rollout in rollouts}) > 3
    assert len({line["fingerprint"] for line in alone}) == 4  # Every step changed the weights.
    assert run("--max-num-seqs 3 --max-num-batched-tokens 24 --other-requests 1") == alone
