"""A concurrent map that delivers its outcomes in order, through a bounded reorder buffer."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


async def in_order(
    items: Iterable[Item],
    work: Callable[[Item], Awaitable[Outcome]],
    deliver: Callable[[Outcome], None],
    *,
    concurrency: int,
    weigh: Callable[[Outcome], int],
    max_held: int,
) -> None:
    """No new item starts while the buffered outcomes weigh more than `max_held`."""
    numbered = enumerate(items)
    held: dict[int, Outcome] = {}
    next_position = weight = 0
    has_room = asyncio.Event()
    has_room.set()

    async def run_task() -> None:
        nonlocal next_position, weight
        for position, item in numbered:
            held[position] = outcome = await work(item)
            weight += weigh(outcome)
            while next_position in held:
                weight -= weigh(held[next_position])
                deliver(held.pop(next_position))
                next_position += 1
            if weight > max_held:
                has_room.clear()
            else:
                has_room.set()
            await has_room.wait()

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(concurrency):
                tasks.create_task(run_task())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
