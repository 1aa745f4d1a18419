import asyncio
import time

import pytest

from replique.gateway.workers.pacing import Pacer

pytestmark = pytest.mark.anyio


async def test_a_slow_writer_gets_messages_in_order_and_several_at_a_time():
    unwritten, writes, news = [], [], asyncio.Event()

    def deliver(message):
        unwritten.append(message)
        news.set()

    async def write():
        while await news.wait():
            news.clear()
            writes.append(unwritten[:])
            unwritten.clear()
            time.sleep(0.004)

    pacer = Pacer(deliver)
    tasks = [asyncio.create_task(job) for job in (pacer.run(), write())]
    for message in range(100):
        pacer.put(message)
        for _ in range(6):  # As with gRPC, each read takes some turns of the loop.
            await asyncio.sleep(0)
    pacer.flush()
    for task in tasks:
        task.cancel()

    assert [message for written in (*writes, unwritten) for message in written] == list(range(100))
    assert len(writes) < 90
