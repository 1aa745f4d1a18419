"""One page of metrics for all the gateways on a port, whichever of them a scraper reaches."""

import asyncio
from collections.abc import Iterable

import httpx
from prometheus_client.utils import floatToGoString

from replique.errors import UnavailableError

_TIMEOUT_SECONDS = 10
_ADDED_GAUGES = (
    "replique_gateway_open_requests",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "process_resident_memory_bytes",
    "process_virtual_memory_bytes",
)
"""The other gauges describe the workers, or one process."""
_START_TIMES = ("_created", "process_start_time_seconds")
"""The earliest stands. One that changed with the gateway reached would look like a restart."""


async def fetch_pages(ports: Iterable[int], api_key: str | None) -> list[str]:
    """All or none: totals that lacked a gateway would look like a restart."""
    headers = {b"x-api-key": api_key.encode()} if api_key else {}
    # Plain HTTP, so loading certificates would only block the event loop.
    client = httpx.AsyncClient(verify=False, trust_env=False, timeout=_TIMEOUT_SECONDS)
    try:
        async with client:
            urls = (f"http://127.0.0.1:{port}/metrics" for port in ports)
            replies = await asyncio.gather(*(client.get(url, headers=headers) for url in urls))
        return [reply.raise_for_status().text for reply in replies]
    except httpx.HTTPError:
        raise UnavailableError("Another gateway gave no metrics; try again.") from None


def merge_pages(pages: Iterable[str]) -> str:
    """Counters and histograms add up. Other values are those of the first page that has them."""
    families: dict[str, dict[str, float]] = {}
    for page in pages:
        for block in f"\n{page}".split("\n# HELP ")[1:]:
            meaning, declaration, *lines = block.rstrip("\n").split("\n")
            *_, name, kind = declaration.split()
            samples = families.setdefault(f"# HELP {meaning}\n{declaration}\n", {})
            for series, _, value in (line.rpartition(" ") for line in lines):
                if series not in samples:
                    samples[series] = float(value)
                elif kind != "gauge" or name in _ADDED_GAUGES:
                    samples[series] += float(value)
                elif name.endswith(_START_TIMES):
                    samples[series] = min(samples[series], float(value))
    return "".join(
        heading + "".join(f"{series} {floatToGoString(value)}\n" for series, value in found.items())
        for heading, found in families.items()
    )
