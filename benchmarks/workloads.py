"""The traffic that the serving benchmarks send, as random token ids."""

import random
from typing import NamedTuple


class Workload(NamedTuple):
    prompts: int
    own_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    """With which every prompt begins."""
    copies: int = 1
    """How often each prompt is sent."""
    temperature: float = 0
    counts_prompt: bool = False
    """Whether its figure counts prompt tokens, instead of output tokens."""

    @property
    def sequences(self) -> int:
        return self.prompts * self.copies

    @property
    def prompt_tokens(self) -> int:
        return self.shared_tokens + self.own_tokens

    @property
    def counted_tokens(self) -> int:
        return self.sequences * (self.prompt_tokens if self.counts_prompt else self.output_tokens)

    def draw(self, rng: random.Random, vocab_size: int) -> list[list[int]]:
        """New prompts each time, so that every run finds the prefix cache cold."""
        tokens = range(vocab_size)
        shared = rng.choices(tokens, k=self.shared_tokens)
        prompts = [shared + rng.choices(tokens, k=self.own_tokens) for _ in range(self.prompts)]
        return [prompt for prompt in prompts for _ in range(self.copies)]


WORKLOADS = {
    "latency": Workload(1, 128, 512),
    "long": Workload(1, 8192, 512),
    "mid": Workload(32, 1024, 256),
    "throughput": Workload(256, 1024, 256),
    "short": Workload(256, 128, 128),
    "prefill": Workload(32, 4096, 1, counts_prompt=True),
    "system": Workload(128, 64, 128, shared_tokens=8192),
    "rollouts": Workload(16, 2048, 256, copies=8, temperature=1),
    "far": Workload(1, 100_000, 128, counts_prompt=True),
}
