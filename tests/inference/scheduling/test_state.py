"""Which checkpoints of a recurrent state a chat's next turn finds."""

from itertools import count, product

import pytest

from replique.core.constraints import GrammarSpec, Regex
from replique.core.request import GenerationRequest, SamplingParams, WorkerInfo
from replique.inference.drafting.drafter import MAX_DRAFT
from replique.inference.scheduling.plan import Capacity, Sampled
from replique.inference.scheduling.scheduler import Scheduler
from replique.inference.scheduling.sequence import Sequence

MODEL = WorkerInfo("fake", vocab_size=10_000, max_model_len=1024, eos_token_ids=())
REPLIED = 7


class Server:
    """A scheduler whose model always replies with one token."""

    def __init__(self, page_size, blocks=500):
        pages = MODEL.max_model_len // page_size
        self.scheduler = Scheduler(Capacity(blocks, page_size, 4, 512, 64, pages, state_blocks=3))
        self._numbers = count()

    def add(self, prompt, output, grammar=None):
        request = GenerationRequest("", list(prompt), SamplingParams(max_tokens=output), grammar)
        self.scheduler.add(sequence := Sequence.start(next(self._numbers), request, MODEL))
        return sequence

    def finish(self, sequence, drafted=0):
        while not sequence.finished:
            plan = self.scheduler.plan({sequence.number: (REPLIED,) * drafted}, ())
            tokens = {piece.number: [REPLIED] * piece.samples for piece in plan.pieces}
            self.scheduler.commit(plan, Sampled(tokens))
        return sequence

    def recomputed(self, shared):
        return len(shared) - self.finish(self.add([*shared, *[9] * 40], 1)).cached_tokens


@pytest.mark.parametrize("page_size", [16, 64])
@pytest.mark.parametrize("grammar", [None, GrammarSpec(Regex("a*"))], ids=["free", "constrained"])
@pytest.mark.parametrize("drafted", [0, MAX_DRAFT])
def test_at_most_128_tokens_are_recomputed_wherever_a_turn_ends(page_size, grammar, drafted):
    for prompt, end in product((128, 135, 143, 144, 191), (*range(192, 202), 255, 256, 257, 272)):
        server = Server(page_size)
        first = server.finish(server.add(range(prompt), end - prompt, grammar), drafted)
        assert server.recomputed(first.tokens) <= 128, (prompt, end)


def test_a_prompts_checkpoint_outlasts_what_was_cached_during_its_reply():
    """A template that drops the reply's thinking resumes from there."""
    server = Server(16, blocks=100)
    first = server.add(range(160), 100)
    for other in range(1, 3):
        server.finish(server.add(range(1000 * other, 1000 * other + 400), 1))
    server.finish(first)
    server.finish(server.add(range(5000, 5600), 1))
    assert server.recomputed(range(160)) == 16
