"""What `Engine` and `LLM` share: a model that starts, runs calls and shuts down."""

import logging
import os
import threading
import weakref
from argparse import Namespace
from typing import Self

from replique.engine.background import SHUT_DOWN, BackgroundLoop
from replique.engine.model import LocalModel
from replique.errors import StartupError, UnavailableError


class OfflineModel:
    def __init__(self, settings: Namespace) -> None:
        """`settings` come from `read_keywords`."""
        if settings.log_level:
            logging.getLogger("replique").setLevel(settings.log_level.upper())
        try:
            self._model = LocalModel(settings, settings.random_seed)
        except StartupError as error:
            raise StartupError(error.message.with_keywords()) from error.__cause__
        self.fingerprint = self._model.fingerprint
        """The `system_fingerprint` of its results. A server that has it gives the same bits."""
        self._loop = BackgroundLoop()
        self._process = os.getpid()
        self._shut_down = weakref.finalize(self, _close, self._loop, self._model, self._process)

    def shutdown(self) -> None:
        """Fail running calls, end the other ranks and free the memory. Exiting does this too."""
        self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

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
