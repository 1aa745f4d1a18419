"""A pooling model's weights can be updated, and no result mixes the old with the new."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch

from replique import Engine
from replique.api.routes import Api
from replique.errors import UnavailableError
from tests.support.mesh import wait_until
from tests.support.pooling import SMALL, write_classifier, write_embedder

PROMPTS = [[5, 6, 7], list(range(3, 400))]


def start(folder):
    return Engine(folder, device="cpu", max_num_batched_tokens=32, **SMALL)


def retrained(folder, copy):
    """The copy's folder, and its tensors."""
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {name: values.flip(-1) for name, values in stored.items()}
    safetensors.torch.save_file(tensors, shutil.copytree(folder, copy) / "model.safetensors")
    return copy, tensors


def pooled(engine):
    reply = asyncio.run(Api(engine._model.frontend).call("/pooling", {"input": PROMPTS}))
    fingerprints = [each.get("system_fingerprint") for each in reply["data"]]
    return [each["data"] for each in reply["data"]], reply["system_fingerprint"], fingerprints


def paused_midway(engine, thread, mode):
    """A call whose first prompt is done, and whose second is half computed."""
    worker, reached = engine._model.worker, threading.Event()
    step, stop_at = worker._thread.loop.step, worker.stats().steps + 4

    def held():
        if worker.stats().steps == stop_at:
            reached.set()
            return None
        return step()

    worker._thread.loop.step = held
    call = thread.submit(pooled, engine)
    wait_until(reached.is_set)
    engine.pause(mode)
    worker._thread.loop.step = step
    return call


@pytest.mark.parametrize("write", [write_classifier, write_embedder])
def test_updated_model_equals_a_fresh_one(tmp_path, write):
    old = write(tmp_path / "old")
    new, tensors = retrained(old, tmp_path / "new")
    with start(new) as engine:
        expected = pooled(engine)
    with start(old) as engine:
        first = pooled(engine)
        engine.update_weights_from_tensor(tensors)
        assert pooled(engine) == expected != first
        engine.update_weights_from_disk(old)
        assert pooled(engine) == first


def test_a_mean_that_a_pause_keeps_is_all_of_the_new_weights(tmp_path):
    old = write_embedder(tmp_path / "old", "mean_tokens")
    new, _ = retrained(old, tmp_path / "new")
    with start(old) as engine, ThreadPoolExecutor(1) as thread:
        (short, _), before, _ = pooled(engine)
        call = paused_midway(engine, thread, "keep")
        engine.update_weights_from_disk(new)
        engine.resume()
        mixed = call.result()
        (_, long), after, _ = pooled(engine)
        assert mixed == ([short, long], None, [before, after])

        call = paused_midway(engine, thread, "abort")
        with pytest.raises(UnavailableError, match="aborted before its result"):
            call.result()
