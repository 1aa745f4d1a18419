"""Finding strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Passes text on up to the first of some strings, holding back what may be the start of one."""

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
