"""The step loop and scheduler against a fake device that keeps token ids in its pages."""

import random
import zlib
from array import array
from collections import defaultdict, deque
from itertools import product
from typing import NamedTuple

import pytest

from replique.core.constraints import GrammarSpec, Regex
from replique.core.folding import CHUNK, MAX_UNFOLDED
from replique.core.request import GenerationRequest, SamplingParams, TokenLogprobs, WorkerInfo
from replique.errors import GrammarError, UnavailableError
from replique.inference.drafting.drafter import Drafter
from replique.inference.execution.cache import BlockLayout
from replique.inference.loop import OverlappedLoop, StepLoop
from replique.inference.masks.sessions import GrammarSessions
from replique.inference.masks.source import MISSING, MaskUpdate, SessionMasks
from replique.inference.scheduling.plan import Capacity, PageGroup, Sampled
from replique.inference.scheduling.scheduler import Scheduler
from replique.inference.scheduling.sequence import Sequence
from tests.support.worker import Reply

END = 0
MODEL = WorkerInfo("fake", vocab_size=64, max_model_len=200, eos_token_ids=(END,))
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


class StatePart(NamedTuple):
    index: int
    folded: list
    """The tokens that the state sums up."""
    unfolded: list


class FakeDevice:
    """Sees only what a plan says, and checks every context through the block table.

    Like a GPU, it runs what was launched later, and then may go on without some masks. It is both
    the loop's runner and its mask table.
    """

    def __init__(self, capacity, rng):
        self.capacity, self.rng, self.is_asynchronous = capacity, rng, rng.random() < 0.7
        self.block_table, self.history = {}, {}
        self.blocks = defaultdict(dict)
        """A page has the context that its keys came from. A part of a state is a `StatePart`."""
        self.launched = deque()

    def launch(self, work):
        self.launched.append(work)
        if not self.is_asynchronous:
            self.run_until(lambda: not self.launched)

    def run_until(self, condition):
        while not condition():
            self.launched.popleft()()

    def context(self, slot, length):
        return [self.history[slot, at] for at in range(length)]

    def pages(self, piece, reading):
        """The pages that the piece writes or reads, each with its column and its first position."""
        capacity, size = self.capacity, self.capacity.page_size
        for index, (window, page_bytes, _) in enumerate(capacity.page_groups):
            first_seen = max(0, piece.start - window + 1) if window else 0
            starts = range((first_seen if reading else piece.start) // size * size, piece.end, size)
            for table, start in product(capacity.tables_of(index), starts):
                column = table * capacity.pages_per_slot + start // size
                page = self.blocks[self.block_table[piece.slot, column]]
                assert not isinstance(page, StatePart)
                assert page.setdefault("bytes", page_bytes) == page_bytes
                yield page, column, start

    def store(self, piece, context):
        for page, column, start in self.pages(piece, reading=False):
            if start < piece.start:
                assert page["column"] == column
                assert page["context"][: piece.start] == context[: piece.start]
            page.update(column=column, context=context[: start + self.capacity.page_size])

    def attend(self, piece, context):
        for page, column, start in self.pages(piece, reading=True):
            assert page["column"] == column
            assert page["context"] == context[: start + self.capacity.page_size]

    def advance_state(self, piece, fold):
        """Check that the state holds the piece's context, and keep only what the kernels keep."""
        first = self.capacity.pages_per_slot * self.capacity.page_tables
        blocks = [
            self.block_table[piece.slot, first + n] for n in range(self.capacity.state_blocks)
        ]
        context = []
        for index, block in enumerate(blocks if piece.start else []):
            part = self.blocks[block]
            assert (part.index, len(part.folded)) == (index, fold.since)
            context = (part.folded + part.unfolded)[: piece.start]
            assert context == self.context(piece.slot, piece.start)
        context += [self.history[piece.slot, at] for at in range(piece.start, piece.end)]
        assert fold.since <= min(piece.start, fold.to) and fold.to <= piece.end
        assert fold.to % CHUNK == 0
        for index, block in enumerate(blocks):
            self.blocks[block] = StatePart(
                index, context[: fold.to], context[fold.to :][:MAX_UNFOLDED]
            )

    def launches_at_once(self, plan):
        return self.rng.random() < 0.8

    def forward(self, plan):
        assert sum(piece.size for piece in plan.pieces) <= self.capacity.step_tokens
        contexts = []

        def run():
            for each in plan.admissions:
                self.history |= {(each.slot, at): token for at, token in enumerate(each.tokens)}
            for slot, column, blocks in plan.new_blocks:
                assert all(0 < block < self.capacity.blocks for block in blocks)
                self.block_table |= {(slot, at): block for at, block in enumerate(blocks, column)}
            for sources, targets in plan.copies:
                self.blocks |= {b: self.blocks[a] for a, b in zip(sources, targets, strict=True)}
            self.blocks |= {block: {} for block in plan.cleared}
            for piece in plan.pieces:
                slot, drafted = piece.slot, enumerate(piece.draft, piece.end - len(piece.draft))
                self.history |= {(slot, at): token for at, token in drafted}
                contexts.append(self.context(slot, piece.end))
                self.store(piece, contexts[-1])
            for piece, context in zip(plan.pieces, contexts, strict=True):
                self.attend(piece, context)
            for piece in plan.pieces if self.capacity.state_blocks else []:
                self.advance_state(piece, plan.folds[piece.slot])

        self.launch(run)
        return plan, contexts

    def write(self, masks):
        pass

    def fetch(self, rows, patience):
        return FakeFetch(self, rows)

    def sample(self, logits, masks):
        return FakeSampling(self, *logits, masks)


class FakeFetch:
    def __init__(self, device, rows):
        self.device, self.wanted, self.taken = device, list(rows), None
        device.launch(self.run)

    def run(self):
        self.taken = list(self.wanted)

    def supply(self, place, row):
        self.wanted[place] = row

    def done(self):
        if self.device.rng.random() < 0.4:
            self.device.run_until(lambda: self.taken)
        return self.taken is not None

    def missed(self):
        return {place for place, row in enumerate(self.taken) if row == MISSING}


class FakeSampling:
    def __init__(self, device, plan, contexts, masks):
        self.device, self.plan, self.contexts, self.masks = device, plan, contexts, masks
        self.sampled = None
        device.launch(self.run)

    def run(self):
        self.sampled = sampled = Sampled()
        rows = (-1 if place < 0 else self.masks.fetch.taken[place] for place in self.masks.rows)
        for piece, context in zip(self.plan.pieces, self.contexts, strict=True):
            sampled.prompt_logprobs[piece.number] = [
                TokenLogprobs(piece.request.prompt_ids[at], digest(context[:at]))
                for at in piece.scored
            ]
            for at in range(piece.first_sampled, piece.end + 1):
                token = self.device.history[piece.slot, at] = predict(context[:at], next(rows))
                sampled.tokens.setdefault(piece.number, []).append(token)

    def result(self):
        self.masks.supply_all()
        self.device.run_until(lambda: self.sampled)
        self.masks.settle(self.sampled)
        return self.sampled


class FakeMasks:
    """Answers late at random, cuts drafts short, makes up forced tokens, and loses sessions."""

    def __init__(self, rng):
        self.rng, self.outputs, self.unanswered = rng, {}, {}

    def open(self, session, spec, tokens, draft=(), max_forced=0, request_id=""):
        self.outputs[session] = None if spec is BROKEN_GRAMMAR else []
        self.advance(session, tokens, draft, max_forced)

    def advance(self, session, tokens, draft=(), max_forced=0):
        assert session in self.outputs and session not in self.unanswered
        draft = list(draft[: self.rng.randint(0, 9)]) or [1, 2][:max_forced]
        self.unanswered[session] = tokens, [token for token in draft if token != END]

    def close(self, session):
        del self.outputs[session]
        self.unanswered.pop(session, None)

    def flush(self):
        pass

    def poll(self, timeout):
        update = MaskUpdate()
        if self.outputs and self.rng.random() < 0.002:
            self.close(session := self.rng.choice(list(self.outputs)))
            update.failed.append((session, UnavailableError("the pod is gone")))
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
    prompt = rng.choice(stems)[: rng.randint(0, 90)]
    prompt += [rng.randint(1, 4) for _ in range(rng.randint(1, 6))]
    sampling = SamplingParams(
        max_tokens=rng.choice([0, 1, 2, 20, 20, 70, MODEL.max_model_len - len(prompt)]),
        prompt_logprobs=rng.choice([None, None, 0]),
        prompt_logprobs_start=rng.choice([1, 9]),
    )
    grammar = rng.choice([None] * 5 + [GRAMMAR] * 4 + [BROKEN_GRAMMAR])
    draft = expected_reply(GenerationRequest("", prompt, sampling, grammar)).token_ids
    draft = rng.choice([[], [], draft, [*draft[:3], 9, 9]])
    return GenerationRequest(
        str(number), prompt, sampling, grammar, draft_ids=draft, priority=number % 3
    )


def check_blocks(scheduler):
    """Every block is held or available."""
    held, pool = set(), scheduler.cache.pool
    for group in scheduler.cache._groups:
        assert group._held.keys() == {sequence.number for sequence in scheduler.running}
        held |= {block for each in group._held.values() for block in each.blocks}
    assert len(held) + pool.available == pool.capacity


def random_page_groups(rng):
    """Sometimes no layer sees all, sometimes there are two windows, and pages differ in size."""
    windows = [0] * rng.choice([0, 1, 1]) + rng.sample([1, 2, 7, 16, 33, 50], rng.choice([1, 1, 2]))
    return tuple(PageGroup(window, rng.randint(1, 2), rng.randint(1, 2)) for window in windows)


def simulate(seed, state_blocks, windows):
    rng = random.Random(seed)
    groups = random_page_groups(rng) if windows else (PageGroup(),)
    page_size = rng.choice([16, 32] if state_blocks else [1, 4, 16])
    pages = -(-MODEL.max_model_len // page_size)
    layout = BlockLayout([], page_size, groups, (), 1, 1, state_blocks)
    blocks = 1 + rng.choice([1, 1, 2, 3, 8]) * layout.blocks_to_run(MODEL.max_model_len)
    sequences, step_tokens = rng.choice([1, 4, 16, 16]), rng.choice([3, 7, 30, 100, 100])
    capacity = Capacity(blocks, page_size, sequences, step_tokens, 40, pages, state_blocks, groups)
    scheduler, masks = Scheduler(capacity, prefix_cache=rng.random() < 0.8), FakeMasks(rng)
    replies = {}

    def report(events):
        for sequence, event in events or []:
            if sequence in replies:  # Otherwise it was aborted with tokens on their way.
                assert not replies[sequence].done
                replies[sequence].take(event)

    device = FakeDevice(capacity, rng)
    loop = (OverlappedLoop if rng.random() < 0.7 else StepLoop)(
        scheduler,
        device,
        GrammarSessions(masks, device, [END], max_sessions=6),
        Drafter(rng.choice([0, 8, 64])),
        MODEL.fingerprint,
    )
    stems = [[rng.randint(1, 4) for _ in range(90)] for _ in range(2)]
    arrivals = [Sequence.start(at, random_request(rng, at, stems), MODEL) for at in range(20)]
    for _ in range(20_000):
        added, aborted = [], []
        while arrivals and rng.random() < 0.3:
            replies[arrivals[-1]] = Reply()
            added.append(arrivals.pop())
        live = [sequence for sequence, reply in replies.items() if not reply.done]
        if live and rng.random() < 0.01:
            aborted.append(rng.choice(live))
            del replies[aborted[0]]
        report(loop.update(added, aborted))
        if rng.random() < 0.002:
            report(loop.drain())
            scheduler.reset_cache()
            device.run_until(lambda: not device.launched)
            device.blocks.clear()
        report(events := loop.step())
        check_blocks(scheduler)
        if events is None and not (arrivals or live):
            break

    for sequence, reply in replies.items():
        expected = expected_reply(sequence.request)
        if isinstance(reply.error, UnavailableError):
            assert reply.token_ids == expected.token_ids[: len(reply.token_ids)]
        elif sequence.request.grammar is BROKEN_GRAMMAR:
            assert isinstance(reply.error, GrammarError)
        else:
            assert reply == expected
    assert scheduler.cache.pool.available == scheduler.cache.pool.capacity
    assert not masks.outputs
    return scheduler.counters


@pytest.mark.parametrize(
    ("state_blocks", "windows", "count"),
    [
        (0, False, 80),
        (3, False, 80),
        (0, True, 50),
        *(pytest.param(n, w, 1000, marks=pytest.mark.slow) for n in (0, 3) for w in (False, True)),
    ],
)
def test_every_reply_is_exact_and_every_block_comes_back(monkeypatch, state_blocks, windows, count):
    monkeypatch.setattr("replique.inference.scheduling.caches.window.RESERVED_TOKENS", 2)
    # No clock, so seeds replay.
    monkeypatch.setattr("replique.inference.masks.sessions.GRACE_SECONDS", 0)
    runs = [simulate(seed, state_blocks, windows) for seed in range(count)]
    for counter in ("preemptions", "cached_tokens", "accepted_tokens", "late_masks"):
        assert sum(getattr(run, counter) for run in runs) > 50, counter
