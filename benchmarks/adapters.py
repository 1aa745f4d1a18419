"""What LoRA costs: workloads of serving.py with and without adapters, on one worker.

python benchmarks/adapters.py [--adapters 4] [--rank 16] [--only mid] [--shape SHAPE] [--fp8]

The adapters are random and change every linear layer but the LM head. Requests take them in turn.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.numpy import save_file

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.harness import add_model_arguments, requests_for, run, start_worker
from benchmarks.workloads import WORKLOADS, Workload
from replique.inference.controller import Controller
from replique.inference.models.lora import adaptable_linears
from replique.inference.models.spec import ModelSpec
from replique.inference.worker import Worker


def write_random_adapter(folder: Path, model: ModelSpec, rank: int, seed: int) -> Path:
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for linear in adaptable_linears(model):
        (outputs, inputs), name = linear.shape, f"base_model.model.{linear.name}"
        a, b = (torch.rand(each, generator=generator) for each in [(rank, inputs), (outputs, rank)])
        tensors[f"{name}.lora_A.weight"] = (a.numpy() - 0.5) / inputs**0.5
        tensors[f"{name}.lora_B.weight"] = (b.numpy() - 0.5) / rank**0.5
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def load_adapters(worker: Worker, count: int, rank: int) -> list[str]:
    names, controller = [f"adapter-{number}" for number in range(count)], Controller(worker)
    for seed, name in enumerate(names):
        with tempfile.TemporaryDirectory() as folder:
            write_random_adapter(Path(folder), worker.model, rank, seed)
            controller.change(lambda state, name=name: state.load_adapter(name, folder))
    return names


def rate(worker: Worker, workload: Workload, names: list[str], rng: random.Random) -> float:
    requests = [
        replace(request, adapter=names[index % len(names)])
        for index, request in enumerate(requests_for(worker, rng, workload))
    ]
    return workload.counted_tokens / run(worker, requests).seconds


def compare(worker: Worker, name: str, adapters: list[str], repeats: int) -> dict[str, float]:
    rng = random.Random(name)
    pairs = [
        [rate(worker, WORKLOADS[name], names, rng) for names in ([""], adapters)]
        for _ in range(repeats)
    ]
    plain, adapted = map(statistics.median, zip(*pairs, strict=True))
    share = adapted / plain
    print(
        f"{name:<11}{plain:>8,.0f} tokens/s, {adapted:,.0f} with adapters: {share:.1%}", flush=True
    )
    return {"plain": round(plain, 1), "adapted": round(adapted, 1), "share": round(share, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=["mid"])
    arguments = parser.parse_args()
    lora = {"enable_lora": True, "max_loras": arguments.adapters, "max_lora_rank": arguments.rank}
    with start_worker(arguments, speculation=False, **lora) as worker:
        names = load_adapters(worker, arguments.adapters, arguments.rank)
        rate(worker, Workload(8, 512, 8), ["", *names], random.Random(0))
        figures = {name: compare(worker, name, names, arguments.repeats) for name in arguments.only}
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
