"""What it costs that 64 sequences are thinking, each with its own tools on offer.

python benchmarks/thinking.py --tokenizer FOLDER [--pods N] [--pod-only] [--json FILE]

It compares the decode rate with and without the grammar, in alternating runs. `--pod-only` needs
no GPU: it feeds a pod random tokens, and gives the CPU time of a step.
"""

import argparse
import gc
import random
import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks import pod_load
from benchmarks.harness import add_model_arguments, random_requests, run, start_worker
from replique.core.constraints import GrammarSpec
from replique.core.vocabulary import Vocabulary
from replique.frontend.tools import Toolbox
from replique.inference.masks.remote import RemoteMasks
from replique.runtime.rpc import Security
from replique.text.replies.grammar import PromptState
from replique.text.replies.hermes import Hermes
from replique.text.replies.reasoning import ReasoningMarkers
from replique.text.tokenizer import Tokenizer
from tests.support.mesh import start_grammar

SEQUENCES, TOOLS, PROMPT, STEPS = 64, 8, 128, 512


def thinking_grammars(folder: Path) -> list[GrammarSpec]:
    """As the gateway builds them for a prompt that ends with <think>, with a budget."""
    reply_format = Hermes(Tokenizer(folder), ReasoningMarkers("<think>", "</think>"))
    state = PromptState("<think>", reasoning="separate")
    schemas, grammars = pod_load.load_schemas(None), []
    for sequence in range(SEQUENCES):
        tools = [
            {"name": f"tool_{number}", "parameters": schemas[4 * sequence + number]}
            for number in range(TOOLS)
        ]
        constraint = reply_format.grammar(
            Toolbox.read(tools, "auto", True).choice, None, state
        ).constraint
        assert constraint is not None
        grammars.append(GrammarSpec(constraint, thinking_budget=2 * STEPS))
    return grammars


def decode_figures(arguments: argparse.Namespace) -> dict[str, float]:
    rng, grammars = random.Random(0), thinking_grammars(arguments.tokenizer)
    with ExitStack() as stack:
        pods = [stack.enter_context(start_grammar(wait=False)) for _ in range(arguments.pods)]
        addresses = [pod.wait_ready().address for pod in pods]
        masks = partial(RemoteMasks, addresses=addresses, security=Security())
        worker = stack.enter_context(start_worker(arguments, masks, speculation=False))
        plain_rates, rates = [], []
        for repeat in range(arguments.repeats):
            batch = random_requests(worker, rng, SEQUENCES, PROMPT, STEPS)
            plain = run(worker, batch)
            salted = [replace(each, cache_salt=str(repeat)) for each in batch]
            late = worker.stats().late_masks
            thinking = run(
                worker, [replace(a, grammar=b) for a, b in zip(salted, grammars, strict=True)]
            )
            if thinking.outputs != plain.outputs:
                sys.exit("The grammar changed the reasoning.")
            plain_rates.append(plain.decode_rate)
            rates.append(thinking.decode_rate)
            late = worker.stats().late_masks - late
            print(f"{rates[-1] / plain_rates[-1]:.1%}, with {late} late masks", flush=True)
    unconstrained, with_tools = statistics.median(plain_rates), statistics.median(rates)
    return {
        "unconstrained": round(unconstrained),
        "thinking": round(with_tools),
        "percent_kept": round(100 * with_tools / unconstrained, 1),
    }


def pod_figures(folder: Path) -> dict[str, float]:
    rng, vocabulary = random.Random(0), Vocabulary.from_folder(folder)
    tokens = [token for token, text in enumerate(vocabulary.tokens) if text and text != b"</think>"]
    with pod_load.start_pods(1) as pods:
        client = pod_load.Client(vocabulary, pods)
        sessions = list(map(client.open, thinking_grammars(folder)))

        def answers() -> None:
            missing = SEQUENCES
            while missing:
                ready, refused = client.exchange()
                if refused:
                    sys.exit("The pod refused a session.")
                missing -= len(ready)

        answers()
        gc.freeze()  # As a worker does.
        pod, worker = pod_load.cpu_seconds(pods[0].pid), time.process_time()
        for _ in range(STEPS):
            for session, token in zip(sessions, rng.choices(tokens, k=SEQUENCES), strict=True):
                client.source.advance(session, (token,))
            answers()
        pod, worker = pod_load.cpu_seconds(pods[0].pid) - pod, time.process_time() - worker
        client.source.shutdown()
    return {
        "pod_cpu_ms": round(1e3 * pod / STEPS, 2),
        "worker_cpu_ms": round(1e3 * worker / STEPS, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--pods", type=int, default=1)
    parser.add_argument("--pod-only", action="store_true")
    arguments = parser.parse_args()
    if arguments.tokenizer is None:
        parser.error("--tokenizer is required")
    figures = pod_figures(arguments.tokenizer) if arguments.pod_only else decode_figures(arguments)
    pod_load.report(figures, arguments.json)


if __name__ == "__main__":
    main()
