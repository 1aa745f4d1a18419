"""Advances a matcher by one call, and works out the masks that answer it."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from replique.core.vocabulary import Vocabulary
from replique.errors import GrammarError
from replique.grammar_service.protocol.calls import Answer, Call

if TYPE_CHECKING:
    from replique.grammar_service.compiler import Matcher


class Answerer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._size = len(vocabulary)
        self._ends = frozenset(vocabulary.eos_token_ids)

    def answer(self, matcher: "Matcher", call: Call, checkpoint: Callable[[], None]) -> Answer:
        """`matcher` takes the call's tokens, but not its draft."""
        for token in call.tokens:
            if not 0 <= token < self._size:
                raise GrammarError("tokens", f"token id {token} is outside the vocabulary")
            matcher.advance(token)
            checkpoint()
        if call.draft or call.max_forced:
            return self._look_ahead(matcher, call, checkpoint)
        mask, complete = matcher.packed_mask()
        return Answer(call.session, (), (mask,), (complete,), (matcher.steered(),))

    def _look_ahead(self, matcher: "Matcher", call: Call, checkpoint: Callable[[], None]) -> Answer:
        draft, views = [], [(*matcher.packed_mask(), matcher.steered())]
        try:
            for token, after in self._drafted(matcher, call):
                views.append((*after.packed_mask(), after.steered()))
                draft.append(token)
                checkpoint()
        except GrammarError:
            pass  # The request may never take this draft, so a limit hit here must not end it.
        return Answer(call.session, tuple(draft), *zip(*views, strict=True))

    def _drafted(self, matcher: "Matcher", call: Call) -> Iterator[tuple[int, "Matcher"]]:
        """Each drafted token, with a matcher that has just taken it."""
        draft: Sequence[int] = call.draft
        if not (draft and self._may_draft(matcher, draft[0])):
            draft = matcher.forced_tokens(call.max_forced) if call.max_forced else ()
        ahead = matcher.copy()
        for token in draft:
            if not self._may_draft(ahead, token):
                return
            ahead.advance(token)
            yield token, ahead

    def _may_draft(self, matcher: "Matcher", token: int) -> bool:
        return 0 <= token < self._size and token not in self._ends and matcher.allows(token)
