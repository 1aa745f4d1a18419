"""The grammar compiler alone: what large counts cost, and the time of a step on real schemas.

python benchmarks/grammar.py TOKENIZER [--cases FILE [--llguidance] [--any-key-order]]

Times are this thread's CPU time. Everything starts cold, apart from the compiled loops.
"""

import argparse
import contextlib
import gc
import json
import re
import tracemalloc
from functools import partial
from pathlib import Path
from time import thread_time
from types import SimpleNamespace
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from replique import GrammarCompiler
from replique.grammar_service.warmup import warm_up

MEGABYTE = 2**20
NAMES = ["商业诉讼协议", "尽职调查报告", "仲裁档案", "Board minutes"]
WORD_COUNTS = (r"(\S+\s*){50,100}\.", r"(\w{1,20}\s*){50,100}\.", r"((\S+\s*){5,20},?){3,9}\.")


class Llguidance:
    """llguidance behind the few methods of ours that are timed."""

    def __init__(self, folder: Path, end: int) -> None:
        import llguidance

        self._kind = llguidance.LLMatcher
        self._tokenizer = llguidance.LLTokenizer(str(folder / "tokenizer.json"), eos_token=end)
        self._words = np.zeros(-(-self._tokenizer.vocab_size // 32), np.int32)
        self._buffer = self._words.ctypes.data, self._words.nbytes

    def json_schema(self, schema: Any) -> "Llguidance":
        return self._compile({"json_schema": schema})

    def grammar(self, source: str) -> "Llguidance":
        return self._compile({"lark_grammar": source})

    def _compile(self, definition: dict[str, Any]) -> "Llguidance":
        grammar = json.dumps({"grammars": [definition]})
        self._start = self._matcher = self._kind(self._tokenizer, grammar, log_level=0)
        if self._start.is_error():
            raise ValueError(self._start.get_error())
        return self

    def copy(self) -> "Llguidance":
        self._matcher = self._start.deep_copy()
        return self

    def mask(self) -> Any:
        self._matcher.unsafe_compute_mask_ptr(*self._buffer)
        return self._words

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


def follow(matcher: Any, tokens: list[int], seconds: list[float]) -> bool:
    """Whether every token is in its mask. Adds the time of each mask with its advance."""
    for token in tokens:
        began = thread_time()
        if not int(matcher.mask()[token >> 5]) >> token % 32 & 1:
            return False
        matcher.advance(token)
        seconds.append(thread_time() - began)
    return True


def long_array(folder: Path, tokenizer: Tokenizer, items: int, length: int) -> dict[str, float]:
    fields = {
        "name": {"type": "string", "maxLength": length},
        "risk_level": {"type": "integer", "minimum": 0, "exclusiveMaximum": 8},
    }
    item = {"type": "object", "properties": fields, "required": list(fields)}
    array = {"type": "array", "items": item, "minItems": items}
    schema = {"type": "object", "properties": {"list": array}, "required": ["list"]}
    values = [{"name": NAMES[at % 4], "risk_level": at % 8} for at in range(items)]
    text = json.dumps({"list": values}, ensure_ascii=False)
    tokens = tokenizer.encode(text, add_special_tokens=False).ids

    compiler = GrammarCompiler.from_tokenizer(folder)
    gc.collect()
    first, steps = run_array(compiler, schema, tokens)
    compiler = GrammarCompiler.from_tokenizer(folder)
    tracemalloc.start()  # It slows everything down, and so gets a run of its own.
    run_array(compiler, schema, tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        "first_mask_ms": round(first * 1e3, 1),
        "step_us": round(steps / len(tokens) * 1e6, 1),
        "peak_mb": round(peak / MEGABYTE, 1),
    }


def run_array(compiler: GrammarCompiler, schema: Any, tokens: list[int]) -> tuple[float, float]:
    began = thread_time()
    matcher = compiler.json_schema(schema)
    matcher.mask()
    ready = thread_time()
    for token in tokens:
        matcher.mask()
        matcher.advance(token)
    if not matcher.can_end():
        raise SystemExit("The array was not accepted.")
    return ready - began, thread_time() - ready


def counted_words(compiler: GrammarCompiler, tokenizer: Tokenizer, regex: str) -> dict[str, float]:
    words = re.findall("[A-Za-z]+", (Path(__file__).parents[1] / "LICENSE").read_text())
    tokens = tokenizer.encode(" ".join(words[:90]) + ".", add_special_tokens=False).ids
    steps: list[float] = []
    if not follow(compiler.regex(regex), tokens, steps):
        raise SystemExit("The words were not accepted.")
    return {
        "step_ms_mean": round(sum(steps) / len(steps) * 1e3, 2),
        "step_ms_max": round(max(steps) * 1e3),
    }


def run_case(engine: Any, case: dict[str, Any]) -> tuple[float, list[float]] | None:
    """The time to the first mask and of each step, if every instance is judged rightly."""
    with contextlib.suppress(ValueError):
        began, steps = thread_time(), list[float]()
        matcher = engine.json_schema(case["schema"])
        matcher.mask()
        first = thread_time() - began
        verdicts = [follow(matcher.copy(), test["tokens"], steps) for test in case["tests"]]
        if verdicts == [test["valid"] for test in case["tests"]]:
            return first, steps
    return None


def compare(engines: dict[str, Any], cases: list[dict[str, Any]]) -> dict[str, Any]:
    """The engines take turns by case, and are timed on the cases that all of them pass."""
    results = [{name: run_case(engine, case) for name, engine in engines.items()} for case in cases]
    figures = {}
    for name in engines:
        timed: list[Any] = [result[name] for result in results if all(result.values())]
        steps = np.concatenate([steps for _, steps in timed]) * 1e6
        figures[name] = {
            "passed": sum(result[name] is not None for result in results),
            "first_mask_ms_p50": round(float(np.median([first for first, _ in timed])) * 1e3, 2),
            "step_us_mean": round(float(steps.mean()), 1),
            "step_us_p99": round(float(np.percentile(steps, 99))),
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument(
        "--cases", type=Path, help='lines of {"schema": ..., "tests": [{"valid", "data"}, ...]}'
    )
    parser.add_argument("--llguidance", action="store_true", help="run it on the cases too")
    parser.add_argument("--any-key-order", action="store_true", help="compile the cases with it")
    arguments = parser.parse_args()
    folder = arguments.tokenizer
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    engines: dict[str, Any] = {"replique": GrammarCompiler.from_tokenizer(folder)}
    warm_up()
    if not arguments.cases:
        for size in ((100, 20), (10_000, 2000)):
            print(json.dumps({"items, length": size, **long_array(folder, tokenizer, *size)}))
        for regex in WORD_COUNTS:
            figures = counted_words(engines["replique"], tokenizer, regex)
            print(json.dumps({"regex": regex, **figures}))
        return
    end = engines["replique"].vocabulary.eos_token_ids[0]
    cases = [json.loads(line) for line in arguments.cases.read_bytes().splitlines()]
    cases = [case for case in cases if "schema" in case]
    for test in (test for case in cases for test in case["tests"]):
        text = json.dumps(test.pop("data"), ensure_ascii=False)
        test["tokens"] = [*tokenizer.encode(text, add_special_tokens=False).ids, end]
    if arguments.any_key_order:
        any_order = partial(engines["replique"].json_schema, any_key_order=True)
        engines["replique"] = SimpleNamespace(json_schema=any_order)
    if arguments.llguidance:
        engines["llguidance"] = Llguidance(folder, end)
    print(json.dumps(compare(engines, cases), indent=2))


if __name__ == "__main__":
    main()
