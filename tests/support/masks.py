"""A stand-in for the step loop, and what the compiler alone says that it should see."""

import contextlib
import functools
import json
import random
import time

import numpy as np

from replique.core.constraints import Choice, Concat, Ebnf, FreeText, GrammarSpec, JsonSchema, Regex
from replique.core.vocabulary import Vocabulary
from replique.grammar_service.compiler import GrammarCompiler
from replique.inference.masks.remote import RemoteMasks
from tests.support.mesh import wait_until

_WORDS = ['{"', '":', '","', '"}', '"]', "}]", "name", "tags", "age", "true", "null", "日本", "12"]
_SYLLABLES = [a + b + c for a in "bdkst" for b in "aeiou" for c in ("", "n", "l", '"', " ")]
VOCABULARY = Vocabulary(
    (*(bytes([byte]) for byte in range(256)), *map(str.encode, _WORDS + _SYLLABLES), b""),
    eos_token_ids=(256 + len(_WORDS) + len(_SYLLABLES),),
)
END = VOCABULARY.eos_token_ids[0]


def schema(value, **options):
    return GrammarSpec(JsonSchema(json.dumps(value), listed_keys_only=True), **options)


def people(name="name", **options):
    """A list too long to finish, with text that the grammar forces and text that it leaves free."""
    person = {
        "type": "object",
        "properties": {
            name: {"type": "string", "maxLength": 6},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "tags": {"type": "array", "items": {"enum": ["red", "日本"]}, "maxItems": 2},
        },
        "required": [name, "age"],
    }
    return schema({"type": "array", "items": person, "minItems": 100}, **options)


def slow_spec(serial):
    """Within the limits, and a thousand times the work of an ordinary schema."""
    keys = {f"{serial} {key}": {"type": "integer", "maximum": key} for key in range(4000)}
    return schema({"type": "object", "properties": keys})


def statements(keyword="set"):
    """Also too long to finish, under a grammar that is left-recursive and ambiguous."""
    source = f"""
        start: ("{keyword} the value of" /[a-z]+/ "=" sum ";") ~ 100
        sum: sum "+" sum | "(" sum ")" | /[0-9]{{1,3}}/
        %ignore " "
    """
    return GrammarSpec(Ebnf(source))


SPECS = [
    people(),
    people("surname"),
    schema({"type": "array", "items": {"type": "string"}}, finish_within=12),
    GrammarSpec(Regex(r"(\d{3}-[a-f]+ ){40}")),
    GrammarSpec(Concat((Choice(("yes", "no", "日本語")), Regex(r"[.!]{0,2}")))),
    GrammarSpec(FreeText("a", Choice(("bal", "ban")))),
    statements(),
    GrammarSpec(Ebnf('root ::= root root | "(" root ")" | [a-z]'), finish_within=12),
]


def allowed_tokens(words):
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")).tolist()


def _step(words, complete, steered, session, position):
    """What a sampler would see and pick. The pick depends on the mask and the position alone."""
    allowed = allowed_tokens(words)
    return random.Random(session * 10_000 + position).choice(allowed), allowed, complete, steered


@functools.cache
def compiler():
    return GrammarCompiler(VOCABULARY)


@functools.cache
def reference(spec, session, length):
    matcher, steps = compiler().compile(spec), []
    while len(steps) < length and not (steps and steps[-1][0] == END):
        steps.append(
            _step(matcher.mask(), matcher.can_end(), matcher.steered(), session, len(steps))
        )
        matcher.advance(steps[-1][0])
    return steps


class Decoder:
    """Samples from a table that only the source's writes fill, checking drafts on the way."""

    def __init__(self, source, rows=256, drafting=False):
        self.source = source
        self.table = np.zeros((rows, (len(VOCABULARY) + 31) // 32), np.int32)
        self.steps = {}
        self.expected = {}
        self.errors = {}
        self.live = set()
        self.accepted_drafts = 0
        self._lengths = {}
        self._held = []
        self._parked = []
        self._stop_at = None
        self._drafting = drafting
        self._random = random.Random(0)

    def start(self, spec, length=40, valid=True):
        session = len(self.steps)
        self.steps[session], self._lengths[session] = [], length
        self.expected[session] = reference(spec, session, length) if valid else []
        self.live.add(session)
        self.source.open(session, spec, [], *self._draft(session), request_id=f"request-{session}")
        return session

    def step(self, timeout=0.05):
        self.source.flush()
        update = self.source.poll(0 if self._held else timeout)
        for row, words in update.writes.items():
            self.table[row] = words
        for session, error in update.failed:
            self.live.remove(session)
            self.errors[session] = error
        # Some answers are used late, as when a sequence sits out: their rows must keep.
        answers, self._held = self._held + update.ready, []
        for masks in answers:
            if self._stop_at and len(self.steps[masks.session]) >= self._stop_at:
                self._parked.append(masks)
            elif self._random.random() < 0.2:
                self._held.append(masks)
            elif masks.session in self.live:
                self._sample(masks)

    def run_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"sessions {self.live} are stuck"
            self.step()

    def run_to(self, position):
        """Until every open session has this many tokens. None goes on until it is told to."""
        self._release(position)
        self.run_until(lambda: all(len(self.steps[each]) >= position for each in self.live))

    def finish(self):
        """Run every session to its end, and compare all that it saw with the compiler's own."""
        self._release(None)
        self.run_until(lambda: not self.live)
        self.source.flush()
        assert not self.errors
        assert self.steps == self.expected

    def _release(self, stop_at):
        self._held, self._parked, self._stop_at = self._held + self._parked, [], stop_at

    def _sample(self, masks):
        session, steps = masks.session, self.steps[masks.session]
        assert END not in masks.draft
        before = len(steps)
        for row, complete, steered, drafted in zip(
            masks.rows, masks.complete, masks.steered, (*masks.draft, None), strict=True
        ):
            steps.append(_step(self.table[row], complete, steered, session, len(steps)))
            if steps[-1][0] == END or len(steps) == self._lengths[session]:
                self.live.remove(session)
                self.source.close(session)
                return
            if steps[-1][0] != drafted:
                break
            self.accepted_drafts += 1
        self.source.advance(session, [step[0] for step in steps[before:]], *self._draft(session))

    def _draft(self, session):
        """The true continuation, now and then spoilt, and how many forced tokens to ask for."""
        if not self._drafting:
            return (), 0
        ahead = self.expected[session][len(self.steps[session]) :]
        draft = [step[0] for step in ahead[: self._random.choice([0, 0, 1, 4, 8, 100])]]
        if draft and self._random.random() < 0.5:
            draft[self._random.randrange(len(draft))] = self._random.randrange(len(VOCABULARY))
        return draft, self._random.choice([0, 4])


@contextlib.contextmanager
def connected(*pods, rows=256, drafting=False, vocabulary=VOCABULARY, **options):
    """A decoder whose source has a stream to each of these pods that is running."""
    addresses = [pod.address for pod in pods]
    patient = {"heartbeat_timeout": 120, "pod_timeout": 120}  # Unless a test is about one.
    source = RemoteMasks(vocabulary, rows, lambda: None, addresses=addresses, **patient | options)
    try:
        wait_for_streams(source, sum(pod.process.poll() is None for pod in pods))
        yield Decoder(source, rows, drafting)
    finally:
        source.shutdown()


def wait_for_streams(source, count):
    wait_until(lambda: len(source.pods.usable()) == count, interval=0.01)
