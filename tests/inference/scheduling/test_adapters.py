from itertools import count
from types import SimpleNamespace

from replique.core.request import GenerationRequest, SamplingParams, WorkerInfo
from replique.inference.scheduling.plan import Capacity, Sampled
from replique.inference.scheduling.scheduler import Scheduler
from replique.inference.scheduling.sequence import Sequence

MODEL = WorkerInfo("fake", vocab_size=100, max_model_len=64, eos_token_ids=())


class Traffic:
    """An adapter is one letter, and "-" is none."""

    def __init__(self, slots):
        self.scheduler = Scheduler(Capacity(256, 4, 8, 100, 8, adapters=slots))
        self.device, self.loads, self._names, self._numbers = {0: "-"}, "", {}, count()

    def send(self, names, tokens=2, prompt=(1, 2)):
        for name in names:
            number = next(self._numbers)
            request = GenerationRequest(str(number), prompt, SamplingParams(max_tokens=tokens))
            sequence = Sequence.start(number, request, MODEL)
            sequence.adapter = None if name == "-" else SimpleNamespace(digest=name)
            self._names[number] = name
            self.scheduler.add(sequence)

    def step(self):
        """The adapters that ran, each of which must have been in its row's slot."""
        self.plan = plan = self.scheduler.plan({}, ())
        for slot, adapter in plan.adapter_loads:
            self.device[slot] = adapter.digest
            self.loads += adapter.digest
        ran = "".join(self.device[plan.adapters.get(piece.slot, 0)] for piece in plan.pieces)
        assert ran == "".join(self._names[piece.number] for piece in plan.pieces)
        self.scheduler.commit(plan, Sampled({piece.number: [7] for piece in plan.pieces}))
        return ran


def test_a_request_that_waits_for_a_slot_is_passed_by_those_that_need_none():
    traffic = Traffic(slots=2)
    traffic.send("abc-abc")
    assert [traffic.step() for _ in range(5)] == ["ab-ab", "ab-ab", "cc", "cc", ""]
    assert set(traffic.device) == {0, 1, 2}


def test_a_stream_of_requests_for_one_adapter_does_not_starve_another():
    traffic = Traffic(slots=1)
    traffic.send("ab", tokens=3)
    steps = []
    for _ in range(4):
        steps.append(traffic.step())
        traffic.send("a-", tokens=3)
    assert ["b" in each for each in steps] == [False, False, False, True]


def test_the_adapter_that_has_been_idle_longest_gives_up_its_slot():
    traffic = Traffic(slots=2)
    for name in "abacab":
        traffic.send(name, tokens=1)
        traffic.step()
    assert traffic.loads == "abcb"


def test_pages_are_shared_only_under_one_adapter():
    traffic = Traffic(slots=2)
    traffic.send("-aba-", prompt=range(10))
    traffic.step()
    assert [piece.start for piece in traffic.plan.pieces] == [0, 0, 0, 8, 8]
