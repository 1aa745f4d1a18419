"""What `Engine` and `LLM` share: a model that starts, runs calls and shuts down."""

import logging
import os
import threading
import weakref
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any, Self

from replique.core.adapters import AdapterReport
from replique.core.control import ControlState, PauseMode
from replique.engine.background import SHUT_DOWN, BackgroundLoop
from replique.engine.call import Call
from replique.engine.keywords import naming_keywords
from replique.engine.model import LocalModel
from replique.engine.waves import Waves
from replique.errors import RequestError, UnavailableError


class OfflineModel:
    def __init__(self, settings: Namespace) -> None:
        """`settings` come from `read_keywords`."""
        if settings.log_level:
            logging.getLogger("replique").setLevel(settings.log_level.upper())
        with naming_keywords():
            self._model = LocalModel(settings, settings.random_seed)
        self._loop, self._waves = BackgroundLoop(), Waves()
        self._process = os.getpid()
        self._shut_down = weakref.finalize(self, _close, self._loop, self._model, self._process)

    @property
    def fingerprint(self) -> str:
        """The `system_fingerprint` of its results. A server that has it gives the same bits."""
        return self._model.fingerprint

    def update_weights_from_disk(self, model_path: str | os.PathLike[str]) -> tuple[bool, str]:
        """Serve the checkpoint in a folder, or take some weights from one safetensors file.

        A refusal raises `RequestError` and changes nothing. The result is SGLang's for a success.
        """
        path = os.fspath(model_path) if isinstance(model_path, os.PathLike) else model_path
        if not isinstance(path, str) or not path:
            raise RequestError("model_path", "must be a path")
        self._change(lambda state: state.update_weights(path))
        return self._updated()

    def update_weights_from_tensor(
        self, named_tensors: Iterable[Any], load_format: None = None, flush_cache: bool = True
    ) -> tuple[bool, str]:
        """The same from pairs of transformers' name and a tensor, or a dict, for any weights.

        They are copied. What the old weights left in the cache goes, whatever `flush_cache` says.
        """
        if load_format is not None:
            raise RequestError("load_format", "is not supported; give each tensor under its name")
        self._open_model().controller.update_from_tensors(named_tensors)
        return self._updated()

    def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        pinned: bool = False,
        *,
        load_inplace: bool = False,
    ) -> AdapterReport:
        """Read a PEFT adapter's folder. `pinned` has no effect, since none is ever evicted."""
        path = os.fspath(lora_path) if isinstance(lora_path, os.PathLike) else lora_path
        self._change(lambda state: state.load_adapter(lora_name, path, load_inplace))
        return AdapterReport.of(self._model.controller.state.adapters)

    def unload_lora_adapter(self, lora_name: str) -> AdapterReport:
        """Requests that have started with it run to their end."""
        self._change(lambda state: state.unload_adapter(lora_name))
        return AdapterReport.of(self._model.controller.state.adapters)

    def pause(self, mode: PauseMode = "abort") -> None:
        """Stop generating. Running requests end now, are waited for, or are kept for `resume`."""
        self._halt(lambda state: state.pause(mode))

    def resume(self) -> None:
        self._change(ControlState.resume)

    def is_paused(self) -> bool:
        return self._open_model().controller.state.paused

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Pause, free the cache and move the weights to the host. Level 0 only pauses."""
        self._halt(lambda state: state.sleep(level, mode))

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Bring back `weights`, `kv_cache` or all, and return whether all is awake."""
        self._change(lambda state: state.wake_up(tags))
        return not self.is_sleeping()

    def is_sleeping(self) -> bool:
        return bool(self._open_model().controller.state.asleep)

    def shutdown(self) -> None:
        """Fail running calls, end the other ranks and free the memory. Exiting does this too."""
        self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _finish(self, call: Call, shows_progress: bool) -> None:
        self._loop.run(call.finish(shows_progress, self._waves))

    @naming_keywords()
    def _change(self, transition: Callable[[ControlState], ControlState]) -> None:
        self._open_model().controller.change(transition)

    def _halt(self, transition: Callable[[ControlState], ControlState]) -> None:
        """Calls that are starting go first, or their later waves would outlast an abort."""
        self._open_model()  # A forked child has no loop to wait for.
        self._loop.run(self._waves.all_started())
        self._change(transition)

    def _updated(self) -> tuple[bool, str]:
        return True, f"The fingerprint is now {self.fingerprint}."

    def _open_model(self) -> LocalModel:
        if os.getpid() != self._process:
            name = type(self).__name__
            raise UnavailableError(f"An {name} does not survive a fork; start one in this process.")
        if not self._shut_down.alive:
            raise UnavailableError(SHUT_DOWN)
        return self._model


def _close(loop: BackgroundLoop, model: LocalModel, process: int) -> None:
    if os.getpid() != process:
        return  # A forked child inherits exit handlers, and must leave its parent's ranks alone.
    if threading.current_thread().name.startswith("replique-"):
        # The garbage collector called this on one of our threads, which cannot join itself.
        threading.Thread(target=_close, args=(loop, model, process)).start()
        return
    loop.close()
    model.close()
