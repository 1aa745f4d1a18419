"""The matcher: one output's parser state, and the mask of the tokens that may come next."""

from typing import Self

import numpy as np

from replique.errors import GrammarError
from replique.grammar_service.compiler.frames import steering
from replique.grammar_service.compiler.frames.mask_work import FEW_LEXEMES, check_work
from replique.grammar_service.compiler.frames.stacks import (
    Scanner,
    Stacks,
    advance,
    allowed,
    forced_text,
)
from replique.grammar_service.compiler.grammar import Grammar
from replique.grammar_service.compiler.tokens.sets import (
    MaskBuilder,
    MaskParts,
    has_token,
    union_of,
)
from replique.grammar_service.compiler.tokens.trie import EOS, Int32Array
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

    def __init__(
        self, grammar: Grammar, masks: MaskBuilder, scan: Scanner, limit: int | None
    ) -> None:
        self._grammar = grammar
        self._masks = masks
        self._scan = scan
        self._stacks = grammar.stacks
        self._tokens_left = limit
        self._distances: steering.Distances = {}
        self._mask: Int32Array | None = None
        self._packed: tuple[Mask, bool] | None = None
        self._is_steered = False

    @property
    def grammar(self) -> Grammar:
        return self._grammar

    def mask(self) -> Int32Array:
        """The allowed tokens, read-only: token t is bit t % 32 of word t // 32."""
        if self._mask is None:
            words = self._masks.of(self._parts())
            try:
                self._mask = words if self._tokens_left is None else self._steer(words)
            except (Refusal, RecursionError) as error:
                raise self._refusal(error) from None
        return self._mask

    def packed_mask(self) -> tuple[Mask, bool]:
        """The mask in its wire format, and `can_end()`. It is quicker than `mask`."""
        if self._packed is None:
            if self._tokens_left is None and self._masks.trie.eos_ids:
                self._packed = self._masks.packed(self._parts())
            else:
                self._packed = Mask.of(self.mask()), self.can_end()
        return self._packed

    def allows(self, token_id: int) -> bool:
        if not 0 <= token_id < len(self._masks.trie.token_bytes):
            return False
        if self._mask is not None:
            return has_token(self._mask, token_id)
        return bool(self._after(self._masks.trie.token_bytes[token_id]))

    def can_end(self) -> bool:
        """Whether the output so far is valid as it stands."""
        ends = self._masks.trie.eos_ids
        return self.allows(ends[0]) if ends else bool(self._after(EOS))

    def steered(self) -> bool:
        """Whether `finish_within` has taken any token out of this mask."""
        if self._tokens_left is not None:
            self.mask()
        return self._is_steered

    def advance(self, token_id: int) -> None:
        """Take a token. If it is not allowed, raises `GrammarError` and stays as it was."""
        token_bytes = self._masks.trie.token_bytes
        stacks = self._after(token_bytes[token_id]) if 0 <= token_id < len(token_bytes) else ()
        if not stacks:
            raise GrammarError("tokens", f"token id {token_id} is not allowed here")
        if self._tokens_left is not None:
            self._tokens_left -= 1
        elif stacks is self._stacks:
            return
        self._stacks, self._mask, self._packed = stacks, None, None

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        twin._grammar, twin._masks, twin._scan = self._grammar, self._masks, self._scan
        twin._stacks, twin._distances = self._stacks, self._distances
        twin._tokens_left = self._tokens_left
        twin._mask, twin._packed, twin._is_steered = self._mask, self._packed, self._is_steered
        return twin

    def forced_tokens(self, limit: int) -> list[int]:
        """Jump-forward decoding: up to `limit` tokens of the text that must come next.

        They are only a draft, with JSON spaced as is usual. The model may split the text into other
        tokens, or put whitespace in it.
        """
        stacks, text = self._stacks, b""
        try:
            while len(text) < limit * _FORCED_BYTES_PER_TOKEN and (more := forced_text(stacks)):
                stacks, text = advance(stacks, more), text + more
        except (Refusal, RecursionError):
            pass  # The mask reports it, if the output ever gets that far.
        tokens = self._masks.trie.tokenize_greedy(text)[:limit]
        if self._tokens_left is not None:
            ahead = self.copy()
            for count, token in enumerate(tokens):
                if not ahead.allows(token):
                    return tokens[:count]
                ahead.advance(token)
        return tokens

    def _parts(self) -> MaskParts:
        try:
            if self._has_many_lexemes():
                check_work(self._stacks, self._grammar.mask_work, is_steered=False)
            return allowed(self._stacks, self._scan)
        except (Refusal, RecursionError) as error:
            raise self._refusal(error) from None

    def _has_many_lexemes(self) -> bool:
        return len(self._stacks) > FEW_LEXEMES or self._grammar.has_many_lexemes

    def _after(self, text: bytes) -> Stacks:
        try:
            stacks = advance(self._stacks, text)
            if stacks and self._tokens_left is not None:
                self._distances = steering.measure(stacks, self._distances)
                if text != EOS and self._distances[id(stacks)][0] > self._tokens_left - 2:
                    return ()
        except (Refusal, RecursionError) as error:
            raise self._refusal(error) from None
        return stacks

    def _steer(self, words: Int32Array) -> Int32Array:
        """Remove the tokens after which the output might not fit, at one token for each byte."""
        assert self._tokens_left is not None
        self._distances = steering.measure(self._stacks, self._distances)
        budget = self._tokens_left - 2
        max_work = self._grammar.mask_work if self._has_many_lexemes() else None
        token_sets = steering.steer(self._stacks, self._distances, budget, max_work)
        if token_sets is None:
            self._is_steered = False
            return words
        trie = self._masks.trie
        if not self._distances[id(self._stacks)][0]:
            token_sets.append(trie.eos_nodes)
        narrowed = union_of(trie, token_sets)
        narrowed.flags.writeable = False
        if self._distances[id(self._stacks)][0] and not narrowed.any():
            # Distances do not know that a grammar's text cannot hold its closing tag.
            raise Refusal("has no ending that fits in the tokens that are left")
        self._is_steered = not np.array_equal(narrowed, words)
        return narrowed

    def _refusal(self, error: Exception) -> GrammarError:
        reason = str(error) if isinstance(error, Refusal) else "nests too deeply; simplify it"
        return GrammarError(self._grammar.field, reason)
