"""Loading and unloading adapters in a running worker."""

import shutil
from dataclasses import replace

import pytest

from replique.core.adapters import Adapter, UnknownAdapterError
from replique.core.control import ControlState
from replique.errors import RequestError, StartupError
from replique.inference.config import WorkerConfig
from replique.inference.controller import Controller
from replique.inference.worker import Worker
from tests.support import gpu
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_checkpoint
from tests.support.decoding import DEVICES
from tests.support.worker import Caller, generate, request

PLAIN = request(list(range(40, 180)), temperature=1, max_tokens=12, ignore_eos=True, logprobs=1)


def start(model, device="cpu", **settings):
    sizes = {"max_model_len": 256, "kv_cache_tokens": 2048, "max_num_seqs": 4, "tma": gpu.tma}
    return Worker(WorkerConfig(str(model), device=device, **sizes | settings), progress=False)


def start_with(model, device="cpu", **paths):
    modules = {name: str(path) for name, path in paths.items()}
    return start(model, device, enable_lora=True, lora_modules=modules)


def asking(adapter):
    return replace(PLAIN, request_id=f"with {adapter}", adapter=adapter)


def load(worker, name, path):
    Controller(worker).change(lambda state: state.load_adapter(name, str(path), in_place=True))


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, seed=n) for n in (0, 1)]


@pytest.mark.parametrize("device", DEVICES)
def test_requests_without_an_adapter_keep_their_bits_and_fingerprint(tiny_model, folders, device):
    with start(tiny_model, device) as worker:
        (expected,), info = generate(worker, [PLAIN]), worker.info
        assert (info.max_loras, info.max_lora_rank) == (0, 0)
        with pytest.raises(RequestError, match=r"lora_name: .*--enable-lora"):
            load(worker, "a", folders[0])
    with start_with(tiny_model, device, a=folders[0]) as worker:
        adapted, plain = generate(worker, [asking("a"), PLAIN])
        assert (plain, worker.info.fingerprint) == (expected, info.fingerprint)
        assert adapted.logprobs != plain.logprobs


def test_content_and_not_the_name_decides_the_fingerprint_and_cache_hits(tiny_model, folders):
    with start_with(tiny_model, a=folders[0], twin=folders[0], b=folders[1]) as worker:
        plain, a, twin, b = (generate(worker, [asking(n)])[0] for n in ("", "a", "twin", "b"))
        assert [each.cached_tokens > 0 for each in (plain, a, twin, b)] == [0, 0, 1, 0]
        assert twin == a != b
        assert twin.fingerprint == a.fingerprint == worker.info.fingerprint_for("a")
        assert len({plain.fingerprint, a.fingerprint, b.fingerprint}) == 3
        load(worker, "a", folders[1])
        (replaced,) = generate(worker, [asking("a")])
        assert (replaced, replaced.fingerprint) == (b, b.fingerprint)


def test_a_request_keeps_its_adapter_after_an_unload_and_without_the_files(tiny_model, tmp_path):
    with start_with(tiny_model, a=write_adapter(tmp_path / "a", tiny_model)) as worker:
        shutil.rmtree(tmp_path / "a")
        load(worker, "b", write_adapter(tmp_path / "b", tiny_model, seed=1))
        worker.halt("keep")
        caller = Caller(worker)
        caller.submit(asking("a"))
        Controller(worker).change(lambda state: state.unload_adapter("a"))
        caller.finish()
        with pytest.raises(UnknownAdapterError):
            generate(worker, [asking("a")])
        worker.reset_cache()
        load(worker, "a", write_adapter(tmp_path / "a", tiny_model))
        assert generate(worker, [asking("a")]) == [caller.replies["with a"]]


def test_a_refused_state_changes_nothing(tiny_model, folders, tmp_path):
    with start_with(tiny_model, a=folders[0]) as worker:
        before, good = worker.info, Adapter("b", str(folders[1]))
        for bad, problem in [
            (Adapter("c", str(tmp_path)), "has no adapter_config.json"),
            (Adapter("c", "x" * 5000), "cannot be read|is not a folder"),
            (Adapter("c", "\0"), "is not a folder"),
            (Adapter("c", str(folders[1]), "0" * 32), "not the adapter that other workers have"),
        ]:
            with pytest.raises(RequestError, match=f"lora_path: .*({problem})"):
                Controller(worker).apply(ControlState(version=1, paused=True, adapters=(good, bad)))
        assert worker.info == before
        assert generate(worker, [asking("a")])[0].finish_reason == "length"


def test_a_bad_adapter_stops_the_start_and_is_named(tiny_model, tmp_path):
    with pytest.raises(StartupError, match=r"Adapter 'big' .* above --max-lora-rank 16"):
        start_with(tiny_model, big=write_adapter(tmp_path, tiny_model, rank=17))


@pytest.mark.parametrize("device", DEVICES)
def test_adapters_last_through_sleep_and_new_weights(tiny_model, folders, tmp_path, device):
    other, both = write_checkpoint(tmp_path, seed=1), [asking("a"), asking("b")]
    with start_with(other, device, a=folders[0], b=folders[1]) as worker:
        expected = generate(worker, both)
    with start_with(tiny_model, device, a=folders[0]) as worker:
        controller, caller = Controller(worker), Caller(worker)
        assert generate(worker, both[:1]) != expected[:1]
        asleep = {"asleep": frozenset({"weights", "kv_cache"}), "mode": "keep"}
        controller.change(lambda state: replace(state, **asleep))
        load(worker, "b", folders[1])
        caller.submit(*both)
        controller.change(lambda state: replace(state, asleep=frozenset(), weights_path=str(other)))
        caller.finish()
        replies = list(caller.replies.values())
        assert replies == expected
        assert [each.fingerprint for each in replies] == [each.fingerprint for each in expected]
