"""One output's way through a grammar."""

import numpy as np

from replique.errors import GrammarError
from replique.grammar_service.compiler.frames import steering
from replique.grammar_service.compiler.frames.effort import FEW_ALTERNATIVES, check_work
from replique.grammar_service.compiler.frames.stacks import (
    Scanner,
    Stacks,
    advance,
    allowed,
    forced_text,
)
from replique.grammar_service.compiler.grammar import Grammar
from replique.grammar_service.compiler.tokens.sets import Masks, Parts, holds, unite
from replique.grammar_service.compiler.tokens.trie import END, Integers
from replique.grammar_service.compiler.work import Refusal
from replique.grammar_service.protocol.packing import Mask

_FORCED_BYTES_PER_TOKEN = 8


class Matcher:
    """Tells which tokens may come next. Made by a `GrammarCompiler`; use each from one thread.

    Every allowed token leads on to a valid output. End tokens are allowed once the output is valid,
    and from then on nothing else is.
    """

    __slots__ = (
        "_distances",
        "_grammar",
        "_is_steered",
        "_mask",
        "_masks",
        "_packed",
        "_scan",
        "_stacks",
        "_tokens_left",
    )

    def __init__(self, grammar: Grammar, masks: Masks, scan: Scanner, limit: int | None) -> None:
        self._grammar = grammar
        self._masks = masks
        self._scan = scan
        self._stacks = grammar.stacks
        self._tokens_left = limit
        self._distances: steering.Distances = {}
        self._mask: Integers | None = None
        self._packed: tuple[Mask, bool] | None = None
        self._is_steered = False

    def mask(self) -> Integers:
        """The allowed tokens, read-only: token t is bit t % 32 of word t // 32."""
        if self._mask is None:
            words = self._masks.of(self._parts())
            try:
                self._mask = words if self._tokens_left is None else self._steer(words)
            except (Refusal, RecursionError) as error:
                raise self._refusal(error) from None
        return self._mask

    def packed_mask(self) -> tuple[Mask, bool]:
        """The mask in the form that travels, with `can_end`. It is quicker than `mask`."""
        if self._packed is None:
            if self._tokens_left is None and self._masks.trie.ends:
                self._packed = self._masks.packed(self._parts())
            else:
                self._packed = Mask.of(self.mask()), self.can_end()
        return self._packed

    def allows(self, token_id: int) -> bool:
        if not 0 <= token_id < len(self._masks.trie.spellings):
            return False
        if self._mask is not None:
            return holds(self._mask, token_id)
        return bool(self._after(self._masks.trie.spellings[token_id]))

    def can_end(self) -> bool:
        """Whether the output so far is valid as it stands."""
        ends = self._masks.trie.ends
        return self.allows(ends[0]) if ends else bool(self._after(END))

    def steered(self) -> bool:
        """Whether `finish_within` has taken any token out of this mask."""
        if self._tokens_left is not None:
            self.mask()
        return self._is_steered

    def advance(self, token_id: int) -> None:
        """Take a token. If it is not allowed, raises `GrammarError` and stays as it was."""
        spellings = self._masks.trie.spellings
        stacks = self._after(spellings[token_id]) if 0 <= token_id < len(spellings) else ()
        if not stacks:
            raise GrammarError("tokens", f"token id {token_id} is not allowed here")
        if self._tokens_left is not None:
            self._tokens_left -= 1
        elif stacks is self._stacks:
            return
        self._stacks, self._mask, self._packed = stacks, None, None

    def copy(self) -> "Matcher":
        twin = Matcher(self._grammar, self._masks, self._scan, self._tokens_left)
        twin._stacks, twin._distances = self._stacks, self._distances
        twin._mask, twin._packed, twin._is_steered = self._mask, self._packed, self._is_steered
        return twin

    def forced_tokens(self, limit: int) -> list[int]:
        """Up to `limit` tokens of the text that must come next, with JSON spaced as is usual.

        They are a draft: the model may split the text differently, or put whitespace in it.
        """
        stacks, text = self._stacks, b""
        try:
            while len(text) < limit * _FORCED_BYTES_PER_TOKEN and (more := forced_text(stacks)):
                stacks, text = advance(stacks, more), text + more
        except (Refusal, RecursionError):
            pass  # The output may never go there.
        tokens = self._masks.trie.split(text)[:limit]
        if self._tokens_left is not None:
            ahead = self.copy()
            for count, token in enumerate(tokens):
                if not ahead.allows(token):
                    return tokens[:count]
                ahead.advance(token)
        return tokens

    def _parts(self) -> Parts:
        try:
            if self._is_wide():
                check_work(self._stacks, self._grammar.mask_work, is_steered=False)
            return allowed(self._stacks, self._scan)
        except (Refusal, RecursionError) as error:
            raise self._refusal(error) from None

    def _is_wide(self) -> bool:
        return len(self._stacks) > FEW_ALTERNATIVES or self._grammar.is_wide

    def _after(self, text: bytes) -> Stacks:
        try:
            stacks = advance(self._stacks, text)
            if stacks and self._tokens_left is not None:
                self._distances = steering.measure(stacks, self._distances)
                if text != END and self._distances[id(stacks)][0] > self._tokens_left - 2:
                    return ()
        except (Refusal, RecursionError) as error:
            raise self._refusal(error) from None
        return stacks

    def _steer(self, words: Integers) -> Integers:
        """Between the next token and the end token, keep one for each byte of some ending."""
        assert self._tokens_left is not None
        self._distances = steering.measure(self._stacks, self._distances)
        budget = self._tokens_left - 2
        most_work = self._grammar.mask_work if self._is_wide() else None
        pieces = steering.steer(self._stacks, self._distances, budget, most_work)
        if pieces is None:
            self._is_steered = False
            return words
        trie = self._masks.trie
        if not self._distances[id(self._stacks)][0]:
            pieces.append(trie.end_nodes)
        narrowed = unite(trie, pieces)
        narrowed.flags.writeable = False
        self._is_steered = not np.array_equal(narrowed, words)
        return narrowed

    def _refusal(self, error: Exception) -> GrammarError:
        reason = str(error) if isinstance(error, Refusal) else "nests too deeply; simplify it"
        return GrammarError(self._grammar.field, reason)
