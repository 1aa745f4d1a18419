"""Offline speed on the workloads of workloads.py, in tokens a second over the whole wall time.

python benchmarks/serving.py --json FILE [--shape SHAPE] [--fp8] [--kv-cache-dtype fp8]
    [--only latency throughput]

End tokens are ignored. Requests go to a worker in this process, or with --engine through `Engine`.
With FlashInfer installed, the baseline in baseline.py is measured afterwards and printed.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.harness import add_model_arguments, chosen_model, requests_for, run, start_worker
from benchmarks.workloads import WORKLOADS, Workload
from replique import Engine

Timer = Callable[[Workload, random.Random], float]
"""Runs a workload once, and returns the seconds that it took."""


@contextmanager
def time_worker(arguments: argparse.Namespace, **settings: str) -> Iterator[Timer]:
    with start_worker(arguments, speculation=arguments.speculation, **settings) as worker:
        yield lambda workload, rng: run(worker, requests_for(worker, rng, workload)).seconds
        if arguments.speculation:
            stats = worker.stats()
            print(f"{stats.accepted_tokens} of {stats.drafted_tokens} drafted tokens were accepted")


@contextmanager
def time_engine(arguments: argparse.Namespace, **settings: str) -> Iterator[Timer]:
    def seconds(workload: Workload, rng: random.Random) -> float:
        prompts = workload.draw(rng, engine._open_model().info().vocab_size)
        sampling = {"temperature": workload.temperature, "max_new_tokens": workload.output_tokens}
        started = time.perf_counter()
        engine.generate(None, sampling | {"ignore_eos": True}, prompts, use_tqdm=False)
        return time.perf_counter() - started

    with (
        chosen_model(arguments) as model,
        Engine(**model, **settings, disable_speculation=not arguments.speculation) as engine,
    ):
        yield seconds


def measure(seconds: Timer, name: str, repeats: int) -> float:
    workload, rng = WORKLOADS[name], random.Random(name)
    rates = [workload.counted_tokens / seconds(workload, rng) for _ in range(repeats)]
    median = statistics.median(rates)
    print(
        f"{name:<11}{median:>9,.0f} tokens/s  ({min(rates):,.0f} to {max(rates):,.0f})", flush=True
    )
    return round(median, 1)


def measure_all(arguments: argparse.Namespace, names: list[str]) -> dict[str, float]:
    start = time_engine if arguments.engine else time_worker
    with start(arguments, attention_backend=arguments.attention) as seconds:
        seconds(Workload(8, 512, 8), random.Random(0))
        return {name: measure(seconds, name, arguments.repeats) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--only", nargs="+", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--engine", action="store_true", help="go through `Engine`")
    parser.add_argument("--speculation", action="store_true", help="leave speculation on")
    parser.add_argument("--attention-backend", dest="attention", default="auto")
    parser.add_argument("--no-baseline", action="store_true")
    arguments = parser.parse_args()
    names = ",".join(arguments.only).split(",")
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"--only: no workload {min(unknown)!r}; pick from {', '.join(WORKLOADS)}")

    figures = measure_all(arguments, names)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")
    is_quantized = arguments.int4 or arguments.fp8 or arguments.kv_cache_dtype == "fp8"
    is_plain_llama = not (arguments.model or is_quantized)
    if arguments.no_baseline or not is_plain_llama or arguments.shape != "llama-3.1-8b":
        return
    if not find_spec("flashinfer"):
        print("No baseline: it needs the flashinfer extra.")
        return
    from benchmarks.baseline import stock_kernels

    print("Baseline: this engine on cuBLAS and stock FlashInfer, not deterministic")
    with stock_kernels():
        baseline = measure_all(arguments, names)
    print(
        "Ours over it:", ", ".join(f"{name} {figures[name] / baseline[name]:.2f}" for name in names)
    )


if __name__ == "__main__":
    main()
