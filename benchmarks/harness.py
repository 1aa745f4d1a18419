"""Driving a worker in this process, for the benchmarks that leave HTTP out."""

import argparse
import queue
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.shapes import SHAPES, write_shape
from benchmarks.workloads import Workload
from replique.core.request import GenerationRequest, SamplingParams, TokenEvent, TokenLogprobs
from replique.inference.config import WorkerConfig
from replique.inference.masks.source import MaskSourceFactory
from replique.inference.worker import Worker


@dataclass
class Run:
    seconds: float = 0.0
    outputs: dict[str, list[int]] = field(default_factory=dict)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    progress: list[tuple[float, int]] = field(default_factory=list)
    """After each step: the time, and the output tokens so far."""
    all_started: int = 0
    """The entry of `progress` at which every request had its first token."""
    first_ended: int = 0

    @property
    def decode_rate(self) -> float:
        """Tokens a second while every request was decoding."""
        start, before = self.progress[self.all_started]
        end, after = self.progress[self.first_ended]
        return (after - before) / (end - start)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="default: a shape with random weights")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--fp8", action="store_true", help="that shape as FP8 in blocks")
    parser.add_argument("--int4", action="store_true", help="that shape as GPTQ int4")
    parser.add_argument("--kv-cache-dtype", choices=("auto", "fp8"), default="auto")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer folder for that shape")
    parser.add_argument("--repeats", type=int, default=3, help="the median of these is reported")
    parser.add_argument("--json", type=Path, help="write the figures here too")


@contextmanager
def chosen_model(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The settings that name it."""
    cache = {"kv_cache_dtype": arguments.kv_cache_dtype}
    if arguments.model:
        yield {"model": arguments.model, **cache}
        return
    with tempfile.TemporaryDirectory() as scratch:
        options = {name: getattr(arguments, name) for name in ("int4", "fp8", "tokenizer")}
        write_shape(arguments.shape, Path(scratch), **options)
        yield {"model": scratch, "load_format": "dummy", **cache}


@contextmanager
def start_worker(
    arguments: argparse.Namespace, masks: MaskSourceFactory | None = None, **settings: Any
) -> Iterator[Worker]:
    with chosen_model(arguments) as model:
        config = WorkerConfig(**model, **settings)
        started = time.perf_counter()
        with Worker(config, masks, progress=False) as worker:
            print(f"The worker started in {time.perf_counter() - started:.1f} s", flush=True)
            yield worker


def random_requests(
    worker: Worker, rng: random.Random, count: int, prompt: int, output: int, **sampling: Any
) -> list[GenerationRequest]:
    """Distinct random prompts, so that the prefix cache never helps. Greedy unless told."""
    return requests_for(worker, rng, Workload(count, prompt, output), **sampling)


def requests_for(
    worker: Worker, rng: random.Random, workload: Workload, **sampling: Any
) -> list[GenerationRequest]:
    usual = {"temperature": workload.temperature, "max_tokens": workload.output_tokens}
    sampling = {**usual, "ignore_eos": True, **sampling}
    return [
        GenerationRequest(str(index), prompt, SamplingParams(seed=index, **sampling))
        for index, prompt in enumerate(workload.draw(rng, worker.info.vocab_size))
    ]


def run(worker: Worker, requests: Sequence[GenerationRequest]) -> Run:
    """Submit all requests at once, and time them until the last token."""
    steps: queue.SimpleQueue[list[TokenEvent]] = queue.SimpleQueue()
    result, unfinished, tokens = Run(), len(requests), 0
    started = time.perf_counter()
    channel = worker.connect(steps.put)
    for request in requests:
        channel.submit(request)
    while unfinished:
        events = steps.get()
        result.all_started += len(result.outputs) < len(requests)
        result.first_ended += unfinished == len(requests)
        for event in events:
            if event.error:
                raise event.error
            if event.token_ids:
                result.outputs.setdefault(event.request_id, []).extend(event.token_ids)
            result.logprobs += event.logprobs
            tokens += len(event.token_ids)
            unfinished -= event.finish_reason is not None
        result.progress.append((time.perf_counter() - started, tokens))
    result.seconds = time.perf_counter() - started
    result.all_started -= 1
    result.first_ended -= 1
    return result
