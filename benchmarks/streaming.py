"""Speed through HTTP with streaming, on the workloads of serving.py, against a running server.

python benchmarks/streaming.py URL [--only mid throughput] [--json FILE]

Prompts are distinct random token ids, sent all at once. The rate is output tokens over the whole
wall time. The time between tokens is that between a stream's chunks. Random weights repeat
themselves, so serve them with --disable-speculation, which is how serving.py runs.
"""

import argparse
import asyncio
import json
import os
import random
import re
import sys
import time
from itertools import pairwise
from pathlib import Path

import httpx
import uvloop

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.http_client import completion_request, milliseconds_at, send_all

WORKLOADS = {"mid": (32, 1024, 256), "throughput": (256, 1024, 256), "short": (256, 128, 128)}
_PROMPT_TOKENS = range(32, 512)  # In every vocabulary. Which tokens they are costs nothing.
_START_SECONDS = 300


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


def served_model(url: str, api_key: str | None) -> str:
    """The model's name, once the server is healthy. It may still be loading."""
    deadline = time.monotonic() + _START_SECONDS
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    with httpx.Client(base_url=url, headers=headers, timeout=30, trust_env=False) as client:
        while True:
            try:
                client.get("/health").raise_for_status()
                break
            except httpx.HTTPError as error:
                if time.monotonic() > deadline:
                    sys.exit(f"{url} is not healthy after {_START_SECONDS} s: {error}")
                time.sleep(0.25)
        return client.get("/v1/models").raise_for_status().json()["data"][0]["id"]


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
    arguments.url = arguments.url.rstrip("/").removesuffix("/v1")
    names = ",".join(arguments.only).split(",")
    for name in names:
        if name not in WORKLOADS and not re.fullmatch(r"\d+x\d+x\d+", name):
            parser.error(f"--only: {name!r} is neither {', '.join(WORKLOADS)} nor like 8x256x64")
    arguments.model = served_model(arguments.url, arguments.api_key)

    figures = uvloop.run(measure_all(arguments, names))
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
