"""Finding strings in text that arrives in pieces."""

from collections.abc import Sequence
from functools import lru_cache

from replique.text.replies.markers import SYMBOL, symbol_of
from replique.text.tokenizer import Tokenizer


class StopScanner:
    """Passes text on up to the first of some strings, holding back what may be the start of one."""

    token_ids: frozenset[int] = frozenset()
    """The control tokens to feed as symbols."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._first_characters = {string[0] for string in strings}
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, *, armed: bool = True) -> str:
        """Return the text that is now known to precede any match.

        A string that ends inside a piece that is not `armed` is ordinary text.
        """
        seen = len(self._held)
        text = self._held + text
        if self._first_characters.isdisjoint(text):
            return text
        cut = self._find(text, seen) if armed else None
        if cut is None:
            cut = self._start_of_partial_match(text)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Return what is held. After a match, that is the string and all that followed it."""
        held, self._held = self._held, ""
        return held

    def _find(self, text: str, seen: int) -> int | None:
        # The first to end wins, as it would if the text came a character at a time.
        matches = [
            (start + len(string), start, string)
            for string in self._strings
            if (start := text.find(string, max(0, seen - len(string) + 1))) >= 0
        ]
        if not matches:
            return None
        _, start, self.matched = min(matches)
        return start

    def _start_of_partial_match(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._first_characters:
                tail = text[start:]
                if any(string.startswith(tail) for string in self._strings):
                    return start
        return len(text)


class StopsWithControls(StopScanner):
    """Also finds stop strings that name a control token, such as `<|im_start|>user`.

    Such a token decodes to no text, so the scanner is fed a symbol for it, and takes it out again.
    """

    def __init__(self, strings: Sequence[str], tokenizer: Tokenizer) -> None:
        self.token_ids, self._originals = _with_symbols(tuple(strings), tokenizer)
        super().__init__(list(self._originals))

    def feed(self, text: str, *, armed: bool = True) -> str:
        text = super().feed(text, armed=armed)
        if self.matched is not None:
            self.matched = self._originals[self.matched]
        return SYMBOL.sub("", text)

    def flush(self) -> str:
        return SYMBOL.sub("", super().flush())


def stop_scanner(strings: Sequence[str], tokenizer: Tokenizer, shows_controls: bool) -> StopScanner:
    names_a_control = not shows_controls and _with_symbols(tuple(strings), tokenizer)[0]
    return StopsWithControls(strings, tokenizer) if names_a_control else StopScanner(strings)


@lru_cache(maxsize=16)  # All of a request's choices ask.
def _with_symbols(
    strings: tuple[str, ...], tokenizer: Tokenizer
) -> tuple[frozenset[int], dict[str, str]]:
    """The control tokens that the strings name, and each string by the forms that it may take."""
    token_ids, originals = set(), {string: string for string in strings}
    for string in strings:
        scanned = string
        for name, token_id in tokenizer.controls_in(string):
            token_ids.add(token_id)
            scanned = scanned.replace(name, symbol_of(token_id))
        originals[scanned] = string
    return frozenset(token_ids), originals
