import asyncio
from contextlib import closing

import pytest

from replique.core.request import GenerationRequest, SamplingParams
from replique.inference.local import LocalStream
from tests.support.scripted_worker import ScriptedWorker, scripted_output, until

pytestmark = pytest.mark.anyio


async def test_many_readers_get_every_token_even_while_no_step_runs():
    sampling = SamplingParams(max_tokens=40, logprobs=0)
    requests = [GenerationRequest("r", [index], sampling) for index in range(150)]
    outputs = [[] for _ in requests]

    async def read(request, output):
        async for event in stream.generate(request):
            assert [entry.token_id for entry in event.logprobs] == list(event.token_ids)
            output += event.token_ids

    with closing(ScriptedWorker(hold_at=30)) as worker:
        stream = LocalStream(worker)
        reading = asyncio.gather(*map(read, requests, outputs))
        await until(lambda: all(len(output) == 30 for output in outputs))
        worker.hold_at = None
        await reading
    assert outputs == list(map(scripted_output, requests))


@pytest.mark.parametrize("logprobs", [None, 0])
async def test_whole_outputs_come_in_one_event(logprobs):
    request = GenerationRequest("r", [1], SamplingParams(max_tokens=40, logprobs=logprobs))
    with closing(ScriptedWorker()) as worker:
        _, whole = [event async for event in LocalStream(worker, whole=True).generate(request)]
    assert (whole.token_ids, whole.finish_reason) == (scripted_output(request), "length")
    scored = [entry.token_id for entry in whole.logprobs]
    assert scored == ([] if logprobs is None else whole.token_ids)
