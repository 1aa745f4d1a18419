"""Reads one output's tokens as text and tool calls."""

from replique.frontend.options import Options
from replique.text.detokenizer import Detokenizer
from replique.text.stops import StopScanner
from replique.text.tokenizer import Tokenizer
from replique.text.tools.grammar import CallPlan
from replique.text.tools.parser import CallDelta, CallParser


class OutputReader:
    """Takes tokens singly, so the result cannot depend on how they were grouped on the way.

    Stop strings apply to free text only. Inside a constraint or a call they would leave output
    that is invalid and yet reported as finished.
    """

    __slots__ = ("_detokenize", "_keep_stop", "_min_tokens", "_parser", "_read", "_stops", "stop")

    def __init__(
        self, tokenizer: Tokenizer, options: Options, calls: CallPlan | None, free_text: bool
    ) -> None:
        shows_controls = free_text and not options.skip_special_tokens
        decode = tokenizer.decode_token_with_controls if shows_controls else tokenizer.decode_token
        self._detokenize = Detokenizer(decode).feed
        self._parser = CallParser(calls.triggers, calls.opening) if calls else None
        self._stops = StopScanner(options.stop) if free_text and options.stop else None
        self._keep_stop = free_text and bool(options.include_stop_str_in_output)
        self._min_tokens = options.min_tokens or 0
        self._read = 0
        self.stop: str | None = None
        """The stop string that has ended the output."""

    def feed(self, token_id: int) -> str:
        """Return the text that this token releases."""
        self._read += 1
        text = self._detokenize(token_id)
        if self._parser is not None:
            text = self._parser.feed(token_id, text)
        if self._stops is not None:
            text = self._cut_at_stop(self._stops, text)
            if self._parser is not None and self._parser.in_calls and self.stop is None:
                text += self._stops.flush()
                self._stops = None
        return text

    def feed_end_token(self, token_id: int) -> str:
        return self.feed(token_id) if self._keep_stop else ""

    def take_calls(self) -> list[CallDelta]:
        return self._parser.take_calls() if self._parser and self.stop is None else []

    def flush(self) -> str:
        """Return what was held back, now that the output has ended."""
        if self.stop is not None:
            return ""
        text = self._parser.flush() if self._parser else ""
        if self._stops is not None:
            text = self._cut_at_stop(self._stops, text)
            if self.stop is None:
                text += self._stops.flush()
        return text

    def _cut_at_stop(self, stops: StopScanner, text: str) -> str:
        text = stops.feed(text, armed=self._read > self._min_tokens)
        self.stop = stops.matched
        return text + self.stop if self.stop and self._keep_stop else text
