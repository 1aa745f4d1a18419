import asyncio
import itertools
import random

import pytest

from replique.batch.ordering import in_order

pytestmark = pytest.mark.anyio


async def yield_turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def test_outcomes_come_in_order_and_a_slow_one_bounds_how_many_are_held():
    rng, started, delivered, leads = random.Random(0), [], [], []

    async def work(item):
        started.append(item)
        leads.append(len(started) - len(delivered))
        await yield_turns(1000 if item % 100 == 0 else rng.randrange(5))
        return item

    await in_order(
        range(300), work, delivered.append, concurrency=4, weigh=lambda _: 10, max_held=200
    )
    assert delivered == list(range(300))
    assert 20 < max(leads) <= 20 + 4


async def test_failure_stops_the_work_and_is_raised_as_itself():
    delivered = []

    async def work(item):
        await yield_turns(1)
        return 1 // (item - 9)

    with pytest.raises(ZeroDivisionError):
        await in_order(
            itertools.count(), work, delivered.append, concurrency=4, weigh=abs, max_held=100
        )
    assert len(delivered) == 9
