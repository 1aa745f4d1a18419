"""The pacer on a simulated clock, so that the machine's speed plays no part."""

import asyncio
from types import SimpleNamespace

import pytest

from replique.gateway.workers import pacing
from replique.gateway.workers.pacing import Pacer

MESSAGES = list(range(100))
TURN_SECONDS = 0.00002


class SimulatedLoop(asyncio.SelectorEventLoop):
    now = cpu_seconds = 0.0

    def time(self):
        return self.now

    def work(self, seconds):
        self.now += seconds
        self.cpu_seconds += seconds


async def writes_to_a_client(loop, write_seconds, other_work):
    """The messages that each write carries."""
    unwritten, writes, delivered = [], [], asyncio.Event()

    def deliver(messages):
        unwritten.extend(messages)
        delivered.set()

    async def write():
        while await delivered.wait():
            delivered.clear()
            writes.append(unwritten[:])
            unwritten.clear()
            loop.work(write_seconds)

    pacer = Pacer(deliver)
    tasks = [asyncio.create_task(job) for job in (pacer.run(), write())]
    for message in MESSAGES:
        pacer.put(message)
        for _ in range(6):  # As with gRPC, each read takes some turns of the loop.
            loop.now += TURN_SECONDS
            loop.cpu_seconds += TURN_SECONDS * other_work
            await asyncio.sleep(0)
    pacer.flush()
    await asyncio.sleep(0)
    for task in tasks:
        task.cancel()
    return writes


@pytest.fixture
def writes(monkeypatch):
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        loop = runner.get_loop()
        clocks = SimpleNamespace(monotonic=loop.time, process_time=lambda: loop.cpu_seconds)
        monkeypatch.setattr(pacing, "time", clocks)
        yield lambda write_seconds, other_work=0: runner.run(
            writes_to_a_client(loop, write_seconds, other_work)
        )


def test_a_slow_writer_gets_messages_in_order_and_several_at_a_time(writes):
    written = writes(write_seconds=0.004)
    assert [message for messages in written for message in messages] == MESSAGES
    assert len(written) < 20


def test_a_quick_writer_gets_each_message_as_it_comes(writes):
    assert writes(write_seconds=0.0001) == [[message] for message in MESSAGES]


def test_writes_give_way_to_other_work_but_never_stop(writes):
    alone, beside_work = writes(write_seconds=0.0012), writes(write_seconds=0.0012, other_work=1)
    assert 2 < len(beside_work) < len(alone) / 2
