"""Masks a second, from one grammar pod to several.

python benchmarks/mask_throughput.py TOKENIZER [--cases FILE]

Client processes stand in for workers. Each keeps 64 sessions open for every pod and replays random
walks through 64 schemas, which every pod has seen once. It needs a core for each pod and client;
the busy shares show whether the pods, and not the clients, were the limit.
"""

import argparse
import gc
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.queues import Queue, SimpleQueue
from multiprocessing.synchronize import Barrier
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks import pod_load
from replique.core.constraints import GrammarSpec
from replique.core.vocabulary import Vocabulary
from replique.runtime.host import available_cpus

SESSIONS_PER_POD = 64
WALK_TOKENS = 128
SETTLE_SECONDS = 1.0

Walk = tuple[GrammarSpec, list[int]]


def replay(client: pod_load.Client, walks: Sequence[Walk], sessions: int, seconds: float) -> int:
    """Keep `sessions` open, and count the masks that come in `seconds` after settling."""
    upcoming = itertools.cycle(walks)
    ahead: dict[int, Iterator[int]] = {}
    masks, start = 0, time.monotonic() + SETTLE_SECONDS
    while (now := time.monotonic()) < start + seconds:
        while len(ahead) < sessions:
            spec, tokens = next(upcoming)
            ahead[client.open(spec)] = iter(tokens)
        answers, refused = client.exchange()
        if refused:
            raise RuntimeError("a pod refused a walk that it had accepted before")
        masks += len(answers) if now >= start else 0
        for session, *_ in answers:
            if (token := next(ahead[session], None)) is None:
                client.source.close(session)
                del ahead[session]
            else:
                client.source.advance(session, (token,))
    return masks


def run_client(
    arguments: argparse.Namespace,
    pods: list[pod_load.Pod],
    mailbox: "Queue[list[Walk]]",
    barrier: Barrier,
    counts: "SimpleQueue[int]",
) -> None:
    try:
        vocabulary, walks = Vocabulary.from_folder(arguments.tokenizer), mailbox.get()
        gc.freeze()  # As a worker does.
        for count in arguments.pods:
            client = pod_load.Client(vocabulary, pods[:count])
            barrier.wait()
            counts.put(replay(client, walks, SESSIONS_PER_POD * count, arguments.seconds))
            client.source.shutdown()
            barrier.wait()
    except BaseException:
        barrier.abort()
        raise


def record_walks(arguments: argparse.Namespace, pods: list[pod_load.Pod]) -> list[Walk]:
    """Take the same walks through every pod, which also warms them."""
    vocabulary = Vocabulary.from_folder(arguments.tokenizer)
    specs = [pod_load.as_served(schema) for schema in pod_load.load_schemas(arguments.cases)[:64]]

    def walk(pod: pod_load.Pod) -> list[list[int]]:
        client = pod_load.Client(vocabulary, [pod])
        try:
            return client.walk(specs, WALK_TOKENS)
        finally:
            client.source.shutdown()

    with ThreadPoolExecutor(len(pods)) as threads:
        walks, *others = threads.map(walk, pods)
    if any(other != walks for other in others):
        raise SystemExit("Two pods gave different masks.")
    # The last token of a refused walk is the one that led to the refusal.
    return [(spec, walk[:-1]) for spec, walk in zip(specs, walks, strict=True) if walk]


def busy_shares(groups: dict[str, list[int | None]], seconds: float) -> dict[str, float]:
    """For each group of processes, the share of a core that one of them uses from now on."""

    def used() -> list[float]:
        return [statistics.mean(map(pod_load.cpu_seconds, pids)) for pids in groups.values()]

    before = used()
    time.sleep(seconds)
    spans = zip(groups, before, used(), strict=True)
    return {name: round((now - then) / seconds, 2) for name, then, now in spans}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    pod_load.add_input_arguments(parser)
    parser.add_argument("--pods", type=int, nargs="+", default=[1, 2, 4], help="numbers to try")
    parser.add_argument("--clients", type=int, help="default: two for each pod, if there are cores")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each number of pods")
    arguments = parser.parse_args()
    cores, most_pods = available_cpus(), max(arguments.pods)
    client_count = arguments.clients or max(1, min(2 * most_pods, cores - most_pods))

    context = multiprocessing.get_context("spawn")
    barrier, counts = context.Barrier(client_count + 1, timeout=300), context.SimpleQueue()
    rows: list[dict[str, float]] = []
    with pod_load.start_pods(most_pods) as pods:
        # A child that is slow to read large arguments would hold up the start of the next.
        walks, mailbox = record_walks(arguments, pods), context.Queue()
        task = (arguments, pods, mailbox, barrier, counts)
        clients = [
            context.Process(target=run_client, args=task, daemon=True) for _ in range(client_count)
        ]
        for client in clients:
            client.start()
            mailbox.put(walks)
        for count in arguments.pods:
            groups = {"pods_busy": pods[:count], "clients_busy": clients}
            pids = {name: [each.pid for each in group] for name, group in groups.items()}
            barrier.wait()
            time.sleep(SETTLE_SECONDS)
            busy = busy_shares(pids, arguments.seconds)
            barrier.wait()
            rate = round(sum(counts.get() for _ in clients) / arguments.seconds)
            growth = round(rate / rows[0]["masks_per_second"], 2) if rows else 1
            rows.append({"pods": count, "masks_per_second": rate, "growth": growth, **busy})
            print(rows[-1], file=sys.stderr)
        for client in clients:
            client.join()
    pod_load.report({"cores": cores, "clients": client_count, "runs": rows}, arguments.json)


if __name__ == "__main__":
    main()
