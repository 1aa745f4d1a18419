"""An incremental recursive-descent parser: output tokens in, chunks of parts out.

A format's parsing code is a generator that reads from a `Scanner` with `yield from`. It is
suspended whenever the text so far is not enough, so the parts never depend on where tokens end.
The grammar has already enforced the syntax, and the parser only has to find the parts.
"""

import re
from codecs import getincrementaldecoder
from collections.abc import Callable, Container, Generator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

from replique.text.replies.markers import SYMBOL, symbol_of, token_of
from replique.text.replies.parts import Chunk, Kind
from replique.text.tokenizer import Tokenizer

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
"""A step of parsing. It yields when it needs more text."""

Write = Callable[[str], None]

_JSON_STRUCTURE = re.compile(r'["{}\[\]]')
_JSON_STRING_BODY = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)


class EndOfOutput(Exception):
    """Unwinds the parsing code when it needs more text and there is none."""


class Scanner:
    """The text that has not been parsed yet, and the chunks that have come of the rest."""

    def __init__(self, decode_control: Callable[[int], bytes], kept: Container[int]) -> None:
        self.buffer = ""
        self.has_ended = False
        self.chunks: list[Chunk] = []
        self.thought_sizes: list[int] | None = None
        """While reasoning is being read, the bytes that each of its tokens added to the buffer."""
        self.earlier_thoughts = 0
        """The tokens of reasoning that has ended."""
        self._decode_control = decode_control
        self._kept = kept

    def write_reasoning(self, text: str) -> None:
        self._write("reasoning", text)

    def write_text(self, text: str) -> None:
        self._write("text", text)

    def start_call(self, name: str) -> None:
        self.chunks.append(Chunk("call", "", name))

    def write_arguments(self, text: str) -> None:
        self._write("call", text)

    def more(self) -> Reading[None]:
        """Wait for the next token."""
        if self.has_ended:
            raise EndOfOutput
        yield

    def take(self, length: int) -> str:
        taken, self.buffer = self.buffer[:length], self.buffer[length:]
        return taken

    def unread(self, text: str) -> None:
        """Put text before the buffer, such as the start of a call that the prompt has written."""
        self.buffer = text + self.buffer

    def peek(self, *options: str) -> Reading[str]:
        """The option that comes next, or "" if none does. No option may begin with another."""
        while True:
            for option in options:
                if self.buffer.startswith(option):
                    return option
            if self.has_ended or not any(each.startswith(self.buffer) for each in options):
                return ""
            yield

    def accept(self, *options: str) -> Reading[str]:
        """As `peek`, but it consumes the option."""
        return self.take(len((yield from self.peek(*options))))

    def skip_any(self, characters: str) -> Reading[None]:
        while not (rest := self.buffer.lstrip(characters)):
            self.buffer = ""
            yield from self.more()
        self.buffer = rest

    def copy_until(self, markers: Sequence[str], write: Write) -> Reading[str]:
        """Pass on the text before the first of the markers, then consume and return that one."""
        search = _marker_search(tuple(markers))
        while True:
            found = search(self.buffer)
            assert found is not None
            if found["marker"]:
                write(self.take(found.start()))
                return self.take(len(found["marker"]))
            write(self.take(len(self.buffer) if self.has_ended else found.start()))
            yield from self.more()

    def read_before(self, *markers: str) -> Reading[str]:
        """The text before the first of the markers, which stays in the buffer."""
        pieces: list[str] = []
        self.unread((yield from self.copy_until(markers, pieces.append)))
        return "".join(pieces)

    def skip_past(self, *markers: str) -> Reading[str]:
        """Drop all up to the end of the first of the markers, and return that one."""
        return self.copy_until(markers, lambda _: None)

    def copy_reasoning(self, end: str, write: Write) -> Reading[None]:
        """As `copy_until`, and it counts the tokens, except those wholly within the marker."""
        sizes = self.thought_sizes = []
        yield from self.copy_until([end], write)
        tail = _size(end + self.buffer)
        while sizes and sizes[-1] <= tail:
            tail -= sizes.pop()
        self.earlier_thoughts += len(sizes)
        self.thought_sizes = None

    def copy_json(self, write: Write) -> Reading[None]:
        """Pass on a JSON object, array or string, with anything before it."""
        depth = 0
        while True:
            while not (found := _JSON_STRUCTURE.search(self.buffer)):
                write(self.take(len(self.buffer)))
                yield from self.more()
            write(self.take(found.end()))
            if found[0] == '"':
                yield from self._copy_string_body(write)
                write('"')
            else:
                depth += 1 if found[0] in "{[" else -1
            if depth <= 0:
                return

    def read_json(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_json(pieces.append)
        return "".join(pieces)

    def _copy_string_body(self, write: Write) -> Reading[None]:
        """Pass on the rest of a JSON string as it is written, and consume its closing quote."""
        while True:
            body = _JSON_STRING_BODY.match(self.buffer)
            assert body is not None
            write(self.take(body.end()))
            if self.buffer.startswith('"'):
                self.take(1)
                return
            if self.has_ended:
                write(self.take(1))  # A backslash, which was waiting for its other half.
            yield from self.more()

    def _write(self, kind: Kind, text: str) -> None:
        def decode(symbol: re.Match[str]) -> str:
            token_id = token_of(symbol[0])
            is_kept = kind == "text" and token_id in self._kept
            return symbol[0] if is_kept else self._decode_control(token_id).decode()

        if not text.isascii():
            text = SYMBOL.sub(decode, text)
        if text:
            self.chunks.append(Chunk(kind, text))


Parse = Callable[[Scanner], Reading[None]]
"""A format's parsing code for one request."""


def parse_text(scanner: Scanner) -> Reading[None]:
    """All the rest is text."""
    yield from scanner.copy_until((), scanner.write_text)


class ReplyParser:
    """Parses one output."""

    def __init__(
        self, parse: Parse, tokenizer: Tokenizer, shows_controls: bool, kept: Container[int] = ()
    ) -> None:
        """The `kept` control tokens stay in the text as symbols, for stop strings to match."""
        self._decode_token = tokenizer.decode_token
        decode = tokenizer.decode_token_with_controls if shows_controls else tokenizer.decode_token
        self._scanner = Scanner(decode, kept)
        self._reading = parse(self._scanner)
        self._utf8 = getincrementaldecoder("utf-8")(errors="replace")
        next(self._reading, None)  # Up to where it needs the first token.

    @property
    def reasoning_tokens(self) -> int:
        return self._scanner.earlier_thoughts + len(self._scanner.thought_sizes or ())

    def feed(self, token_id: int) -> list[Chunk]:
        """The chunks that this token releases."""
        if data := self._decode_token(token_id):
            self._scanner.buffer += self._utf8.decode(data)
        else:
            self._utf8.reset()
            self._scanner.buffer += symbol_of(token_id)
        if self._scanner.thought_sizes is not None:
            self._scanner.thought_sizes.append(len(data) or _size(symbol_of(token_id)))
        return self._resume()

    def finish(self) -> list[Chunk]:
        """The chunks that were held back, now that the output has ended."""
        self._scanner.has_ended = True
        return self._resume()

    def _resume(self) -> list[Chunk]:
        with suppress(EndOfOutput):
            next(self._reading, None)
        chunks, self._scanner.chunks = self._scanner.chunks, []
        return chunks


def _size(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))


@lru_cache(maxsize=256)
def _marker_search(markers: tuple[str, ...]) -> Callable[[str], re.Match[str] | None]:
    """Finds the first marker, or else the tail of the text that could still become one."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    prefixes = sorted({marker[:length] for marker in markers for length in range(len(marker))})
    return re.compile(rf"(?P<marker>{whole})|(?:{'|'.join(map(re.escape, prefixes))})\Z").search
