"""The meshes that end-to-end tests share, and the rules for the `gpu` and `slow` markers."""

import gc
import sys

import pytest

from replique.runtime.build_caches import use_build_caches
from tests.support import gpu
from tests.support.checkpoints import write_checkpoint
from tests.support.mesh import LIGHT, SMOL_MODEL, serve

use_build_caches()
# transformers' reference runs on the CPU, but takes these GPU kernels wherever they are installed.
sys.modules.update(fla=None, causal_conv1d=None)


def pytest_addoption(parser):
    parser.addoption("--no-tma", action="store_true", help="run the kernels of GPUs before Hopper")
    parser.addoption("--record-golden", action="store_true", help="rewrite tests/golden's digests")


def pytest_configure(config):
    gpu.tma = not config.getoption("no_tma")


def pytest_collection_modifyitems(config, items):
    if "slow" not in config.getoption("markexpr"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    """A collection that visited every import would stall servers that run in this process."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def gpu_memory(request, tmp_path_factory):
    """Tests that run side by side wait until the GPU has room for them."""
    marker = request.node.get_closest_marker("gpu")
    workers = getattr(request.config, "workerinput", {}).get("workercount")
    if not (marker and workers):
        yield
        return
    ledger = tmp_path_factory.getbasetemp().parent / "gpu-memory"
    with gpu.reserved(ledger, marker.kwargs.get("gib", 2), workers):
        yield


@pytest.fixture
def no_kernel_complaints(caplog):
    """Neither a tile that failed the self-test, nor a kernel compiled while serving."""
    yield
    assert [each.message for each in caplog.get_records("call") if "kernels" in each.name] == []


@pytest.fixture(scope="session")
def mesh():
    """`replique serve` on SmolLM2."""
    with serve(SMOL_MODEL, "--device", "cpu", "--kv-cache-tokens", "32768") as service:
        yield service


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a two-layer Llama of random weights. Do not change it."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_mesh(tiny_model):
    """`replique serve` on the tiny model."""
    with serve(tiny_model, *LIGHT) as service:
        yield service


@pytest.fixture
def anyio_backend():
    """Async tests take `pytest.mark.anyio`."""
    return "asyncio"
