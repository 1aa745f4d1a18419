"""vLLM's `LoRARequest`, whose adapter is loaded when a call first brings it."""

import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from replique.core.control import ControlState
from replique.errors import RequestError
from replique.frontend import Frontend

_FIELD = "lora_request"
_MOST_IDLE = 16
"""Adapters that stay loaded between calls. A trainer brings a new one at each step."""

_Key = tuple[str, int, str]
ChooseAdapter = Callable[[Frontend, Any], Frontend]
"""Gives the frontend for a `lora_request`, which may be None."""


@dataclass(unsafe_hash=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False
    """Read the files again, even if a request with this name, id and path has been served."""
    is_3d_lora_weight: bool = False

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path


class RequestedAdapters:
    """Each is loaded under a name of its own, since scripts give one `lora_name` to many."""

    def __init__(self, change: Callable[[Callable[[ControlState], ControlState]], None]) -> None:
        self._change = change
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._names: dict[_Key, str] = {}
        """The least recently used comes first."""
        self._users: Counter[_Key] = Counter()

    @contextmanager
    def for_call(self) -> Iterator[ChooseAdapter]:
        """Those that it is asked for stay loaded until the call ends."""
        used: dict[_Key, str] = {}

        def choose(frontend: Frontend, request: Any) -> Frontend:
            if request is None or isinstance(request, str):
                return frontend.with_adapter(request, _FIELD)
            if (key := _key(request)) not in used:
                used[key] = self._acquire(key, getattr(request, "load_inplace", False))
            return frontend.with_adapter(used[key], _FIELD)

        try:
            yield choose
        finally:
            with self._lock:
                self._users -= Counter(used.keys())

    def _acquire(self, key: _Key, again: bool) -> str:
        with self._lock:
            name = self._names.get(key) or f"{_FIELD} {next(self._numbers)}"
            if again or key not in self._names:
                self._unload_idle(but=key)
                try:
                    self._change(lambda state: state.load_adapter(name, key[2], in_place=True))
                except RequestError as error:
                    raise error.at(f"{_FIELD}.{error.field}".rstrip(".")) from None
            self._names.pop(key, None)
            self._names[key] = name
            self._users[key] += 1
            return name

    def _unload_idle(self, but: _Key) -> None:
        idle = [key for key in self._names if key != but and not self._users[key]]
        while len(idle) >= _MOST_IDLE:
            self._change(lambda state: state.unload_adapter(self._names.pop(idle.pop(0))))


def _key(request: Any) -> _Key:
    """vLLM's own class will do too."""
    try:
        return str(request.lora_name), int(request.lora_int_id), os.fspath(request.lora_path)
    except (AttributeError, TypeError, ValueError):
        raise RequestError(_FIELD, "must be a LoRARequest, or a loaded adapter's name") from None
