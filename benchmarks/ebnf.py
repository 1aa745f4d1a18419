"""The time of a step under grammars for SQL, arithmetic and patches.

python benchmarks/ebnf.py TOKENIZER [--llguidance] [--outputs N]

A step is one mask and one advance, in this thread's CPU time. Each grammar gets a new compiler,
which then follows 2 N different outputs. The engines take turns by output.

first   the first output, with nothing cached
cold    the first N outputs, that one included
warm    the next N outputs, which it has not seen before

llguidance's matcher is compiled once and copied for each output, as servers do. With it, the run
exits 1 if our cold or warm mean is above its own.
"""

import argparse
import gc
import json
import random
import sys
from pathlib import Path
from time import thread_time
from typing import Any

import numpy as np
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.ebnf_cases import CASES
from benchmarks.grammar import Llguidance, follow
from replique import GrammarCompiler
from replique.grammar_service.warmup import warm_up


def measure(engines: dict[str, Any], grammar: str, outputs: list[list[int]]) -> dict[str, Any]:
    starts, figures = {}, {}
    for name, engine in engines.items():
        began = thread_time()
        starts[name] = engine.grammar(grammar)
        figures[name] = {"compile_ms": round((thread_time() - began) * 1e3, 1)}
    steps: dict[str, list[list[float]]] = {name: [] for name in engines}
    for tokens in outputs:
        for name, start in starts.items():
            steps[name].append([])
            if not follow(start.copy(), tokens, steps[name][-1]):
                raise SystemExit(f"{name} refused a valid output.")
    half = len(outputs) // 2
    for name, each in steps.items():
        first, cold, warm = (
            np.concatenate(run) * 1e6 for run in (each[:1], each[:half], each[half:])
        )
        figures[name] |= {
            "first_us": round(first.mean()),
            "cold_us": round(cold.mean(), 1),
            "warm_us": round(warm.mean(), 1),
            "cold_p99_us": round(np.percentile(cold, 99)),
            "slowest_ms": round(cold.max() / 1e3, 1),
            "cold_steps": len(cold),
        }
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("--llguidance", action="store_true", help="run it on the same outputs")
    parser.add_argument("--outputs", type=int, default=100, help="N")
    arguments = parser.parse_args()
    folder, is_slower = arguments.tokenizer, False
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    warm_up()
    for name, case in CASES.items():
        engines: dict[str, Any] = {"replique": GrammarCompiler.from_tokenizer(folder)}
        end, rng = engines["replique"].vocabulary.eos_token_ids[0], random.Random(0)
        if arguments.llguidance:
            engines["llguidance"] = Llguidance(folder, end)
        texts = [case.text(rng) for _ in range(2 * arguments.outputs)]
        outputs = [[*tokenizer.encode(text, add_special_tokens=False).ids, end] for text in texts]
        gc.collect()
        gc.freeze()
        figures = measure(engines, case.grammar, outputs)
        for engine, row in figures.items():
            print(json.dumps({"grammar": name, "engine": engine, **row}), flush=True)
            is_slower |= any(figures["replique"][key] > row[key] for key in ("cold_us", "warm_us"))
    return int(is_slower)


if __name__ == "__main__":
    sys.exit(main())
