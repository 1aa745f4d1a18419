"""Finds the tokens that a DFA state allows, walking as little of the token trie as it can.

It skips slices of tokens that cannot fail (as llguidance does), walks only the tokens that depend
on a count (as XGrammar does), and reuses a recent walk whose transition table is isomorphic.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from replique.grammar_service.compiler.automata.automaton import CHARACTER, Automaton, State
from replique.grammar_service.compiler.automata.tables import (
    NO_WORDS,
    Recording,
    Table,
    WalkResult,
    search,
)
from replique.grammar_service.compiler.automata.undecided import Undecided, split_tokens
from replique.grammar_service.compiler.tokens import walks
from replique.grammar_service.compiler.tokens.encoding import RAW, is_quoted
from replique.grammar_service.compiler.tokens.groups import EVERY_GROUP, groups_of
from replique.grammar_service.compiler.tokens.sets import ScoredTokens, token_set_of, union_of
from replique.grammar_service.compiler.tokens.trie import ROOT, Nodes, Trie
from replique.grammar_service.compiler.work import LimitExceeded, Meter

_ESCAPED = groups_of('"\\' + "".join(map(chr, range(0x20))))
_LETTERS = groups_of("etaoinshr")
_MAX_SAFE_STATES = 24
_MAX_CHARACTER_BYTES = 6
_BRACKET_CAPS = (4, 32)
"""A low cap is shared by more states, and is enough if it leaves few tokens undecided."""
_FEW_TOKENS = 32
_SPECULATIVE_SHARE = 8
"""An attempt to shorten a walk may take `mask_work` divided by this, and is then given up."""
_MAX_RECORDINGS = 6
_MAX_RECORDED_STATES = 64
_MIN_RECORDED_WORK = 400
"""A shorter walk is quicker to do again than to look up."""


class Walker:
    def __init__(self, trie: Trie, automaton: Automaton, max_work: int, is_last: bool) -> None:
        """With `is_last`, no text follows this one, so it never ends inside a token."""
        self._trie = trie
        self._automaton = automaton
        self._max_work = max_work
        self._is_last = is_last

    def walk(
        self, state: State, pending: int, frontier: Nodes, columns: Sequence[int]
    ) -> tuple[WalkResult, ScoredTokens | None]:
        """With `columns`, it also records those numbers for each token."""
        if frontier == ROOT and not (pending or columns):
            # A skipped token is not followed past the end of the text.
            if not (is_quoted(self._automaton.encoding) or self._is_last):
                return self._walk_whole(state, self._max_work), None
            return self._walk_undecided(state) or self._walk_sliced(state, self._max_work), None
        trie = self._trie
        table = Table(self._automaton, state, Meter("mask_work", self._max_work))
        with search(trie, table, self._is_last, trie.arrays, frontier, pending) as (tokens, found):
            scored = ScoredTokens(trie, tokens, columns, len(frontier) == 4) if columns else None
            return found._replace(body=token_set_of(trie, tokens[:, walks.NODE], None)), scored

    def _walk_whole(self, state: State, max_work: int) -> WalkResult:
        """A walk from the root, unless a recent one can be replayed."""
        trie, automaton = self._trie, self._automaton
        recordings: tuple[Recording, ...] = automaton.memo.get("recordings") or ()
        for recording in recordings:
            with suppress(LimitExceeded):
                replayed = recording.replay(
                    automaton, state, Meter("mask_work", max_work // _SPECULATIVE_SHARE)
                )
                if replayed and _MIN_RECORDED_WORK <= replayed[0].work <= max_work:
                    return self._bounded_by(*replayed)
        table = Table(automaton, state, Meter("mask_work", max_work))
        with search(trie, table, self._is_last, trie.arrays) as (tokens, found):
            found = found._replace(body=token_set_of(trie, tokens[:, walks.NODE], None))
        if found.work < _MIN_RECORDED_WORK or len(table.states) > _MAX_RECORDED_STATES:
            return found
        recording = Recording(table, found)
        recordings = (recording, *recordings)[:_MAX_RECORDINGS]
        automaton.memo.put("recordings", recordings, recording.size, (found.body, found.ends))
        return self._bounded_by(found, table.states)

    def _bounded_by(self, found: WalkResult, states: list[State]) -> WalkResult:
        """Maxima from the states alone, so that a replay gives those of the walk that it saves."""
        size = max(state.weight % CHARACTER for state in states)
        return self._covering(
            found._replace(most_need=0, most_distance=0), size, size + _MAX_CHARACTER_BYTES
        )

    def _walk_sliced(self, state: State, max_work: int) -> WalkResult:
        """A walk from the root that skips the tokens made of safe groups of characters."""
        trie = self._trie
        try:
            safe, around = self._safe_groups(
                state, Meter("mask_work", max_work // _SPECULATIVE_SHARE)
            )
        except LimitExceeded:
            safe = 0
        if not safe:
            return self._walk_whole(state, max_work)
        table = Table(self._automaton, state, Meter("mask_work", max_work), True, around)
        words = trie.slice_mask(safe) if around else union_of(trie, ())
        skipping = safe, NO_WORDS if around else words
        with search(trie, table, self._is_last, trie.arrays, ROOT, 0, *skipping) as (tokens, found):
            found = found._replace(body=token_set_of(trie, tokens[:, walks.NODE], words))
        return self._covering(found, table.heaviest, _MAX_CHARACTER_BYTES * table.heaviest)

    def _walk_undecided(self, state: State) -> WalkResult | None:
        """A walk from the root over only the tokens that depend on the state's counts."""
        trie, automaton = self._trie, self._automaton
        meter = Meter("mask_work", self._max_work)
        if not self._allows(state, "t", meter):  # Few tokens fit, so a whole walk is short.
            return None
        for cap in _BRACKET_CAPS:
            if not (bracket := automaton.bracket(state, cap, meter)):
                return None
            undecided = self._undecided(bracket.narrow, bracket.wide)
            if undecided and (cap == _BRACKET_CAPS[-1] or undecided.tokens <= _FEW_TOKENS):
                break
        else:
            return None
        table = Table(automaton, state, meter)
        with search(trie, table, self._is_last, undecided.arrays) as (tokens, found):
            body, nodes = undecided.accepted, undecided.nodes[tokens[:, walks.NODE]]
        found = found._replace(
            body=token_set_of(trie, nodes, body.words.copy()) if len(nodes) else body,
            ends=undecided.nodes[np.frombuffer(found.ends, np.int32)].tobytes(),
            work=found.work + undecided.work,
        )
        return self._covering(found, bracket.max_bytes, bracket.max_bytes + _MAX_CHARACTER_BYTES)

    def _undecided(self, narrow: State, wide: State) -> Undecided | None:
        memo = self._automaton.memo
        if (known := memo.get(key := (narrow, wide, "undecided"))) is None:
            undecided = None
            # Dropping a count can multiply the states, and the exact walk may still be cheap.
            with suppress(LimitExceeded):
                inner, outer = self._walk_once(narrow), self._walk_once(wide)
                work = inner.work + outer.work
                undecided = split_tokens(self._trie, inner.body, outer.body, outer.ends, work)
            memo.put(key, known := (undecided,), undecided.size if undecided else 0)
        return known[0]

    def _walk_once(self, state: State) -> WalkResult:
        memo = self._automaton.memo
        if (found := memo.get(key := (state, "bracket"))) is None:
            found = self._walk_sliced(state, self._max_work // _SPECULATIVE_SHARE)
            memo.put(key, found, found.needs.nbytes, (found.body, found.ends))
        return found

    def _allows(self, state: State, letter: str, meter: Meter) -> bool:
        targets = self._automaton.row(state, meter).targets
        return targets[self._automaton.partition.classes[ord(letter)]] is not None

    def _covering(self, found: WalkResult, characters: int, size: int) -> WalkResult:
        """Raise its maxima to cover skipped tokens, after which at most so much is left."""
        return found._replace(
            most_need=max(found.most_need, self._trie.lookahead + characters),
            most_distance=max(found.most_distance, size + 1),  # With a closing quote.
        )

    def _safe_groups(self, start: State, meter: Meter) -> tuple[int, list[State]]:
        """Character groups whose tokens are all allowed, and so need no walk (llguidance's slicer).

        It also returns states whose weights bound those that such tokens reach. If that list is
        empty, the groups are safe only from states that have a fallback.
        """
        automaton = self._automaton
        if not self._allows(start, "e", meter):
            return 0, []
        by_class = automaton.partition.groups
        usable = EVERY_GROUP & ~by_class[0] & ~(0 if automaton.encoding == RAW else _ESCAPED)
        if fallback := automaton.fallback(start):
            return usable, [fallback]
        if any(target and automaton.fallback(target) for target in automaton.row(start).targets):
            return usable, []
        safe, states = usable, [start]
        for state in states:
            pairs = list(zip(automaton.row(state, meter).targets, by_class, strict=True))
            for target, groups in pairs:
                safe &= -1 if target else ~groups
            reached = dict.fromkeys(target for target, groups in pairs if groups & safe)
            states += [target for target in reached if target and target not in states]
            if _LETTERS & ~safe or len(states) > _MAX_SAFE_STATES:
                return 0, []
        return safe, states
