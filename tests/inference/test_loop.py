"""The step loop and scheduler against a fake device that keeps token ids in its pages."""

import random
import zlib
from array import array
from collections import Counter, deque

import pytest

from replique.core.constraints import GrammarSpec, Regex
from replique.core.request import GenerationRequest, SamplingParams, TokenLogprobs, WorkerInfo
from replique.errors import GrammarError
from replique.inference.grammars import Grammars
from replique.inference.loop import StepLoop
from replique.inference.masks.source import MaskUpdate, SessionMasks
from replique.inference.scheduling.drafter import Drafter
from replique.inference.scheduling.plan import Sampled
from replique.inference.scheduling.scheduler import Capacity, Scheduler
from replique.inference.scheduling.sequence import Sequence
from tests.support.worker import Reply

END = 0
MODEL = WorkerInfo("fake", vocab_size=64, max_model_len=64, eos_token_ids=(END,))
GRAMMAR, BROKEN_GRAMMAR = GrammarSpec(Regex("fine")), GrammarSpec(Regex("broken"))


def digest(tokens):
    return zlib.crc32(array("i", tokens).tobytes())


def mask_row(output):
    return digest(output) % 1000


def predict(context, mask):
    """Depends on every earlier token and on the mask, yet often repeats itself."""
    noise = digest([*context, mask])
    if noise % 97 == 0:
        return END
    return context[-2] if noise % 5 and len(context) > 1 else 1 + noise % 4


def expected_reply(request):
    tokens, sampling = list(request.prompt_ids), request.sampling
    reply = Reply(finish_reason="length")
    if sampling.prompt_logprobs is not None:
        scored = range(sampling.prompt_logprobs_start, len(tokens))
        reply.prompt_logprobs = [TokenLogprobs(tokens[at], digest(tokens[:at])) for at in scored]
    while len(reply.token_ids) < sampling.max_tokens:
        mask = mask_row(reply.token_ids) if request.grammar else -1
        reply.token_ids.append(predict(tokens + reply.token_ids, mask))
        if reply.token_ids[-1] == END:
            reply.finish_reason = "stop"
            break
    return reply


class FakeRunner:
    """Sees only what a plan says, and reads every context back through the page table.

    Like a GPU, it runs what was launched later, and then may go on without some masks.
    """

    def __init__(self, capacity, rng):
        self.capacity, self.rng, self.is_asynchronous = capacity, rng, rng.random() < 0.7
        self.cells, self.page_table, self.history = {}, {}, {}
        self.launched = deque()

    def cell(self, slot, position):
        page, offset = divmod(position, self.capacity.page_size)
        return self.page_table[slot, page], offset

    def context(self, slot, length):
        return [self.cells[self.cell(slot, position)] for position in range(length)]

    def launches_at_once(self, plan):
        return self.rng.random() < 0.8

    def forward(self, plan):
        assert sum(piece.count for piece in plan.pieces) <= self.capacity.step_tokens
        tokens, pages, contexts = {}, {}, []
        for sequence in plan.admitted:
            tokens |= {(sequence.slot, at): each for at, each in enumerate(sequence.tokens)}
        for sequence, before in plan.grown:
            added = enumerate(sequence.pages[before:], before)
            pages |= {(sequence.slot, index): page for index, page in added}

        def run():
            self.history |= tokens
            self.page_table |= pages
            for piece in plan.pieces:
                slot, drafted = piece.slot, enumerate(piece.draft, piece.end - len(piece.draft))
                self.history |= {(slot, at): token for at, token in drafted}
                for position in range(piece.start, piece.end):
                    self.cells[self.cell(slot, position)] = self.history[slot, position]
            contexts.extend(self.context(piece.slot, piece.end) for piece in plan.pieces)

        self.launched.append(run)
        return contexts

    def sample(self, plan, contexts):
        sampling = FakeSampling(self, plan, contexts)
        self.launched.append(sampling.run)
        if not self.is_asynchronous:
            sampling.read()
        return sampling


class FakeSampling:
    def __init__(self, runner, plan, contexts):
        self.runner, self.plan, self.contexts = runner, plan, contexts
        self.masks = {piece.sequence: piece.sequence.masks for piece in plan.pieces}
        self.sampled = None

    def post_masks(self):
        self.masks = {sequence: masks or sequence.masks for sequence, masks in self.masks.items()}
        return self.sampled is None and self.runner.rng.random() < 0.6

    def run(self):
        self.sampled = sampled = Sampled()
        for piece, context in zip(self.plan.pieces, self.contexts, strict=True):
            sequence, masks = piece.sequence, self.masks[piece.sequence]
            sampled.prompt_logprobs[sequence.number] = [
                TokenLogprobs(sequence.tokens[at], digest(context[:at])) for at in piece.scored
            ]
            tokens = []
            for row, at in enumerate(range(piece.end + 1 - piece.samples, piece.end + 1)):
                tokens.append(predict(context[:at], masks.rows[row] if masks else -1))
                self.runner.history[piece.slot, at] = tokens[-1]
            if masks or not sequence.request.grammar:
                sampled.tokens[sequence.number] = tokens

    def read(self):
        while self.sampled is None:
            self.runner.launched.popleft()()
        return self.sampled


class FakeMasks:
    """Answers late at random, cuts drafts short, and makes up forced tokens."""

    def __init__(self, rng):
        self.rng, self.outputs, self.unanswered = rng, {}, {}

    def open(self, session, spec, tokens, draft=(), max_forced=0, request_id=""):
        self.outputs[session] = None if spec is BROKEN_GRAMMAR else []
        self.advance(session, tokens, draft, max_forced)

    def advance(self, session, tokens, draft=(), max_forced=0):
        assert session not in self.unanswered
        draft = list(draft[: self.rng.randint(0, 9)]) or [1, 2][:max_forced]
        self.unanswered[session] = tokens, [token for token in draft if token != END]

    def close(self, session):
        del self.outputs[session]
        self.unanswered.pop(session, None)

    def flush(self):
        pass

    def poll(self, timeout):
        update = MaskUpdate()
        for session in [each for each in self.unanswered if self.rng.random() < 0.6]:
            tokens, draft = self.unanswered.pop(session)
            if (output := self.outputs[session]) is None:
                del self.outputs[session]
                update.failed.append((session, GrammarError("regex", "broken")))
                continue
            output += tokens
            rows = tuple(mask_row(output + draft[:taken]) for taken in range(len(draft) + 1))
            flags = (True,) * len(rows), (False,) * len(rows)
            update.ready.append(SessionMasks(session, tuple(draft), rows, *flags))
        return update


def random_request(rng, number, stems):
    prompt = rng.choice(stems)[: rng.randint(0, 30)]
    prompt += [rng.randint(1, 4) for _ in range(rng.randint(1, 6))]
    sampling = SamplingParams(
        max_tokens=rng.choice([0, 1, 2, 20, *[MODEL.max_model_len - len(prompt)] * 4]),
        prompt_logprobs=rng.choice([None, None, 0]),
        prompt_logprobs_start=rng.choice([1, 9]),
    )
    grammar = rng.choice([None] * 5 + [GRAMMAR] * 4 + [BROKEN_GRAMMAR])
    draft = expected_reply(GenerationRequest("", prompt, sampling, grammar)).token_ids
    draft = rng.choice([[], [], draft, [*draft[:3], 9, 9]])
    return GenerationRequest(str(number), prompt, sampling, grammar, draft_ids=draft)


def check_pages(scheduler):
    """Every page is held or available, and a page that two hold is full of the same tokens."""
    held = Counter(page for sequence in scheduler.running for page in sequence.pages)
    assert len(held) + scheduler.pool.available == scheduler.pool.capacity
    assert all(0 < page < scheduler.capacity.pages for page in held)
    assert not any(sequence.pages for sequence in scheduler.waiting)
    contents = {}
    for sequence in scheduler.running:
        for index, page in enumerate(sequence.pages):
            prefix = sequence.tokens[: (index + 1) * scheduler.capacity.page_size]
            assert contents.setdefault(page, prefix) == prefix


def simulate(seed):
    rng = random.Random(seed)
    page_size = rng.choice([1, 4, 16])
    pages = 1 + rng.choice([1, 2, 2, 3, 8]) * MODEL.max_model_len // page_size
    capacity = Capacity(
        pages, page_size, rng.choice([1, 4, 16, 16]), rng.choice([1, 7, 30, 100]), 12
    )
    scheduler, masks = Scheduler(capacity, prefix_cache=rng.random() < 0.8), FakeMasks(rng)
    replies = {}

    def report(news):
        for sequence, event in news:
            if sequence in replies:  # Otherwise it was aborted with tokens on their way.
                assert not replies[sequence].done
                replies[sequence].take(event)

    loop = StepLoop(
        scheduler,
        FakeRunner(capacity, rng),
        Grammars(masks, lambda writes: None, [END], max_sessions=6),
        Drafter(rng.choice([0, 8, 64])),
        report,
        MODEL.fingerprint,
        overlap=rng.random() < 0.7,
    )
    stems = [[rng.randint(1, 4) for _ in range(30)] for _ in range(2)]
    arrivals = [Sequence.start(at, random_request(rng, at, stems), MODEL) for at in range(20)]
    for _ in range(20_000):
        while arrivals and rng.random() < 0.3:
            replies[arrivals[-1]] = Reply()
            loop.add(arrivals.pop())
        live = [sequence for sequence, reply in replies.items() if not reply.done]
        if live and rng.random() < 0.01:
            loop.remove(aborted := rng.choice(live))
            del replies[aborted]
        worked = loop.step()
        check_pages(scheduler)
        if not (worked or arrivals or live):
            break

    for sequence, reply in replies.items():
        if sequence.request.grammar is BROKEN_GRAMMAR:
            assert isinstance(reply.error, GrammarError)
        else:
            assert reply == expected_reply(sequence.request)
    assert scheduler.pool.available == scheduler.pool.capacity
    assert not masks.outputs
    return scheduler.counters


@pytest.mark.parametrize("first_seed", [0, 100])
def test_every_reply_is_exact_and_every_page_comes_back(monkeypatch, first_seed):
    # No clock, so seeds replay.
    monkeypatch.setattr("replique.inference.grammars.GRACE_SECONDS", 0)
    runs = [simulate(seed) for seed in range(first_seed, first_seed + 100)]
    for counter in ("preemptions", "cached_tokens", "accepted_tokens", "late_masks"):
        assert sum(getattr(run, counter) for run in runs) > 50, counter
