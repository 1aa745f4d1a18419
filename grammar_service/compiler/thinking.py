"""The matcher of a reply that may begin with reasoning, which counts it against a budget."""

from typing import Self

import numpy as np

from replique.errors import GrammarError
from replique.grammar_service.compiler.frames import steering
from replique.grammar_service.compiler.frames.stacks import Scanner
from replique.grammar_service.compiler.grammar import Grammar
from replique.grammar_service.compiler.matcher import Matcher
from replique.grammar_service.compiler.tokens.sets import MaskBuilder
from replique.grammar_service.compiler.tokens.trie import Int32Array
from replique.grammar_service.protocol.packing import Mask

_ANSWER_SHARE = 4
"""With `finish_within` and no budget that fits, the answer keeps 1/4 of the spare tokens."""


class ThinkingMatcher(Matcher):
    """Once the budget is spent, each mask holds only the next token of the end marker.

    The count is a function of the output alone, so it is the same after a failover or a draft.
    """

    __slots__ = ("_budget", "_is_thinking", "_limit_cuts", "_thinking", "_thoughts_left")

    def __init__(
        self,
        grammar: Grammar,
        masks: MaskBuilder,
        scan: Scanner,
        limit: int | None,
        budget: int | None,
    ) -> None:
        super().__init__(grammar, masks, scan, limit)
        assert grammar.thinking is not None
        self._thinking = grammar.thinking
        self._budget = budget
        self._is_thinking = self._limit_cuts = False
        self._thoughts_left: int | None = None
        """Tokens until the marker is forced. Below 0, it counts the marker's own tokens."""
        self._begin_if_opened()

    def mask(self) -> Int32Array:
        if not (forced := self._forced_ids()):
            return super().mask()
        words = np.zeros(self._masks.trie.mask_words, np.int32)
        words.view(np.uint32)[forced[0] >> 5] = 1 << (forced[0] & 31)
        words.flags.writeable = False
        return words

    def packed_mask(self) -> tuple[Mask, bool]:
        return (Mask.of(self.mask()), False) if self._forced_ids() else super().packed_mask()

    def allows(self, token_id: int) -> bool:
        forced = self._forced_ids()
        return token_id == forced[0] if forced else super().allows(token_id)

    def steered(self) -> bool:
        return self._limit_cuts if self._forced_ids() else super().steered()

    def forced_tokens(self, limit: int) -> list[int]:
        return list(self._forced_ids()[:limit]) or super().forced_tokens(limit)

    def advance(self, token_id: int) -> None:
        if (forced := self._forced_ids()) and token_id != forced[0]:
            raise GrammarError("tokens", f"token id {token_id} is not allowed here")
        super().advance(token_id)
        if not self._is_thinking:
            self._begin_if_opened()
        elif self._stacks[0][0][0] is not self._thinking.rule:
            self._is_thinking, self._thoughts_left = False, None
        elif self._thoughts_left is not None:
            self._thoughts_left -= 1

    def copy(self) -> Self:
        twin = super().copy()
        twin._thinking, twin._budget = self._thinking, self._budget
        twin._is_thinking, twin._limit_cuts = self._is_thinking, self._limit_cuts
        twin._thoughts_left = self._thoughts_left
        return twin

    def _forced_ids(self) -> tuple[int, ...]:
        left = self._thoughts_left
        return () if left is None or left > 0 else self._thinking.end_ids[-left:]

    def _begin_if_opened(self) -> None:
        for stack in self._stacks:
            if stack[0][0] is self._thinking.rule:
                # Free text could have begun with the marker too, but a parser takes it as one.
                self._stacks, self._is_thinking = (stack,), True
                self._set_budget()
                return

    def _set_budget(self) -> None:
        self._thoughts_left = self._budget
        if self._tokens_left is None:
            return
        after_marker = steering.measure(self._stacks, {})[id(self._stacks)][0] - 1
        spare = self._tokens_left - len(self._thinking.end_ids) - after_marker - 1
        if self._budget is None or self._budget > spare:
            self._thoughts_left, self._limit_cuts = spare - spare // _ANSWER_SHARE, True
