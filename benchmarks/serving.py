"""Offline speed on six workloads, in output tokens a second over the whole wall time.

python benchmarks/serving.py --json FILE [--shape SHAPE] [--fp8] [--only latency throughput]

`prefill` counts prompt tokens. Sampling is greedy, and end tokens are ignored. With
FlashInfer installed, the baseline in baseline.py is measured afterwards and printed.
"""

import argparse
import json
import random
import statistics
import sys
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.harness import add_model_arguments, random_requests, run, start_worker
from replique.inference.worker import Worker

WORKLOADS = {  # Sequences, prompt tokens and output tokens.
    "latency": (1, 128, 512),
    "long": (1, 8192, 512),
    "mid": (32, 1024, 256),
    "throughput": (256, 1024, 256),
    "short": (256, 128, 128),
    "prefill": (32, 4096, 1),
}


def measure(worker: Worker, name: str, repeats: int) -> float:
    sequences, prompt, output = WORKLOADS[name]
    tokens = sequences * (prompt if name == "prefill" else output)
    rng = random.Random(name)
    runs = [run(worker, random_requests(worker, rng, *WORKLOADS[name])) for _ in range(repeats)]
    rates = [tokens / each.seconds for each in runs]
    median = statistics.median(rates)
    print(
        f"{name:<11}{median:>9,.0f} tokens/s  ({min(rates):,.0f} to {max(rates):,.0f})", flush=True
    )
    return round(median, 1)


def measure_all(arguments: argparse.Namespace, names: list[str]) -> dict[str, float]:
    settings = {"speculation": arguments.speculation, "attention_backend": arguments.attention}
    with start_worker(arguments, **settings) as worker:
        run(worker, random_requests(worker, random.Random(0), 8, 512, 8))
        figures = {name: measure(worker, name, arguments.repeats) for name in names}
        if arguments.speculation:
            stats = worker.stats()
            print(f"{stats.accepted_tokens} of {stats.drafted_tokens} drafted tokens were accepted")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--only", nargs="+", default=list(WORKLOADS), metavar="WORKLOAD")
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
    is_plain_llama = not (arguments.model or arguments.int4 or arguments.fp8)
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
