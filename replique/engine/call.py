"""One call's completions on their way through the model."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from replique.core.constraints import Constraint
from replique.engine.model import LocalModel
from replique.frontend import Completion
from replique.runtime.progress import Progress

Result = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Call:
    """Only a window of the completions is submitted at a time, so a call may be of any size."""

    model: LocalModel
    completions: Sequence[Completion]
    result: Callable[[Completion], Result]
    is_batch: bool

    async def finish(self, shows_progress: bool) -> None:
        shown = shows_progress and len(self.completions) > 1
        with Progress(len(self.completions), "outputs", shown) as progress:

            def count(index: int) -> None:
                if (completion := self.completions[index]).finish_reason:
                    scored = len(completion.prompt_logprobs)
                    progress.advance(len(completion.token_ids) or scored)

            await self._run(count)

    def results(self) -> Result | list[Result]:
        results = [self.result(completion) for completion in self.completions]
        return results if self.is_batch else results[0]

    async def stream(self) -> AsyncGenerator[Result, None]:
        """Each chunk has all of one output so far, so a slow reader just gets fewer."""
        changed: dict[int, None] = {}
        news = asyncio.Event()

        def note(index: int) -> None:
            changed[index] = None
            news.set()

        running = asyncio.create_task(self._run(note))
        running.add_done_callback(lambda _: news.set())
        try:
            while changed or not running.done():
                news.clear()
                if not changed:
                    await news.wait()
                for index in list(changed):
                    del changed[index]
                    chunk = self.result(self.completions[index])
                    yield chunk | {"index": index} if self.is_batch else chunk
            running.result()
        finally:
            await _cancel([running])

    async def _run(self, on_change: Callable[[int], None]) -> None:
        await self.model.check_constraints(self._late_constraints())
        indices = iter(range(len(self.completions)))
        lanes = [
            asyncio.create_task(self._run_lane(indices, on_change))
            for _ in range(min(self.model.concurrency, len(self.completions)))
        ]
        try:
            await asyncio.gather(*lanes)
        finally:
            await _cancel(lanes)

    async def _run_lane(self, indices: Iterator[int], on_change: Callable[[int], None]) -> None:
        for index in indices:
            await self._run_one(index, on_change)

    async def _run_one(self, index: int, on_change: Callable[[int], None]) -> None:
        frontend, completion = self.model.frontend, self.completions[index]
        async with frontend.generate([completion], observe=lambda _: on_change(index)) as running:
            await running.finish()

    def _late_constraints(self) -> list[Constraint]:
        """Those past the first window. A bad one should fail the call now, not hours into it."""
        late = self.completions[self.model.concurrency :]
        distinct: dict[Constraint, Constraint] = {}
        for options in {id(each.options): each.options for each in late}.values():
            if answer := options.answer(options.path):
                distinct.setdefault(replace(answer, field=""), answer)
        return list(distinct.values())


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
