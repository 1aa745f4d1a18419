"""numba's `njit`, with a disk cache that many processes can fill at once.

numba's own cache writes at import, fails the call when the disk is full, and misses edits to a
callee in another file. Racing processes can also corrupt its index, so that one signature loads
another's code. This cache is content-addressed: one file for each compiled signature.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, serialize

from replique.runtime.versions import require_tested

_CHECKSUM_BYTES = 32


def njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile on first call, and keep the code in the folder that `use_build_caches` chose.

    An edit to any module in the function's folder invalidates the code.
    """
    require_tested("numba")

    def decorate(function: Callable[..., Any]) -> Any:
        compiled: Any = numba.njit(**options)(function)
        if compiled is not function:  # NUMBA_DISABLE_JIT leaves it plain.
            compiled._cache = _Cache(function, options)
        return compiled

    return decorate


class _Cache(caching.NullCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function = function
        self._options = options
        # Read now: by the first call an upgrade may have replaced the files that were imported.
        self._sources = _hash_sources(Path(function.__code__.co_filename).parent)

    def load_overload(self, signature: Any, context: Any) -> Any:
        path = self._path(signature, context.codegen())
        try:
            stored = path.read_bytes() if path else b""
        except OSError:
            return None
        checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() != checksum:
            return None
        context.refresh()
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        path = self._path(signature, result.codegen)
        if path is None or result.library.has_dynamic_globals:
            return  # Dynamic globals are addresses in this process.
        payload = serialize.dumps(result._reduce())
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(dir=path.parent)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(hashlib.sha256(payload).digest() + payload)
                Path(partial).replace(path)
            finally:
                Path(partial).unlink(missing_ok=True)

    def _path(self, signature: Any, codegen: Any) -> Path | None:
        folder = os.environ.get("NUMBA_CACHE_DIR")
        if not folder:
            return None
        inputs = (
            (sys.version, numba.__version__, codegen.magic_tuple(), numba.config.BOUNDSCHECK),
            (self._sources, _identify(self._function), self._options, str(signature)),
        )
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
        return Path(folder, f"{self._function.__name__}-{key}")


@functools.cache
def _hash_sources(folder: Path) -> str:
    state = hashlib.sha256()
    for path in sorted(folder.glob("*.py")):
        state.update(hashlib.sha256(path.read_bytes()).digest())
    return state.hexdigest()


def _identify(value: Any) -> object:
    """A key for a function and its closure, which is the same in every process."""
    function = getattr(value, "py_func", None) or getattr(value, "_defn", value)
    if not hasattr(function, "__code__"):
        return str(value) if isinstance(value, numba.types.Type) else serialize.dumps(value)
    closure = [_identify(cell.cell_contents) for cell in function.__closure__ or ()]
    return function.__module__, function.__qualname__, function.__code__.co_firstlineno, closure
