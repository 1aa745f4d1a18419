import os

import numpy as np
import pytest

from replique.runtime import jit

SOURCE = """
from replique.runtime.jit import njit

def make(step):
    @njit(nogil=True)
    def add(x):
        return x + step + {extra}
    return add
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fresh(tmp_path):
    """The function as a new process would see it."""

    def load(step=1, extra="0"):
        path = tmp_path / "module.py"
        path.write_text(SOURCE.format(extra=extra))
        jit._hash_sources.cache_clear()
        namespace = {"__name__": jit.__name__}  # numba imports a cached function's module.
        exec(compile(path.read_text(), path, "exec"), namespace)
        return namespace["make"](step)

    return load


def hits(function):
    return sum(function.stats.cache_hits.values())


def test_nothing_is_written_before_a_call(cache, fresh):
    fresh()
    assert not cache.exists()


def test_each_signature_and_closure_gets_its_own_code_back(cache, fresh):
    assert (fresh()(1), fresh()(0.5), fresh(step=2)(1)) == (2, 1.5, 3)
    one, two = fresh(), fresh(step=2)
    assert (one(1), one(0.5), two(1)) == (2, 1.5, 3)
    assert (hits(one), hits(two)) == (2, 1)


def test_an_edit_invalidates(cache, fresh):
    assert fresh()(1) == 2
    assert fresh(extra="5")(1) == 7


def test_a_damaged_file_is_compiled_again(cache, fresh):
    fresh()(np.int32(1))
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    again = fresh()
    assert (again(np.int32(1)), hits(again)) == (2, 0)


def test_a_full_disk_costs_only_the_cache(cache, fresh, monkeypatch):
    def full(descriptor, mode):
        os.close(descriptor)
        return open("/dev/full", mode)  # noqa: PTH123

    monkeypatch.setattr(os, "fdopen", full)
    assert fresh()(1) == 2
    assert not list(cache.iterdir())
