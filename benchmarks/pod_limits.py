"""What one worker can do to a pod with costly constraints, or each field at its limit.

python benchmarks/pod_limits.py TOKENIZER [--only KIND]

Meanwhile another worker asks for one cached mask after another. `wait` is the most CPU time that
the pod spent while one of those was outstanding. `MB` is the pod's peak memory above idle.
"""

import argparse
import contextlib
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks import pod_load
from benchmarks.costly_constraints import FAMILIES
from replique.core.constraints import GrammarSpec, Regex
from replique.core.vocabulary import Vocabulary
from replique.proto.grammar_pb2 import Calls
from replique.runtime.rpc import Security, open_blocking_channel
from tests.support import pod_extremes
from tests.support.pod_stream import Stream, opening

# Nested counts, and schemas with long stretches between checkpoints in grammar_limits.py.
COSTLY = {
    "regex: nested optional counts": 80,
    "regex: nested counts in alternatives": 80,
    "regex: nested counts on a long body": 80,
    "schema: unread arrays": 500_000,
    "schema: unread numbers": 500_000,
    "schema: strings": 200_000,
    "schema: huge numbers": 25_000,
    "schema: key names": 200_000,
}


def costly(family: str) -> Calls:
    return pod_extremes.opens(pod_extremes.serialised(FAMILIES[family](COSTLY[family])))


def beside(action: Callable[[], str], bystander: Stream, pid: int) -> tuple[str, float, int]:
    """The action's outcome, the bystander's longest wait, and the pod's peak memory."""
    outcome: list[str] = []
    thread = threading.Thread(target=lambda: outcome.append(action()))
    thread.start()
    process = psutil.Process(pid)
    wait, peak = 0.0, process.memory_info().rss
    while thread.is_alive():
        began = pod_load.cpu_seconds(pid)
        assert bystander.ask({"session": 0}).sessions == [0]
        wait = max(wait, pod_load.cpu_seconds(pid) - began)
        peak = max(peak, process.memory_info().rss)
        thread.join(0.005)
    return outcome[0], wait, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("--only", choices=["compiling", "calls", "vocabulary"])
    arguments = parser.parse_args()
    vocabulary = Vocabulary.from_folder(arguments.tokenizer)
    constraints = {family: (partial(costly, family), "") for family in COSTLY}
    with pod_load.start_pods(1) as [pod]:
        pod_load.Client(vocabulary, [pod]).source.shutdown()
        channel = open_blocking_channel(pod.address, Security())
        bystander = Stream(open_blocking_channel(pod.address, Security()), timeout=None)
        bystander.handshake(vocabulary)
        bystander.ask(opening(0, GrammarSpec(Regex(".*"))))
        idle = psutil.Process(pod.pid).memory_info().rss
        print(f"{'case':50}{'wait s':>8}{'MB':>6}  outcome")
        for kind, cases, send in (
            ("compiling", constraints, pod_extremes.outcome_of_calls),
            ("calls", pod_extremes.calls(vocabulary), pod_extremes.outcome_of_calls),
            ("vocabulary", pod_extremes.vocabularies(), pod_extremes.outcome_of_vocabulary),
        ):
            for name, (make, _) in cases.items() if arguments.only in (None, kind) else ():
                with contextlib.closing(Stream(channel, timeout=None)) as stream:
                    if kind != "vocabulary":
                        stream.handshake(vocabulary, slots=2**16)
                    outcome, wait, peak = beside(partial(send, stream, make()), bystander, pod.pid)
                megabytes = (peak - idle) / 2**20
                print(f"{f'{kind}: {name}':50}{wait:8.3f}{megabytes:6.0f}  {outcome}", flush=True)
        bystander.close()


if __name__ == "__main__":
    main()
