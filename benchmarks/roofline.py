"""The most tokens a second that a GPU allows a shape on serving.py's workloads. It needs no GPU.

python benchmarks/roofline.py --shape SHAPE [--int4] [--only latency mid prefill] [--terabytes 4.8]

Prompts are charged for their products and attention, at the tensor cores' peak in bf16. Each later
step is charged for reading its weights, keys and values once, with rows spread evenly over experts.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.harness import add_model_arguments, chosen_model
from benchmarks.workloads import WORKLOADS, Workload
from replique.inference.models.config import read_model_spec
from replique.inference.models.layers.attention import Attention
from replique.inference.models.spec import ModelSpec
from replique.inference.models.weights import Declared, ExpertProducts, Table, linears

TERABYTES_A_SECOND = 3.0
"""Of a large copy on an H100, as kernels.py measures it."""
OPERATIONS_A_SECOND = 989e12
"""From the data sheets of the H100 and the H200."""
UNSHARED = [name for name, each in WORKLOADS.items() if each.copies == 1 and not each.shared_tokens]


def share_used(weight: Declared, rows: int) -> float:
    if not isinstance(weight, ExpertProducts):
        return 1
    return 1 - (1 - weight.routing.top_k / weight.routing.experts) ** rows


def keys_seen(layer: Attention, lengths: range) -> int:
    return sum(min(length, layer.window or length) for length in lengths)


def limit(model: ModelSpec, workload: Workload, bytes_a_second: float) -> float:
    rows, prompt = workload.sequences, workload.prompt_tokens
    operations = read = 0.0
    for weight in model.weights:
        for each in linears(weight.head if isinstance(weight, Table) else weight):
            tokens = 1 if isinstance(weight, Table) else prompt
            operations += 2 * each.outputs.size * each.inputs * share_used(weight, 1) * tokens
            steps = workload.output_tokens - 1
            read += model.linear_bytes(each, 1) * share_used(weight, rows) * steps
    for layer in model.layers:
        if isinstance(layer, Attention):
            keys = keys_seen(layer, range(1, prompt + 1))
            operations += 4 * layer.query_heads * layer.head_dim * keys
            keys = keys_seen(layer, range(prompt + 1, prompt + workload.output_tokens))
            read += 2 * layer.kv_heads * layer.head_dim * model.dtype.itemsize * keys * rows
    seconds = rows * operations / OPERATIONS_A_SECOND + read / bytes_a_second
    return workload.counted_tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=UNSHARED, default=UNSHARED)
    parser.add_argument("--terabytes", type=float, default=TERABYTES_A_SECOND, help="read a second")
    arguments = parser.parse_args()
    with chosen_model(arguments) as settings:
        model = read_model_spec(Path(settings["model"]))
    for name in arguments.only:
        rate = limit(model, WORKLOADS[name], arguments.terabytes * 1e12)
        print(f"{name:<11}{rate:>9,.0f} tokens/s")


if __name__ == "__main__":
    main()
