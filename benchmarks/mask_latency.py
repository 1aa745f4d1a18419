"""How long a step's masks take, from the worker's first call to the pod's last answer.

python benchmarks/mask_latency.py TOKENIZER [--cases FILE]

64 sessions under 64 schemas take random tokens in step. `cold` is a new pod; `warm` is the same
walk again; `beside_compiles` is that, while another worker has the pod compile without a pause.
CPU times are means for a step; the pod's includes opening sessions and compiling.
"""

import argparse
import gc
import itertools
import multiprocessing
import random
import statistics
import sys
import time
from multiprocessing.synchronize import Event
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks import pod_load
from replique.core.constraints import GrammarSpec
from replique.core.vocabulary import Vocabulary
from replique.inference.masks.source import SessionMasks

SESSIONS = 64
STEPS = 256


def all_answers(client: pod_load.Client, count: int) -> list[SessionMasks]:
    answers: list[SessionMasks] = []
    while count:
        ready, refused = client.exchange()
        answers += ready
        count -= len(ready) + len(refused)
    return answers


def measure(
    client: pod_load.Client, pod: pod_load.Pod, specs: list[GrammarSpec]
) -> dict[str, float]:
    upcoming, rng, times = itertools.cycle(specs), random.Random(0), []
    answers: list[SessionMasks] = []
    worker_cpu, pod_cpu = 0.0, -pod_load.cpu_seconds(pod.pid)
    while len(times) < STEPS:
        tokens = {}
        for masks in sorted(answers):
            if (token := client.pick(masks, rng)) is None:
                client.source.close(masks.session)
            else:
                tokens[masks.session] = token
        # New sessions join between steps, as they do when their prompts are being read.
        joining = [client.open(next(upcoming)) for _ in range(SESSIONS - len(tokens))]
        answers = all_answers(client, len(joining))
        worker_cpu -= time.process_time()
        began = time.perf_counter()
        for session, token in tokens.items():
            client.source.advance(session, (token,))
        answers += all_answers(client, len(tokens))
        if tokens:
            times.append(1000 * (time.perf_counter() - began))
        worker_cpu += time.process_time()
    pod_cpu += pod_load.cpu_seconds(pod.pid)
    for masks in answers:
        client.source.close(masks.session)
    cuts = statistics.quantiles(times, n=100)
    figures = {f"p{share}_ms": cuts[share - 1] for share in (50, 90, 99)}
    figures |= {"pod_cpu_ms": 1000 * pod_cpu / STEPS, "worker_cpu_ms": 1000 * worker_cpu / STEPS}
    return {name: round(value, 2) for name, value in figures.items()}


def keep_compiling(tokenizer: Path, pods: list[pod_load.Pod], started: Event) -> None:
    client = pod_load.Client(Vocabulary.from_folder(tokenizer), pods)
    for serial in itertools.count(step=4):
        schemas = [
            {"properties": {f"{serial + each} {key}": {"maximum": key} for key in range(2000)}}
            for each in range(4)
        ]
        client.walk([pod_load.as_served(schema) for schema in schemas], length=0)
        started.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    pod_load.add_input_arguments(parser)
    arguments = parser.parse_args()
    specs = [pod_load.as_served(each) for each in pod_load.load_schemas(arguments.cases)[:SESSIONS]]
    context = multiprocessing.get_context("spawn")
    with pod_load.start_pods(1) as pods:
        client = pod_load.Client(Vocabulary.from_folder(arguments.tokenizer), pods)
        gc.freeze()  # As a worker does.
        figures = {name: measure(client, pods[0], specs) for name in ("cold", "warm")}
        started = context.Event()
        task = (arguments.tokenizer, pods, started)
        other_worker = context.Process(target=keep_compiling, args=task, daemon=True)
        other_worker.start()
        if not started.wait(300):
            raise SystemExit("The second worker did not start.")
        figures["beside_compiles"] = measure(client, pods[0], specs)
        other_worker.kill()
        client.source.shutdown()
    pod_load.report(figures, arguments.json)


if __name__ == "__main__":
    main()
