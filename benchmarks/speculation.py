"""What speculation gains and costs. Each comparison also checks that no output changes.

python benchmarks/speculation.py [--model MODEL]
    n-grams, on two tasks where the output repeats the input
python benchmarks/speculation.py acceptance --model MODEL (--draft-model MODEL | --mtp)
    tokens a pass when a model drafts for chats, greedy and sampled
python benchmarks/speculation.py cost --shape SHAPE (--draft-shape SHAPE | --mtp)
    the time of a round and its check, in plain steps
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from functools import partial

from benchmarks.harness import add_model_arguments, random_requests, run, start_worker
from benchmarks.shapes import SHAPES, write_shape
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
CHATS = [
    "Explain why the sky is blue to a ten-year-old.",
    "Write a Python function that checks whether a word is a palindrome, and explain it.",
    "What should I pack for three days of hiking in autumn?",
    "Write a short email asking my landlord to repair the heating.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show the steps.",
    "What were the main causes of the French Revolution?",
    "Tell me a short story about a lighthouse keeper.",
    "What is the difference between a list and a tuple in Python?",
]


def ask(worker: Worker, text: str, grammar=None, **sampling) -> GenerationRequest:
    tokenizer = Tokenizer.from_file(str(worker.folder / "tokenizer.json"))
    prompt = tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
    sampling = {"temperature": 0, "max_tokens": 128, "logprobs": 0, **sampling}
    return GenerationRequest(text, prompt.ids, SamplingParams(**sampling), grammar)


def repetitive_tasks(worker: Worker) -> dict[str, list[GenerationRequest]]:
    grammar = GrammarSpec(JsonSchema(json.dumps(SHIPMENT_SCHEMA), listed_keys_only=True))
    return {
        "editing": [ask(worker, text) for text in EDITS],
        "extraction": [
            ask(worker, f"Extract the shipment as JSON.\n\n{text}", grammar) for text in SHIPMENTS
        ],
    }


def chats(worker: Worker) -> dict[str, list[GenerationRequest]]:
    return {
        name: [ask(worker, text, temperature=temperature, seed=0) for text in CHATS]
        for name, temperature in (("greedy", 0), ("temperature 0.7", 0.7))
    }


def measure(arguments: argparse.Namespace, tasks, **settings) -> dict[str, dict]:
    """Requests run one at a time, prompts included, with no help from the prefix cache."""
    results = {}
    masks = partial(LocalMasks, pod=InProcessPod)
    with start_worker(arguments, masks, prefix_cache=False, **settings) as worker:
        for name, requests in tasks(worker).items():
            run(worker, [replace(requests[0], sampling=SamplingParams(max_tokens=4))])
            before = worker.stats()
            rounds = [[run(worker, [each]) for each in requests] for _ in range(arguments.repeats)]
            after = worker.stats()
            results[name] = {
                "bits": (worker.info.fingerprint, [(r.outputs, r.logprobs) for r in rounds[0]]),
                "seconds": statistics.median(sum(each.seconds for each in runs) for runs in rounds),
                "per_pass": (after.output_tokens - before.output_tokens)
                / (after.steps - before.steps),
            }
    return results


def gain(arguments: argparse.Namespace, tasks, **drafting) -> dict[str, dict]:
    on, off = measure(arguments, tasks, **drafting), measure(arguments, tasks, speculation=False)
    for name in on:
        if on[name]["bits"] != off[name]["bits"]:
            sys.exit(f"Speculation changed the output of {name}.")
    return {
        name: {
            "tokens_per_pass": round(on[name]["per_pass"], 2),
            "seconds_off": round(off[name]["seconds"], 2),
            "seconds_on": round(on[name]["seconds"], 2),
            "gain": round(off[name]["seconds"] / on[name]["seconds"], 2),
        }
        for name in on
    }


def time_steps(worker: Worker, repeats: int) -> tuple[float, float, list]:
    """One sequence's mean milliseconds and tokens a step, and its outputs.

    Random weights guess nothing, and drafting would stop. But at this temperature the shared noise
    picks nearly every token, so each step is a whole round and its check.
    """
    rng, times, tokens, outputs = random.Random(0), [], [], []
    for _ in range(repeats):
        result = run(worker, random_requests(worker, rng, 1, 128, 256, temperature=1000))
        steps = result.progress[6:-2]  # Without the prompt, and the last round, which is cut.
        times.append(1000 * (steps[-1][0] - steps[0][0]) / (len(steps) - 1))
        tokens.append((steps[-1][1] - steps[0][1]) / (len(steps) - 1))
        outputs.append(result.outputs)
    return statistics.median(times), statistics.median(tokens), outputs


def cost(arguments: argparse.Namespace, **drafting) -> dict[str, dict]:
    with start_worker(arguments, **drafting) as worker:
        round_ms, tokens, outputs = time_steps(worker, arguments.repeats)
    with start_worker(arguments, speculation=False) as worker:
        step_ms, _, expected = time_steps(worker, arguments.repeats)
    if outputs != expected:
        sys.exit("Speculation changed the output.")
    figures = {"step_ms": step_ms, "round_ms": round_ms, "tokens_per_round": tokens}
    figures["plain_steps"] = round_ms / step_ms
    return {"cost": {name: round(value, 3) for name, value in figures.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "what", nargs="?", choices=["ngrams", "acceptance", "cost"], default="ngrams"
    )
    add_model_arguments(parser)
    drafter = parser.add_mutually_exclusive_group()
    drafter.add_argument("--draft-model", help="a folder or a hub id")
    drafter.add_argument("--draft-shape", choices=SHAPES, help="with random weights, for cost")
    drafter.add_argument("--mtp", action="store_true", help="the model's own MTP layer")
    parser.add_argument("--tokens", type=int, help="in a draft; default: 4, or 3 with --mtp")
    arguments = parser.parse_args()
    if (arguments.what == "ngrams") == any(
        (arguments.draft_model, arguments.draft_shape, arguments.mtp)
    ):
        parser.error("acceptance and cost need a model that drafts, and n-grams take none")
    if arguments.what != "cost":
        arguments.model = arguments.model or "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as scratch:
        drafting = {"spec_model": arguments.draft_model, "spec_tokens": arguments.tokens}
        if arguments.draft_shape:
            drafting["spec_model"] = str(write_shape(arguments.draft_shape, Path(scratch)))
        if arguments.mtp:
            drafting["spec_method"] = "mtp"
        if arguments.what == "cost":
            figures = cost(arguments, **drafting)
        else:
            tasks = chats if arguments.what == "acceptance" else repetitive_tasks
            figures = gain(arguments, tasks, **drafting)
    for name, each in figures.items():
        print(name, each)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
