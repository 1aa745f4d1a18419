"""A pod's memory and garbage collections while thousands of distinct schemas pass through it.

python benchmarks/pod_memory.py TOKENIZER [--cases FILE]

It exits 1 if the pod ever holds more than 1.5 times its cache budget above idle, or if a garbage
collection takes more than 50 ms of CPU time. At the end it times the refusal of a schema past each
limit.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it runs from a bare checkout.

from benchmarks import pod_load
from replique.core.vocabulary import Vocabulary
from replique.grammar_service.compiler.limits import Limits

MEGABYTE = 2**20
SESSIONS_AT_ONCE = 25
MAX_PAUSE_SECONDS = 0.05


def variant(schema: Any, number: int) -> Any:
    """Give every object a key of its own, so that no two variants share their structure."""
    if isinstance(schema, list):
        return [variant(each, number) for each in schema]
    if not isinstance(schema, dict):
        return schema
    varied = {keyword: variant(value, number) for keyword, value in schema.items()}
    if isinstance(varied.get("properties"), dict) and "type" in varied:
        varied["properties"] = {f"key {number}": {"const": f"v{number}"}} | varied["properties"]
    return varied


def past_limits() -> dict[str, Any]:
    """For each of the compiler's limits on its input, a schema beyond it."""
    limits = Limits()
    nested: Any = {}
    for _ in range(3 * limits.depth):
        nested = {"items": nested}
    split = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(20)]
    keys = {str(key): {"maximum": key} for key in range(limits.source_bytes // 32)}
    return {
        "source_bytes": {"const": "a" * limits.source_bytes},
        "depth": nested,
        "alternatives": {"type": "object", "allOf": split},
        "compile_work": {"properties": keys},
    }


def seconds_to_refuse(client: pod_load.Client, pod: pod_load.Pod, limit: str, schema: Any) -> str:
    spec = pod_load.as_served(schema)
    began, cpu = time.monotonic(), pod_load.cpu_seconds(pod.pid)
    client.open(spec)
    client.source.flush()
    failed = client.source.poll(60).failed
    if not (failed and limit in str(failed[0][1])):
        raise SystemExit(f"A schema past {limit} was not refused for that: {failed}")
    return f"{time.monotonic() - began:.2f} ({pod_load.cpu_seconds(pod.pid) - cpu:.2f} of CPU)"


def samples(address: str, name: str) -> dict[str, float]:
    """A gauge's value under "", or a histogram's cumulative counts by their upper bounds."""
    text = httpx.get(f"http://{address}/metrics", trust_env=False, timeout=60).text
    found = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {each.labels.get("le", ""): each.value for each in found if each.name == name}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    pod_load.add_input_arguments(parser)
    parser.add_argument("--variants", type=int, default=5000)
    parser.add_argument("--tokens", type=int, default=50)
    parser.add_argument("--budget", type=int, default=256, help="the cache's, in MB")
    parser.add_argument("--redis-url")
    arguments = parser.parse_args()
    schemas = [each for each in pod_load.load_schemas(arguments.cases) if isinstance(each, dict)]
    flags = [f"--grammar-cache-bytes={arguments.budget * MEGABYTE}"]
    flags += [f"--redis-url={arguments.redis_url}"] if arguments.redis_url else []
    metrics = pod_load.free_address()

    with pod_load.start_pods(1, f"--metrics-listen={metrics}", *flags) as pods:
        client = pod_load.Client(Vocabulary.from_folder(arguments.tokenizer), pods)
        process = psutil.Process(pods[0].pid)
        idle, began, tokens, above_idle = process.memory_info().rss, time.monotonic(), 0, []
        for first in range(0, arguments.variants, SESSIONS_AT_ONCE):
            specs = [
                pod_load.as_served(
                    variant(schemas[number % len(schemas)], number) | {"title": str(number)}
                )
                for number in range(first, min(first + SESSIONS_AT_ONCE, arguments.variants))
            ]
            tokens += sum(map(len, client.walk(specs, arguments.tokens, seed=first)))
            above_idle.append(round((process.memory_info().rss - idle) / MEGABYTE))
        seconds = round(time.monotonic() - began)
        cache_bytes = samples(metrics, "replique_grammar_cache_bytes")[""]
        refusals = {
            limit: seconds_to_refuse(client, pods[0], limit, schema)
            for limit, schema in past_limits().items()
        }
        pauses = samples(metrics, "replique_grammar_gc_seconds_bucket")
        client.source.shutdown()

    tenths = [above_idle[max(0, len(above_idle) * tenth // 10 - 1)] for tenth in range(1, 11)]
    has_long_pause = pauses[str(MAX_PAUSE_SECONDS)] < pauses["+Inf"]
    figures = {
        "variants": arguments.variants,
        "refused": client.refusals,
        "tokens": tokens,
        "seconds": seconds,
        "cache_mb": round(cache_bytes / MEGABYTE),
        "collections": pauses["+Inf"],
        "collections_over_ms": {
            ms: pauses["+Inf"] - pauses[str(ms / 1000)] for ms in (5, 10, 25, 50)
        },
        "idle_mb": round(idle / MEGABYTE),
        "mb_above_idle_after_each_tenth": " ".join(map(str, tenths)),
        "most_mb_above_idle": max(above_idle),
        "allowed_mb_above_idle": 1.5 * arguments.budget,
        "seconds_to_refuse": refusals,
    }
    pod_load.report(figures, arguments.json)
    return int(max(above_idle) > 1.5 * arguments.budget or has_long_pause)


if __name__ == "__main__":
    sys.exit(main())
