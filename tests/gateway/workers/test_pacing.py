"""The pacer on a simulated clock, so that the machine's speed plays no part."""

import asyncio
from types import SimpleNamespace

import pytest

from replique.gateway.workers import pacing
from replique.gateway.workers.pacing import Pacer

MESSAGES = list(range(100))
TURN_SECONDS = 0.00002


class SimulatedLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now


async def writes_to_a_client(loop, write_seconds):
    """The messages that each write carries."""
    unwritten, writes, delivered = [], [], asyncio.Event()

    def deliver(message):
        unwritten.append(message)
        delivered.set()

    async def write():
        while await delivered.wait():
            delivered.clear()
            writes.append(unwritten[:])
            unwritten.clear()
            loop.now += write_seconds

    pacer = Pacer(deliver)
    tasks = [asyncio.create_task(job) for job in (pacer.run(), write())]
    for message in MESSAGES:
        pacer.put(message)
        for _ in range(6):  # As with gRPC, each read takes some turns of the loop.
            loop.now += TURN_SECONDS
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
        monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=loop.time))
        yield lambda write_seconds: runner.run(writes_to_a_client(loop, write_seconds))


def test_a_slow_writer_gets_messages_in_order_and_several_at_a_time(writes):
    written = writes(write_seconds=0.004)
    assert [message for messages in written for message in messages] == MESSAGES
    assert len(written) < 20


def test_a_quick_writer_gets_each_message_as_it_comes(writes):
    assert writes(write_seconds=0.0001) == [[message] for message in MESSAGES]
