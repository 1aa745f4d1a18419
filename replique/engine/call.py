"""Runs the completions of one call, a limited number at a time."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from replique.core.constraints import Constraint
from replique.engine.model import LocalModel
from replique.engine.waves import Waves
from replique.frontend import Completion, Frontend, sglang
from replique.runtime.progress import Progress

Result = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Call:
    """At most `model.concurrency` completions run at a time, so a call may be of any size."""

    model: LocalModel
    completions: Sequence[Completion]
    result: Callable[[Completion], Result] = sglang.result
    is_batch: bool = True
    frontend: Frontend | None = None
    """The one that prepared them, if it has another template and so another fingerprint."""

    async def finish(self, shows_progress: bool, waves: Waves | None = None) -> None:
        shown = shows_progress and len(self.completions) > 1
        with Progress(len(self.completions), "outputs", shown) as progress:

            def count(index: int) -> None:
                if (completion := self.completions[index]).finish_reason:
                    scored = len(
                        completion.prompt_ids if completion.pooled else completion.prompt_logprobs
                    )
                    progress.advance(len(completion.token_ids) or scored)

            await self._run(count, streams=False, waves=waves)

    def results(self) -> Result | list[Result]:
        results = [self.result(completion) for completion in self.completions]
        return results if self.is_batch else results[0]

    async def stream(self) -> AsyncGenerator[Result, None]:
        """Each chunk has all of one output so far, so a slow reader just gets fewer."""
        changed: dict[int, None] = {}
        has_changed = asyncio.Event()

        def on_change(index: int) -> None:
            changed[index] = None
            has_changed.set()

        running = asyncio.create_task(self._run(on_change, streams=True))
        running.add_done_callback(lambda _: has_changed.set())
        try:
            while changed or not running.done():
                has_changed.clear()
                if not changed:
                    await has_changed.wait()
                for index in list(changed):
                    del changed[index]
                    chunk = self.result(self.completions[index])
                    yield chunk | {"index": index} if self.is_batch else chunk
            running.result()
        finally:
            await _cancel([running])

    async def _run(
        self, on_change: Callable[[int], None], streams: bool, waves: Waves | None = None
    ) -> None:
        await self.model.check_constraints(self._queued_constraints())
        indices = iter(range(len(self.completions)))
        tasks: list[asyncio.Task[None]] = []
        slots = min(self.model.concurrency, len(self.completions))

        def start_slot() -> None:
            tasks.append(asyncio.create_task(self._run_slot(indices, on_change, streams)))

        try:
            if waves:
                await waves.start(slots, start_slot)
            else:
                for _ in range(slots):
                    start_slot()
            await asyncio.gather(*tasks)
        finally:
            await _cancel(tasks)

    async def _run_slot(
        self, indices: Iterator[int], on_change: Callable[[int], None], streams: bool
    ) -> None:
        for index in indices:
            await self._run_one(index, on_change, streams)

    async def _run_one(self, index: int, on_change: Callable[[int], None], streams: bool) -> None:
        frontend, completion = self.frontend or self.model.frontend, self.completions[index]
        # A stop string is found here and not in the worker, so it needs tokens as they come.
        stream = None if streams or completion.options.stop else self.model.whole_outputs
        running = frontend.generate([completion], None, lambda _: on_change(index), stream)
        async with running:
            await running.finish()

    def _queued_constraints(self) -> list[Constraint]:
        """Those of completions that start later, so that a bad one can fail the call at once."""
        queued = self.completions[self.model.concurrency :]
        distinct: dict[Constraint, Constraint] = {}
        for options in {id(each.options): each.options for each in queued}.values():
            if answer := options.answer(options.path):
                distinct.setdefault(replace(answer, field=""), answer)
        return list(distinct.values())


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
