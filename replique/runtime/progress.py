"""One progress bar for terminals, notebooks and job logs."""

import shutil
import sys
import time
from typing import Self, TextIO

from tqdm import tqdm

_QUIET_SECONDS = 1
_LOG_SECONDS = 30


class Progress:
    """Counts finished items and their tokens. Work that ends within a second prints nothing.

    A log cannot be redrawn, so it gets the bar as a new line every 30 seconds.
    """

    def __init__(self, total: int | None, unit: str, shown: bool = True, done: int = 0) -> None:
        self._total, self._unit = total, f" {unit}"
        self._done = self._done_before = done
        self._tokens = 0
        self._file = sys.stderr if shown else None
        self._in_place = bool(self._file and ("ipykernel" in sys.modules or self._file.isatty()))
        self._started = time.monotonic()
        self._due = self._started + _QUIET_SECONDS
        self._width = 0
        """Of the bar now on the screen."""

    def advance(self, tokens: int) -> None:
        self._done += 1
        self._tokens += tokens
        if time.monotonic() >= self._due and self._done != self._total:
            self._draw()

    def print(self, line: str, file: TextIO) -> None:
        """Clear the bar and print a line, escaping characters that the file cannot encode."""
        if self._file and self._width:
            print(f"\r{'':{self._width}}\r", end="", file=self._file, flush=True)
            self._width = 0
        encoding = file.encoding or "utf-8"
        print(line.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if time.monotonic() - self._started >= _QUIET_SECONDS:
            self._draw(last=True)

    def _draw(self, last: bool = False) -> None:
        if self._file is None:
            return
        now = time.monotonic()
        self._due = now + (0.1 if self._in_place else _LOG_SECONDS)
        elapsed = max(now - self._started, 1e-3)
        bar = tqdm.format_meter(
            self._done,
            self._total,
            elapsed,
            ncols=shutil.get_terminal_size((100, 0)).columns - 1 if self._in_place else None,
            ascii=not (self._file.encoding or "").lower().startswith("utf"),
            unit=self._unit,
            postfix=f"{self._tokens / elapsed:,.0f} tokens/s",
            initial=self._done_before,
        )
        if self._in_place:
            bar, self._width = f"\r{bar:{self._width}}", len(bar)
        print(bar, end="" if self._in_place and not last else "\n", file=self._file, flush=True)
