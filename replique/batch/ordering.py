"""Working on many items at once, and still delivering their outcomes in order."""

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
    """Outcomes wait for slower ones before them. While they weigh over `max_held`, none start."""
    numbered = enumerate(items)
    held: dict[int, Outcome] = {}
    due = weight = 0
    has_room = asyncio.Event()
    has_room.set()

    async def run_lane() -> None:
        nonlocal due, weight
        for position, item in numbered:
            held[position] = outcome = await work(item)
            weight += weigh(outcome)
            while due in held:
                weight -= weigh(held[due])
                deliver(held.pop(due))
                due += 1
            if weight > max_held:
                has_room.clear()
            else:
                has_room.set()
            await has_room.wait()

    try:
        async with asyncio.TaskGroup() as lanes:
            for _ in range(concurrency):
                lanes.create_task(run_lane())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
