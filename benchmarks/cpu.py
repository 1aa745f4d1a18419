"""Speed on a CPU, beside transformers' `generate`: 256 tokens in and 64 out, for 1 and 8 sequences.

python benchmarks/cpu.py [--model MODEL] [--json FILE]

Figures are output tokens over the whole wall time. Both sides are greedy, ignore end tokens and use
all of the job's CPUs. They take turns, so a noisy machine weighs on both. Speculation is off.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness import random_requests, run
from replique.inference.config import WorkerConfig
from replique.inference.worker import Worker
from replique.runtime.host import available_cpus

PROMPT, OUTPUT, BATCHES = 256, 64, (1, 8)


def timed(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def read_bandwidth() -> float:
    """Bytes a second, from the best of several sums over a gibibyte."""
    values = torch.from_numpy(np.ones(2**28, np.float32))  # NumPy asks for huge pages.
    return values.nbytes / min(timed(values.sum) for _ in range(8))


def generate(model: Any, prompts: torch.Tensor, output: int) -> None:
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        min_new_tokens=output,
        max_new_tokens=output,
        pad_token_id=0,
    )


def compare(worker: Worker, peers: dict[str, Any], batch: int, repeats: int) -> dict[str, Any]:
    rng, peers = random.Random(batch), dict(peers)
    runs, seconds = [], {name: [] for name in peers}
    for _ in range(repeats):
        requests = random_requests(worker, rng, batch, PROMPT, OUTPUT)
        runs.append(run(worker, requests))
        prompts = torch.tensor([request.prompt_ids for request in requests])
        for name, model in peers.items():
            seconds[name].append(timed(partial(generate, model, prompts, OUTPUT)))
        # A dtype that the processor emulates is not worth repeating.
        best = min(times[0] for times in seconds.values())
        peers = {name: model for name, model in peers.items() if seconds[name][0] < 2 * best}

    tokens = batch * OUTPUT
    ours = tokens / statistics.median(each.seconds for each in runs)
    theirs = {name: tokens / statistics.median(times) for name, times in seconds.items()}
    return {
        "replique": ours,
        "transformers": theirs,
        "ratio": ours / max(theirs.values()),
        "prefill_seconds": statistics.median(each.progress[each.all_started][0] for each in runs),
        "decode_step_seconds": batch / statistics.median(each.decode_rate for each in runs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3, help="the median of these is reported")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    arguments = parser.parse_args()

    threads = available_cpus()
    torch.set_num_threads(threads)
    config = WorkerConfig(arguments.model, dtype="bfloat16", device="cpu", speculation=False)
    with Worker(config, progress=False) as worker:
        peers = {
            dtype: AutoModelForCausalLM.from_pretrained(worker.folder, dtype=dtype)
            for dtype in ("float32", "bfloat16")
        }
        run(worker, random_requests(worker, random.Random(0), 2, 64, 4))
        for model in peers.values():
            generate(model, torch.ones(2, 64, dtype=torch.long), 4)
        bandwidth = read_bandwidth()
        results = {batch: compare(worker, peers, batch, arguments.repeats) for batch in BATCHES}

    # A step reads each weight once. That holds for a dense model whose head is its embedding.
    weight_bytes = sum(weight.nbytes for weight in peers["bfloat16"].parameters())
    print(f"{threads} threads read memory at {bandwidth / 1e9:.1f} GB/s")
    for batch, result in results.items():
        share = result["bandwidth_share"] = weight_bytes / result["decode_step_seconds"] / bandwidth
        theirs = ", ".join(f"{rate:.1f} in {name}" for name, rate in result["transformers"].items())
        print(
            f"{batch} x {PROMPT} in, {OUTPUT} out: {result['replique']:.1f} tokens/s, "
            f"{result['ratio']:.2f}x transformers ({theirs})\n"
            f"  prefill {1e3 * result['prefill_seconds']:.0f} ms; a decode step "
            f"{1e3 * result['decode_step_seconds']:.1f} ms, reading weights at {share:.0%} of that"
        )
    if arguments.json:
        figures = {"threads": threads, "bytes_per_second": bandwidth, "sequences": results}
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
