"""What options cost a decode step: sampling, grammars through pods, drafts and verification.

python benchmarks/decode.py [--tokenizer FOLDER --schemas CASES.jsonl [--pods N]] [--json FILE]

With a tokenizer and a file of {"schema": ...} lines it measures grammars, and otherwise the rest.
"""

import argparse
import json
import random
import statistics
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.harness import add_model_arguments, random_requests, run, start_worker
from replique.core.constraints import Choice, Concat, GrammarSpec, JsonSchema, Repeat
from replique.core.vocabulary import Vocabulary
from replique.errors import GrammarError
from replique.inference.drafting import drafter
from replique.inference.masks.remote import RemoteMasks
from replique.inference.worker import Worker
from replique.runtime.rpc import Security
from tests.support.mesh import start_grammar

SEQUENCES, PROMPT, STEPS = 64, 128, 256
rng = random.Random(0)


def decode_rate(worker: Worker, repeats: int, **sampling: Any) -> float:
    batches = (
        random_requests(worker, rng, SEQUENCES, PROMPT, STEPS, **sampling) for _ in range(repeats)
    )
    return statistics.median(run(worker, batch).decode_rate for batch in batches)


def endless_grammars(worker: Worker, cases: Path) -> list[GrammarSpec]:
    """One instance after another, so that every sequence is under its schema at every step."""
    grammars = []
    for line in cases.read_text().splitlines():
        instance = JsonSchema(json.dumps(json.loads(line)["schema"]))
        grammar = GrammarSpec(Repeat(Concat((instance, Choice(("\n",))))))
        try:
            run(worker, [replace(random_requests(worker, rng, 1, 1, 1)[0], grammar=grammar)])
        except GrammarError:
            continue
        grammars.append(grammar)
        if len(grammars) == SEQUENCES:
            return grammars
    sys.exit(f"{cases} has fewer than {SEQUENCES} schemas that compile.")


def grammar_figures(worker: Worker, cases: Path, repeats: int) -> dict[str, float]:
    vocabulary = Vocabulary.from_folder(worker.folder, worker.info.vocab_size)
    # Random weights would stay inside one string, under one mask. Favouring the quote keeps them
    # moving through the schema, where the mask changes at every step.
    bias = {vocabulary.tokens.index(b'"'): 100.0, **dict.fromkeys(vocabulary.eos_token_ids, -100.0)}
    grammars = endless_grammars(worker, cases)
    rates = []
    for _ in range(repeats):
        batch = random_requests(worker, rng, SEQUENCES, PROMPT, STEPS, logit_bias=bias)
        batch = [replace(each, grammar=one) for each, one in zip(batch, grammars, strict=True)]
        late = worker.stats().late_masks
        rates.append(run(worker, batch).decode_rate)
        late = worker.stats().late_masks - late
        print(f"{rates[-1]:,.0f} tokens/s, with {late} late masks", flush=True)
    return {"constrained_cold": rates[0], "constrained": statistics.median(rates)}


def draft_figures(worker: Worker, repeats: int) -> dict[str, float]:
    (request,) = random_requests(worker, rng, 1, PROMPT, 512)
    plain = run(worker, [request])
    drafted = replace(request, draft_ids=plain.outputs[request.request_id])
    salted = [replace(drafted, cache_salt=str(salt)) for salt in range(repeats)]
    verified = [run(worker, [each]) for each in salted]
    with patch.object(drafter, "MAX_GIVEN_DRAFT", 4):
        stepwise = run(worker, [drafted])
    if any(each.outputs != plain.outputs for each in (*verified, stepwise)):
        sys.exit("A draft changed the output.")
    return {
        "decode_step_ms": 1e3 / plain.decode_rate,
        "step_with_4_drafts_ms": 5e3 / stepwise.decode_rate,
        "generate_512_ms": 1e3 * plain.seconds,
        "verify_512_ms": 1e3 * statistics.median(each.seconds for each in verified),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--schemas", type=Path)
    parser.add_argument("--pods", type=int, default=1)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        masks = None
        if arguments.schemas:
            pods = [stack.enter_context(start_grammar(wait=False)) for _ in range(arguments.pods)]
            addresses = [pod.wait_ready().address for pod in pods]
            masks = partial(RemoteMasks, addresses=addresses, security=Security())
        worker = stack.enter_context(start_worker(arguments, masks, speculation=False))
        figures = {"greedy": decode_rate(worker, arguments.repeats)}
        if arguments.schemas:
            figures |= grammar_figures(worker, arguments.schemas, arguments.repeats)
        else:
            sampling = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
            figures["sampled"] = decode_rate(worker, arguments.repeats, **sampling)
            figures |= draft_figures(worker, arguments.repeats)
    report = json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2)
    print(report)
    if arguments.json:
        arguments.json.write_text(report + "\n")


if __name__ == "__main__":
    main()
