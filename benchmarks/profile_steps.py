"""Where the GPU's time goes on the workloads of serving.py, kernel by kernel.

python benchmarks/profile_steps.py [--shape SHAPE] [--fp8] [--only latency throughput]

A kernel starts while the one before it still runs, so each is charged from the end of the one
before to its own end, idle time included. The charges add up to the step.
"""

import argparse
import random
import sys
from collections import Counter
from itertools import cycle, pairwise
from pathlib import Path

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.harness import add_model_arguments, requests_for, run, start_worker
from benchmarks.workloads import WORKLOADS
from replique.inference.models.spec import ModelSpec
from replique.inference.models.weights import ExpertProducts, Product
from replique.inference.worker import Worker

STEPS = 8
LAST_KERNEL = "_commit"


def product_names(model: ModelSpec) -> list[str]:
    """Of a step's matmuls. Layers declare their products in the order of use."""
    names = [
        f"{type(layer).__name__} {name}"
        for layer in model.layers
        for name, weight in layer.weights().items()
        if isinstance(weight, Product | ExpertProducts)
    ]
    return [*names, "LM head"]


def report(worker: Worker, name: str) -> None:
    """The last steps of the workload in which every sequence is still running."""
    workload = WORKLOADS[name]
    prefill_steps = (workload.shared_tokens + workload.prompts * workload.own_tokens) // 8192 + 2
    output = min(workload.output_tokens, prefill_steps + 2 * STEPS)
    requests = requests_for(worker, random.Random(), workload, max_tokens=output)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run(worker, requests)
    events = (each for each in trace.events() if each.device_type == DeviceType.CUDA)
    ends = sorted((each.time_range.end, each.name) for each in events)
    commits = [index for index, (_, kernel) in enumerate(ends) if kernel == LAST_KERNEL]
    last = output - 1 if output > 1 else len(commits) - 2
    steps = min(STEPS, last)
    first, last = commits[last - steps], commits[last]

    charges, calls = Counter(), Counter()
    products = cycle(product_names(worker.model))
    for (before, _), (end, kernel) in pairwise(ends[first : last + 1]):
        label = kernel.strip("_") if kernel.isidentifier() else "copies and indexing"
        if "matmul" in kernel:
            label = next(products)
        charges[label] += (end - before) / steps
        calls[label] += 1 / steps
    print(f"{name}: {charges.total():,.0f} us a step")
    for label, charge in charges.most_common():
        print(f"{charge:>10,.0f} us {calls[label]:>5.0f} calls  {label}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=["latency", "throughput"])
    arguments = parser.parse_args()
    with start_worker(arguments, speculation=False) as worker:
        for name in arguments.only:
            report(worker, name)


if __name__ == "__main__":
    main()
