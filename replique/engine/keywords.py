"""The keyword arguments of `Engine` and `LLM`: the flags of `replique serve`, with underscores."""

import logging
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from replique.errors import RequestError, StartupError
from replique.settings.flags import Flag, log_level
from replique.settings.foreign import FOREIGN_FLAGS
from replique.settings.local import LOCAL_MODEL_FLAGS, SERVER_FLAGS
from replique.settings.reader import CONFIG, read_settings
from replique.settings.table import FlagTable

_FLAGS = (
    *LOCAL_MODEL_FLAGS,
    Flag("--model --model-path", "A folder or a hub id."),
    Flag("--random-seed --seed", "Draws the seeds of prompts that have none.", int),
    Flag("--log-level", "The level of the `replique` logger.", log_level),
)
_TABLE = FlagTable((CONFIG, *_FLAGS, *FOREIGN_FLAGS, *SERVER_FLAGS))

logger = logging.getLogger(__name__)


def read_keywords(keywords: Mapping[str, Any], owner: str = "Engine") -> Namespace:
    """The settings that the same flags would give. `owner` names the class in messages."""
    for name in keywords:
        if _TABLE.find(name) is None:
            hint = _TABLE.suggest(name) or "see `replique serve --help` for the settings."
            raise TypeError(f"{owner} has no argument {name}; {hint}")
    reading = read_settings(_TABLE, keywords.items())
    if reading.errors:
        raise StartupError("\n".join(error.with_keywords() for error in reading.errors))
    if not reading.settings.get("model"):
        raise TypeError(f"{owner} needs model_path or model, a folder or a hub id.")
    for notice in reading.notices:
        logger.warning(f"{owner}: {notice.with_keywords()}")
    return Namespace(**{flag.dest: flag.default for flag in _FLAGS} | reading.settings)


@contextmanager
def naming_keywords() -> Iterator[None]:
    """Errors from within name a setting by its keyword, and not by its flag."""
    try:
        yield
    except StartupError as error:
        raise StartupError(error.message.with_keywords()) from error.__cause__
    except RequestError as error:
        error.show_keywords()
        raise
