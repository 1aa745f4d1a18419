"""Turns one output's tokens into the parts of a reply."""

from collections.abc import Callable, Iterable, Sequence

from replique.frontend.options import Options
from replique.text.detokenizer import Detokenizer
from replique.text.replies.grammar import ReplyGrammar
from replique.text.replies.markers import symbol_of
from replique.text.replies.parser import ReplyParser
from replique.text.replies.parts import Chunk, PartsBuilder
from replique.text.stops import stop_scanner
from replique.text.tokenizer import Tokenizer


class OutputReader:
    """Parses and scans one token at a time, so the result cannot depend on how events group them.

    Stop strings apply to free text only. Inside a constraint or a call they would leave output
    that is invalid and yet reported as finished.
    """

    __slots__ = (
        "_detokenizer",
        "_keep_stop",
        "_min_tokens",
        "_parser",
        "_reasoning",
        "_stop_controls",
        "_stops",
        "_tokens_read",
        "reply",
        "stop",
    )

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: Options,
        grammar: ReplyGrammar,
        call_id: Callable[[int], str],
    ) -> None:
        free_text = grammar.allows_free_text
        shows_controls = free_text and not options.skip_special_tokens
        decode = tokenizer.decode_token_with_controls if shows_controls else tokenizer.decode_token
        self._detokenizer = Detokenizer(decode)
        self._stops = None
        if free_text and options.stop:
            self._stops = stop_scanner(options.stop, tokenizer, shows_controls)
        self._stop_controls = controls = self._stops.token_ids if self._stops else frozenset()
        parse = grammar.parse if options.parses_reply else None
        self._parser = parse and ReplyParser(parse, tokenizer, shows_controls, controls)
        self._reasoning = grammar.reasoning
        self._keep_stop = free_text and bool(options.include_stop_str_in_output)
        self._min_tokens = options.min_tokens or 0
        self._tokens_read = len(options.resume_token_ids or ())
        self.reply = PartsBuilder(call_id)
        self.stop: str | None = None
        """The stop string that has ended the output."""

    @property
    def reasoning_tokens(self) -> int | None:
        if self._reasoning == "inline":
            return None
        return self._parser.reasoning_tokens if self._parser else 0

    def feed_all(self, token_ids: Sequence[int]) -> int:
        """Returns how many it took, which is fewer than all only after a stop string."""
        if self._parser is None and self._stops is None:
            self._tokens_read += len(token_ids)
            self.reply.add("text", self._detokenizer.feed_all(token_ids))
            return len(token_ids)
        for count, token_id in enumerate(token_ids, 1):
            self.feed(token_id)
            if self.stop is not None:
                return count
        return len(token_ids)

    def feed(self, token_id: int) -> None:
        self._tokens_read += 1
        if self._parser is None:
            is_named = token_id in self._stop_controls
            self._add_text(symbol_of(token_id) if is_named else self._detokenizer.feed(token_id))
        else:
            self._add_chunks(self._parser.feed(token_id))

    def feed_end_token(self, token_id: int) -> None:
        if self._keep_stop or token_id in self._stop_controls:
            self.feed(token_id)

    def finish(self) -> None:
        """Add what was held back, now that the output has ended."""
        if self._parser is not None:
            self._add_chunks(self._parser.finish())
        self._release_text()

    def _add_chunks(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            if self.stop is not None:
                return
            if chunk.kind == "text":
                self._add_text(chunk.text)
            elif chunk.kind == "call" or self._reasoning == "separate":
                self._release_text()
                self.reply.add(*chunk)

    def _add_text(self, text: str) -> None:
        if self._stops is not None:
            text = self._stops.feed(text, armed=self._tokens_read > self._min_tokens)
            self.stop = self._stops.matched
            if self.stop and self._keep_stop:
                text += self.stop
        self.reply.add("text", text)

    def _release_text(self) -> None:
        """The text has ended, so what looked like the start of a stop string is not one."""
        if self._stops is not None and self.stop is None:
            self.reply.add("text", self._stops.flush())
