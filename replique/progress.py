"""One progress bar for terminals, notebooks and job logs."""

import sys
from typing import TextIO

from tqdm import tqdm

_LOG_SECONDS = 30


class Progress:
    """Counts finished items and their tokens. Work that ends within a second prints nothing."""

    def __init__(self, total: int | None, unit: str, shown: bool = True, done: int = 0) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._tokens = 0
        self._bar = None
        if shown and sys.stderr is not None:
            self._bar = tqdm(
                total=total,
                initial=done,
                unit=f" {unit}",
                delay=1,
                miniters=1,
                mininterval=0.1 if watched else _LOG_SECONDS,
                smoothing=0,
                dynamic_ncols=True,
            )

    def advance(self, tokens: int) -> None:
        self._tokens += tokens
        if self._bar is not None:
            rate = self._tokens / max(self._bar.format_dict["elapsed"], 1e-3)
            self._bar.set_postfix_str(f"{rate:,.0f} tokens/s", refresh=False)
            self._bar.update()

    def print(self, line: str, file: TextIO) -> None:
        """Write a line without tearing the bar, and whatever characters it has."""
        tqdm.write(line.encode(file.encoding, "backslashreplace").decode(file.encoding), file)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
