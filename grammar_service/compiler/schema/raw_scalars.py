"""The strings and keys of the notations that do not escape them."""

import re
from collections.abc import Callable, Iterable

from replique.core.notation import PYTHON_LITERALS, Marker
from replique.grammar_service.compiler.frames.distinct import Pool
from replique.grammar_service.compiler.frames.factory import RuleFactory
from replique.grammar_service.compiler.frames.lexicon import LexemeSpec, Search
from replique.grammar_service.compiler.frames.literals import ControlLiteral
from replique.grammar_service.compiler.frames.raw_strings import ClosedString, RawString
from replique.grammar_service.compiler.frames.rule import Concatenation, Frame, Symbol
from replique.grammar_service.compiler.schema.relaxer import Relaxer
from replique.grammar_service.compiler.schema.scalar_rules import ScalarRules
from replique.grammar_service.compiler.schema.shapes import Literal, Numbers, Strings
from replique.grammar_service.compiler.tokens.trie import control_bytes
from replique.grammar_service.compiler.work import Refusal

_PYTHON_WORDS = {json.encode(): python.encode() for python, json in PYTHON_LITERALS.items()}


def marker_symbol(factory: RuleFactory, marker: Marker) -> Symbol:
    pieces = [
        factory.literals([word]) if isinstance(piece, str) else factory.make(ControlLiteral, [word])
        for piece in marker
        for word in [marker_bytes(factory, (piece,))]
    ]
    symbol = factory.make(Concatenation, pieces)
    symbol.min_length = symbol.update_min_length()  # Containers read it as they are made.
    return symbol


def marker_bytes(factory: RuleFactory, marker: Marker) -> bytes:
    lexicon, words = factory.lexicon, []
    for piece in marker:
        if isinstance(piece, str):
            words.append(piece.encode(errors="replace"))
            is_valid = piece.isascii() and piece and lexicon.can_encode(words[-1])
        else:
            words.append(control_bytes(piece))
            is_valid = lexicon.trie.token_bytes[piece : piece + 1] == words[-1:]
        if not is_valid:
            raise Refusal(f"this vocabulary cannot write {piece!r}, which the call format needs")
    return b"".join(words)


class RawScalars(ScalarRules):
    """Strings between two markers. No string holds the second, or matches `banned` anywhere."""

    def __init__(
        self,
        factory: RuleFactory,
        relaxer: Relaxer,
        markers: tuple[Marker, Marker],
        banned: Iterable[str] = (),
        is_closed: bool = False,
    ) -> None:
        """With `is_closed`, strings end at the marker's first byte, so that they can be pooled."""
        super().__init__(factory, relaxer, plain_integers=True)
        self._plain = ScalarRules(factory, relaxer, plain_integers=True)
        self._markers, closing = markers, markers[1]
        if not closing:
            raise Refusal("the call format has no marker to end a string")
        first = closing[0]
        self._opening, self._closing = (marker_bytes(factory, each) for each in markers)
        self._follower = self._closing[: 1 if isinstance(first, str) else len(control_bytes(first))]
        rest = first[1:] if isinstance(first, str) else ""
        self._after_follower = (rest, *closing[1:]) if rest else closing[1:]
        self._is_closed = is_closed
        self._given = tuple(filter(None, banned))
        self._banned = self._given
        if isinstance(first, str) and len(closing) == 1:  # No text can hold a control token.
            self._banned += (re.escape(first),)
        self._is_banned = re.compile("|".join(self._banned) or "(?!)").search

    def quoted(self, text: str) -> bytes | None:
        self._factory.meter.spend(len(text) // 128)
        try:
            word = text.encode()
        except UnicodeEncodeError:
            return None
        is_writable = self._lexicon.can_encode(word) and not self._is_banned(text)
        return self._opening + word + self._closing if is_writable else None

    def encodings(self, shape: Literal | Numbers | Strings) -> dict[object, list[bytes]]:
        encodings = super().encodings(shape)
        if isinstance(shape, Literal):
            encodings[shape].append(_PYTHON_WORDS[encodings[shape][0]])
        return encodings

    def string(self, shape: Strings, is_key: bool = False) -> Frame | None:
        text = self._text(shape.tests, shape.min_count, shape.excluded)
        return (text, position) if (position := text.begin(self._max_length(shape))) else None

    def matcher(self, shape: Strings) -> Callable[[str], bool]:
        return self._plain.matcher(shape)

    def string_pool(self, shape: Strings, listed: Iterable[str], needed: int) -> Pool | None:
        if not self._is_closed:
            closed = RawScalars(self._factory, self._relaxer, self._markers, self._given, True)
            return closed.string_pool(shape, listed, needed)
        if not (frame := self.string(shape)):
            return None
        is_pooled = self.matcher(shape)
        texts = [name.encode(errors="replace") for name in listed if is_pooled(name)]
        excluded = sorted(text + self._follower for text in texts if self._follower not in text)
        if not (pool := self._pool(frame, excluded, needed)):
            return None
        tail = marker_symbol(self._factory, self._after_follower)
        size = pool.size - 1 + len(self._opening) + tail.min_length
        return pool._replace(size=size, after_quote=(tail.start,))

    def item_pool(self, shape: Strings, listed: Iterable[str], needed: int) -> Pool | None:
        # A listed string and a pooled one are remembered differently, so none may be both.
        return self.string_pool(shape, listed, needed)

    def _string_spec(
        self, searches: tuple[Search, ...], min_count: int, excluded: tuple[str, ...]
    ) -> LexemeSpec:
        banned = self._banned
        if self._is_closed and len(self._follower) == 1:
            banned = (*self._given, re.escape(self._follower.decode()))
        searches += tuple(Search(pattern, False) for pattern in banned)
        kind = ClosedString if self._is_closed else RawString
        return self._lexicon.raw_string(searches, min_count, excluded, kind, self._follower)
