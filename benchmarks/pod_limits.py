"""What one worker can do to a pod by taking each field of its stream to the limit.

python benchmarks/pod_limits.py TOKENIZER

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
from replique.core.constraints import GrammarSpec, Regex
from replique.core.vocabulary import Vocabulary
from replique.runtime.rpc import Security, open_blocking_channel
from tests.support import pod_extremes
from tests.support.pod_stream import Stream, opening


def beside(action: Callable[[], str], bystander: Stream, pid: int) -> tuple[str, float, int]:
    """The action's outcome, the bystander's longest wait, and the pod's peak memory."""
    outcome: list[str] = []
    thread = threading.Thread(target=lambda: outcome.append(action()))
    thread.start()
    wait, peak, process = 0.0, 0, psutil.Process(pid)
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
    vocabulary = Vocabulary.from_folder(parser.parse_args().tokenizer)
    with pod_load.start_pods(1) as [pod]:
        pod_load.Client(vocabulary, [pod]).source.shutdown()
        channel = open_blocking_channel(pod.address, Security())
        bystander = Stream(open_blocking_channel(pod.address, Security()), timeout=None)
        bystander.handshake(vocabulary)
        bystander.ask(opening(0, GrammarSpec(Regex(".*"))))
        idle = psutil.Process(pod.pid).memory_info().rss
        print(f"{'field':44}{'wait s':>8}{'MB':>6}  outcome")
        for kind, cases, send in (
            ("calls", pod_extremes.calls(vocabulary), pod_extremes.outcome_of_calls),
            ("vocabulary", pod_extremes.vocabularies(), pod_extremes.outcome_of_vocabulary),
        ):
            for name, (make, _) in cases.items():
                with contextlib.closing(Stream(channel, timeout=None)) as stream:
                    if kind == "calls":
                        stream.handshake(vocabulary, slots=2**16)
                    outcome, wait, peak = beside(partial(send, stream, make()), bystander, pod.pid)
                megabytes = (peak - idle) / 2**20
                print(f"{f'{kind}: {name}':44}{wait:8.2f}{megabytes:6.0f}  {outcome}", flush=True)
        bystander.close()


if __name__ == "__main__":
    main()
