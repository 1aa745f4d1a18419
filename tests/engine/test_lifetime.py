"""An Engine among threads, event loops, interrupts and exits."""

import asyncio
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from replique import Engine
from replique.errors import UnavailableError
from tests.support.mesh import wait_until
from tests.support.offline import LIGHT_KEYWORDS, finish, start_script, user

SHORT = {"seed": 1, "max_new_tokens": 12, "ignore_eos": True}
ENDLESS = {"seed": 1, "max_new_tokens": 2000, "ignore_eos": True}


def stats(engine):
    return engine.get_server_info()["stats"]


def assert_aborted_and_usable(engine, tokens_before):
    wait_until(lambda: not stats(engine)["running"] and not stats(engine)["waiting"])
    assert stats(engine)["output_tokens"] - tokens_before < 50 * ENDLESS["max_new_tokens"]
    assert len(engine.generate("a", SHORT)["output_ids"]) == 12


def engine_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("replique-")}


def test_threads_and_their_own_loops_share_an_engine(engine):
    prompts = [f"Prompt {n}" for n in range(12)]

    def ask(index):
        if index % 3 == 0:
            return asyncio.run(engine.async_generate(prompts[index], SHORT))
        if index % 3 == 1:
            return list(engine.generate(prompts[index], SHORT, stream=True))[-1]
        return engine.generate(prompts[index], SHORT)

    with ThreadPoolExecutor(6) as pool:
        texts = [result["text"] for result in pool.map(ask, range(12))]
    assert texts == [result["text"] for result in engine.generate(prompts, SHORT)]


def test_everything_works_inside_a_running_loop_as_in_a_notebook(tiny_model):
    async def cell():
        with Engine(tiny_model, **LIGHT_KEYWORDS) as engine:
            stream = await engine.async_chat(user("a"), SHORT, stream=True)
            return [
                engine.chat(user("a"), SHORT),
                list(engine.chat(user("a"), SHORT, stream=True))[-1],
                await engine.async_chat(user("a"), SHORT),
                [chunk async for chunk in stream][-1],
            ]

    outputs = [result["output_ids"] for result in asyncio.run(cell())]
    assert outputs == [outputs[0]] * 4
    assert len(outputs[0]) == 12


@pytest.mark.parametrize("stream", [False, True])
def test_ctrl_c_aborts_the_call_and_leaves_the_engine_usable(engine, stream):
    before = stats(engine)["output_tokens"]

    def interrupt():
        wait_until(lambda: stats(engine)["output_tokens"] > before)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            list(engine.generate(["a"] * 100, ENDLESS, stream=stream))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_aborted_and_usable(engine, before)


def test_leaving_a_stream_aborts_it(engine):
    before = stats(engine)["output_tokens"]
    for chunk in engine.generate(["a"] * 100, ENDLESS, stream=True):
        assert chunk["meta_info"]["finish_reason"] is None
        break
    assert_aborted_and_usable(engine, before)


def test_cancelling_an_async_call_aborts_it(engine):
    before = stats(engine)["output_tokens"]

    async def cancel_midway():
        task = asyncio.create_task(engine.async_generate(["a"] * 100, ENDLESS))
        await asyncio.to_thread(wait_until, lambda: stats(engine)["output_tokens"] > before)
        task.cancel()
        await asyncio.wait([task])
        assert_aborted_and_usable(engine, before)

    asyncio.run(cancel_midway())


def test_shutdown_fails_running_calls_and_later_ones(tiny_model):
    threads = engine_threads()
    engine = Engine(tiny_model, max_running_requests=64, **LIGHT_KEYWORDS)
    prompts = ["a"] * 20
    with ThreadPoolExecutor(3) as pool:
        calls = [
            pool.submit(engine.generate, prompts, ENDLESS),
            pool.submit(lambda: list(engine.generate(prompts, ENDLESS, stream=True))),
            pool.submit(asyncio.run, engine.async_generate(prompts, ENDLESS)),
        ]
        wait_until(lambda: stats(engine)["running"] + stats(engine)["waiting"] == 60)
        engine.shutdown()
        assert [type(call.exception(60)) for call in calls] == [UnavailableError] * 3
    engine.shutdown()
    with pytest.raises(UnavailableError, match="shut down"):
        engine.generate("a")
    assert engine_threads() <= threads


@pytest.mark.usefixtures("engine")  # A process's first start makes cycles as it imports.
def test_dropped_engine_shuts_down_once_its_stream_is_done(tiny_model):
    threads = engine_threads()
    gc.disable()
    try:
        stream = Engine(tiny_model, **LIGHT_KEYWORDS).generate("a", SHORT, stream=True)
        assert engine_threads() - threads
        assert len(list(stream)[-1]["output_ids"]) == 12
        wait_until(lambda: engine_threads() <= threads)
    finally:
        gc.enable()


def test_unguarded_script_exits_cleanly_without_shutdown(engine, tiny_model, tmp_path):
    source = f"""
        import os, sys, psutil
        from replique import Engine
        from replique.errors import UnavailableError

        engine = Engine(model_path=sys.argv[1], tp_size=2, **{LIGHT_KEYWORDS})
        print(*[rank.pid for rank in psutil.Process().children()], flush=True)
        if not os.fork():
            try:
                engine.generate("a")
            except UnavailableError as error:
                print(error, flush=True)
                os._exit(0)
        os.wait()
        print(engine.generate("a", {SHORT})["output_ids"])
        unfinished = engine.generate("a", {ENDLESS}, stream=True)
        next(unfinished)
    """
    rank, in_child, output = finish(start_script(tmp_path, source, tiny_model)).splitlines()
    assert not psutil.pid_exists(int(rank))
    assert "does not survive a fork" in in_child
    assert output == str(engine.generate("a", SHORT)["output_ids"])
