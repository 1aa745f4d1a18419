"""What speculation gains a real model on two tasks where the output repeats the input.

python benchmarks/speculation.py [--model MODEL] [--json FILE]
"""

import argparse
import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from functools import partial

from benchmarks.harness import add_model_arguments, run, start_worker
from replique.core.constraints import GrammarSpec, JsonSchema
from replique.core.request import GenerationRequest, SamplingParams
from replique.grammar_service.in_process import InProcessPod
from replique.inference.masks.local import LocalMasks
from replique.inference.worker import Worker

CODE = """def summarise(orders):
    total = 0
    largest = None
    for order in orders:
        if order.status != "paid":
            continue
        total += order.amount
        if largest is None or order.amount > largest.amount:
            largest = order
    return {"total": total, "largest": largest}
"""
NOTICE = (
    "The harbour office opens at nine and closes at five. Boats longer than twelve metres must "
    "book a berth two days ahead. Fuel is sold at the north pier, and water is free at every "
    "pontoon. Visitors pay at the machine beside the gate before they leave."
)
EDITS = [
    f"Rename the function to summarise_orders and show the whole code.\n\n```python\n{CODE}```",
    f"Rewrite this text with 'eight' in place of 'nine'. Change nothing else.\n\n{NOTICE}",
]
SHIPMENTS = [
    "Order AX-20931: Northern Paper Supplies sends 40 boxes of recycled envelopes to the Central "
    "Library, 18 Station Road, Leeds.",
    "Order KT-77410: Blue Valley Instruments sends 6 digital rain gauges to the Coastal Weather "
    "Station, 2 Lighthouse Lane, Whitby.",
]
_FIELDS = ["order_number", "supplier_name", "product_description", "recipient", "street_address"]
SHIPMENT_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 60} for name in _FIELDS},
    "required": _FIELDS,
}


def tasks(worker: Worker) -> dict[str, list[GenerationRequest]]:
    tokenizer = Tokenizer.from_file(str(worker.folder / "tokenizer.json"))

    def ask(text: str, grammar: GrammarSpec | None = None) -> GenerationRequest:
        prompt = tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
        sampling = SamplingParams(temperature=0, max_tokens=128)
        return GenerationRequest(text, prompt.ids, sampling, grammar)

    grammar = GrammarSpec(JsonSchema(json.dumps(SHIPMENT_SCHEMA), listed_keys_only=True))
    return {
        "editing": [ask(text) for text in EDITS],
        "extraction": [
            ask(f"Extract the shipment as JSON.\n\n{text}", grammar) for text in SHIPMENTS
        ],
    }


def measure(arguments: argparse.Namespace, speculation: bool) -> dict[str, dict]:
    """Requests run one at a time, prompts included, with no help from the prefix cache."""
    results = {}
    masks = partial(LocalMasks, pod=InProcessPod)
    with start_worker(arguments, masks, speculation=speculation, prefix_cache=False) as worker:
        for name, requests in tasks(worker).items():
            run(worker, [replace(requests[0], sampling=SamplingParams(max_tokens=2))])
            before = worker.stats()
            rounds = [[run(worker, [each]) for each in requests] for _ in range(arguments.repeats)]
            after = worker.stats()
            results[name] = {
                "outputs": [each.outputs for each in rounds[0]],
                "seconds": statistics.median(sum(each.seconds for each in runs) for runs in rounds),
                "per_pass": (after.output_tokens - before.output_tokens)
                / (after.steps - before.steps),
            }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    off, on = measure(arguments, speculation=False), measure(arguments, speculation=True)
    figures = {}
    for name in on:
        if on[name]["outputs"] != off[name]["outputs"]:
            sys.exit(f"Speculation changed the output of {name}.")
        figures[name] = {
            "tokens_per_pass": round(on[name]["per_pass"], 2),
            "seconds_off": round(off[name]["seconds"], 2),
            "seconds_on": round(on[name]["seconds"], 2),
            "gain": round(off[name]["seconds"] / on[name]["seconds"], 2),
        }
        print(name, figures[name])
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
