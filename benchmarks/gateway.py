"""What one gateway process can carry, and what overload does to it.

python benchmarks/gateway.py [--only streams overload] [--json FILE]

streams   holds 1,000 streams open, fed by a worker with no model at a set pace, and divides the
          tokens by the gateway's CPU time. It detokenises with SmolLM2's vocabulary.
overload  sends waves of ten times what a real worker on a tiny model can hold, and reads both
          processes' memory after each. Then the clients hang up, and it times the worker's pages.
"""

import argparse
import asyncio
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import uvloop

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks.http_client import completion_request, milliseconds_at, send_all
from tests.support import mesh
from tests.support.checkpoints import write_checkpoint


def requests_for(gateway: mesh.Service, count: int, max_tokens: int) -> list[bytes]:
    prompts = (random.choices(range(32, 512), k=128) for _ in range(count))
    return [completion_request(gateway.url, gateway.model, each, max_tokens) for each in prompts]


def cpu_seconds(service: mesh.Service) -> float:
    return sum(psutil.Process(service.pid).cpu_times()[:2])


async def cores_used(service: mesh.Service, seconds: float) -> float:
    before = cpu_seconds(service)
    await asyncio.sleep(seconds)
    return (cpu_seconds(service) - before) / seconds


def mebibytes(service: mesh.Service) -> int:
    return psutil.Process(service.pid).memory_info().rss >> 20


async def streams(arguments: argparse.Namespace) -> dict[str, Any]:
    pace = ("--step-seconds", arguments.step_seconds, "--vocab-size", 49152)
    with (
        mesh.start_scripted_worker(*pace, copies=arguments.workers) as workers,
        mesh.start_gateway(mesh.SMOL_MODEL, workers) as gateway,
    ):
        mesh.wait_until(
            lambda: gateway.metric("replique_gateway_workers", state="serving") == arguments.workers
        )
        idle_cores = await cores_used(gateway, seconds=5)
        requests = requests_for(gateway, arguments.streams, arguments.tokens)
        began, cpu_before = time.perf_counter(), cpu_seconds(gateway)
        opened = await send_all(gateway.url, requests)
        await asyncio.gather(*(stream.ended for stream in opened))
        seconds, cpu = time.perf_counter() - began, cpu_seconds(gateway) - cpu_before
        memory = mebibytes(gateway)

    tokens = sum(stream.output_tokens() for stream in opened)
    first_end = min(stream.arrivals[-1] for stream in opened)
    gaps = [b - a for stream in opened for a, b in pairwise(stream.arrivals)]
    return {
        "streams_open_at_once": sum(stream.arrivals[0] < first_end for stream in opened),
        "tokens_per_second": round(tokens / seconds),
        "tokens_per_cpu_second": round(tokens / cpu),
        # Above 1, the gateway was behind and merged tokens, which flatters the figure above.
        "tokens_per_event": round(tokens / sum(stream.events for stream in opened), 2),
        "between_tokens_p99_ms": milliseconds_at(gaps, 0.99),
        "gateway_mib": memory,
        "idle_cores": round(idle_cores, 3),
    }


async def overload(arguments: argparse.Namespace) -> dict[str, Any]:
    limits = ("--max-num-seqs", 4, "--max-queued-requests", arguments.queue, "--threads", 1)
    cache = ("--device", "cpu", "--kv-cache-tokens", 2**14)
    with tempfile.TemporaryDirectory() as scratch:
        model = write_checkpoint(Path(scratch), max_position_embeddings=2**14)
        with (
            mesh.start_worker(model, (), *limits, *cache) as worker,
            mesh.start_gateway(model, worker) as gateway,
        ):
            mesh.wait_until_healthy(gateway)
            waves = [
                await wave(gateway, worker, 10 * arguments.queue) for _ in range(arguments.waves)
            ]
    return {name: [each[name] for each in waves] for name in waves[0]}


async def wave(gateway: mesh.Service, worker: mesh.Service, size: int) -> dict[str, int]:
    # Accepted requests are too long to finish, so that the queue stays full.
    opened = await send_all(gateway.url, requests_for(gateway, size, 16_000))
    statuses = Counter(await asyncio.gather(*(stream.status for stream in opened)))
    figures = {
        "accepted": statuses.pop(200, 0),
        "refused_with_429": statuses.pop(429, 0),
        "with_retry_after": sum(b"retry-after" in stream.headers for stream in opened),
        "other_statuses": statuses.total(),
        "gateway_mib": mebibytes(gateway),
        "worker_mib": mebibytes(worker),
    }
    hung_up = time.perf_counter()
    for stream in opened:
        stream.hang_up()
    await asyncio.gather(*(stream.ended for stream in opened))
    gauges = "replique_worker_waiting_requests", "replique_worker_kv_cache_used_pages"
    mesh.wait_until(lambda: not any(map(worker.metric, gauges)))
    return figures | {"pages_freed_after_ms": round(1000 * (time.perf_counter() - hung_up))}


def main() -> None:
    experiments = {"streams": streams, "overload": overload}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=experiments, default=list(experiments))
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=1, help="that share the streams")
    parser.add_argument("--tokens", type=int, default=256, help="of each stream")
    parser.add_argument("--step-seconds", type=float, default=0.08, help="the worker's pace")
    parser.add_argument("--queue", type=int, default=256, help="the worker's queue limit")
    parser.add_argument("--waves", type=int, default=8)
    parser.add_argument("--json", type=Path, help="write the figures here too")
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))

    figures = {}
    for name in arguments.only:
        figures[name] = uvloop.run(experiments[name](arguments))
        print(name, *(f"  {key}: {value}" for key, value in figures[name].items()), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
