"""Speed through HTTP with streaming, on the workloads of serving.py, against a running server.

python benchmarks/streaming.py URL [--only mid throughput] [--json FILE]

Prompts are distinct random token ids, sent all at once. The rate is output tokens over the whole
wall time. The time between tokens is that between a stream's chunks.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import time
from itertools import pairwise
from pathlib import Path

import httpx
import uvloop

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.http_client import completion_request, milliseconds_at, send_all

WORKLOADS = {"mid": (32, 1024, 256), "throughput": (256, 1024, 256)}
_PROMPT_TOKENS = range(32, 512)  # In every vocabulary. Which tokens they are costs nothing.


async def measure(arguments: argparse.Namespace, shape: tuple[int, int, int]) -> dict[str, float]:
    sequences, prompt, output = shape
    # Unseeded, so that a second run against one server finds nothing in its prefix cache.
    prompts = [random.choices(_PROMPT_TOKENS, k=prompt) for _ in range(sequences)]
    requests = [
        completion_request(arguments.url, arguments.model, each, output, arguments.api_key)
        for each in prompts
    ]
    began = time.perf_counter()
    streams = await send_all(arguments.url, requests)
    await asyncio.gather(*(stream.ended for stream in streams))
    seconds = time.perf_counter() - began

    tokens = sum(stream.output_tokens() for stream in streams)
    if tokens != sequences * output:
        raise RuntimeError(f"the server gave {tokens} tokens, not {sequences * output}")
    firsts = [stream.arrivals[0] - stream.sent for stream in streams]
    gaps = [b - a for stream in streams for a, b in pairwise(stream.arrivals)] or [0.0]
    return {
        "tokens_per_second": round(tokens / seconds, 1),
        "first_token_p50_ms": milliseconds_at(firsts, 0.5),
        "first_token_p99_ms": milliseconds_at(firsts, 0.99),
        "between_tokens_p50_ms": milliseconds_at(gaps, 0.5),
        "between_tokens_p99_ms": milliseconds_at(gaps, 0.99),
    }


async def measure_all(
    arguments: argparse.Namespace, names: list[str]
) -> dict[str, dict[str, float]]:
    await measure(arguments, (8, 512, 8))
    figures = {}
    for name in names:
        shape = WORKLOADS.get(name) or tuple(map(int, name.split("x")))
        runs = [await measure(arguments, shape) for _ in range(arguments.repeats)]
        figures[name] = sorted(runs, key=lambda run: run["tokens_per_second"])[len(runs) // 2]
        print(name, *(f"{key}={value}" for key, value in figures[name].items()), flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="as in http://127.0.0.1:8000")
    parser.add_argument(
        "--only",
        nargs="+",
        default=list(WORKLOADS),
        metavar="WORKLOAD",
        help="a name, or sequences, prompt and output tokens as in 8x256x64",
    )
    parser.add_argument("--repeats", type=int, default=3, help="the median run is reported")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    arguments = parser.parse_args()
    arguments.api_key = os.environ.get("REPLIQUE_API_KEY")
    headers = {"Authorization": f"Bearer {arguments.api_key}"} if arguments.api_key else {}
    models = httpx.get(f"{arguments.url}/v1/models", headers=headers).raise_for_status()
    arguments.model = models.json()["data"][0]["id"]

    figures = uvloop.run(measure_all(arguments, ",".join(arguments.only).split(",")))
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
