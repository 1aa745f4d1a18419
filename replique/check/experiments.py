"""The experiments. Each sends requests alone, then among others, and pairs up the replies."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from replique.check.client import Reply

Body = dict[str, Any]

_CONVERSATION = (
    ("system", "You are a travel guide. Answer at length."),
    ("user", "来月、京都に三日間行きます。おすすめの場所を教えてください。"),
    ("assistant", "清水寺、伏見稲荷大社、そして嵐山の竹林がおすすめです。"),
    ("user", "ありがとう。Now plan all three days in English, hour by hour, and say why."),
)
_QUESTIONS = (
    "Explain how a bicycle's gears work.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A train covers 210 km in 2.5 hours. How far does it go in 4? Think step by step.",
    "Écris un court poème sur la mer, puis traduis-le en anglais.",
    "Compare renting and buying a home.",
    "Tell a story about a lighthouse keeper who is afraid of the dark.",
    "What causes the seasons? Describe an experiment that shows it.",
    "Give a recipe for lentil soup.",
)
_NOTE = "Note {}: the reader is curious and patient, and likes concrete examples. "


@dataclass(frozen=True, slots=True)
class Experiment:
    name: str
    description: str
    bodies: Sequence[Body]
    """Each is sent alone first, for reference."""
    copies: int
    """How often each is sent in a round under load."""
    rounds: int = 1


def plan(requests: int, max_tokens: int, concurrency: int) -> list[Experiment]:
    shared = {"max_tokens": max_tokens, "logprobs": True, "seed": 1}
    messages = [{"role": role, "content": content} for role, content in _CONVERSATION]
    chat = {"messages": messages, "temperature": 0, **shared}
    mixed = [{"messages": _question(index), **shared} for index in range(min(requests, 8))]
    greedy = {"temperature": 0, "top_k": 1, "repetition_penalty": 1.1}
    sampled = {"temperature": 0.8, "top_p": 0.95}
    load = f"alone and then from {concurrency} threads"
    copies = max(requests // 32, 1)
    return [
        Experiment(
            "drift",
            f"one chat at temperature 0, sent {requests} times from {concurrency} threads, twice",
            [chat],
            copies=requests,
            rounds=2,
        ),
        Experiment(
            "load",
            f"{len(mixed)} prompts with a repetition penalty, {load}",
            [body | greedy for body in mixed],
            copies,
        ),
        Experiment(
            "sampling",
            f"{len(mixed)} prompts sampled with a seed, {load}",
            [body | sampled | {"seed": seed} for seed, body in enumerate(mixed, start=1)],
            copies,
        ),
    ]


def perform(
    experiment: Experiment, chat: Callable[[Body], Reply], concurrency: int
) -> list[tuple[Reply, Reply]]:
    """Each reply under load, after the reply that the same request got alone."""
    under_load = list(experiment.bodies) * experiment.copies
    total = len(experiment.bodies) + len(under_load) * experiment.rounds
    pairs: list[tuple[Reply, Reply]] = []
    with tqdm(total=total, desc=experiment.name, leave=False, disable=None) as progress:

        def send(body: Body) -> Reply:
            reply = chat(body)
            progress.update()
            return reply

        alone = [send(body) for body in experiment.bodies] * experiment.copies
        with ThreadPoolExecutor(concurrency) as threads:
            for _ in range(experiment.rounds):
                pairs += zip(alone, threads.map(send, under_load), strict=True)
    return pairs


def _question(index: int) -> list[dict[str, str]]:
    """Prompts of unlike lengths, so that prefill and decode share steps."""
    notes = "".join(_NOTE.format(index + number) for number in range(index * 5 % 8))
    return [{"role": "user", "content": notes + _QUESTIONS[index]}]
