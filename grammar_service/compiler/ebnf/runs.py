"""Sorts a term's matches by the *run* that they end in: the characters of an unbounded repeat.

Of `[a-z]+|"[^"]*"`, the first half ends in a run of letters, and the second in none.
"""

from replique.grammar_service.compiler.automata import characters
from replique.grammar_service.compiler.automata.characters import Characters
from replique.grammar_service.compiler.automata.terms import (
    ASSERTS,
    CharSet,
    Concat,
    Repeat,
    Term,
    Terms,
    Union,
)
from replique.grammar_service.compiler.work import Meter

Endings = dict[Characters, Term]


def split_by_run(terms: Terms, root: Term, meter: Meter) -> Endings:
    """Terms that together match what `root` does, each by its run."""
    endings, _ = _Splitter(terms, meter).split(root)
    if len(endings) < 2:
        return dict.fromkeys(endings or [()], root)
    if not root.weight:
        endings[()] = terms.union([endings.get((), terms.empty), terms.empty])
    return dict(sorted(endings.items()))


class _Splitter:
    def __init__(self, terms: Terms, meter: Meter) -> None:
        self._terms = terms
        self._members = {bit: members for members, bit in terms.sets.items()}
        self._meter = meter
        self._known: dict[Term, tuple[Endings, Characters]] = {}

    def split(self, term: Term) -> tuple[Endings, Characters]:
        """Its matches that are not empty, and the characters that match it alone."""
        if term not in self._known:
            self._known[term] = self._analyse(term)
        return self._known[term]

    def _analyse(self, term: Term) -> tuple[Endings, Characters]:
        terms = self._terms
        if term.traits & ASSERTS and not term.weight:
            return {(): term}, ()
        if isinstance(term, CharSet):
            return {(): term}, self._members[term.parts[0]]
        if isinstance(term, Union):
            splits = [self.split(option) for option in term.parts[0]]
            pairs = [pair for endings, _ in splits for pair in endings.items()]
            return self._grouped(pairs), self._union(*(singles for _, singles in splits))
        if isinstance(term, Repeat):
            body, least, most = term.parts
            endings, singles = self.split(body)
            earlier = terms.repeat(body, max(least - 1, 0), most and most - 1)
            loop = singles if most is None else ()
            pairs = [
                (self._union(run, loop), terms.concat(earlier, last))
                for run, last in endings.items()
            ]
            return self._grouped(pairs), () if least > 1 else singles
        return self._split_chain(term) if isinstance(term, Concat) else ({}, ())

    def _split_chain(self, term: Term) -> tuple[Endings, Characters]:
        chain = [term]  # It may be thousands long, which rules out recursion.
        while isinstance(chain[-1].parts[1], Concat):
            chain.append(chain[-1].parts[1])
        endings, singles = self.split(chain[-1].parts[1])
        for head, tail in (link.parts for link in reversed(chain)):
            head_endings, head_singles = self.split(head)
            pairs = [(run, self._terms.concat(head, last)) for run, last in endings.items()]
            if not tail.weight and not tail.traits & ASSERTS:
                # In `a[0-9]*`, a lone "a" ends in an empty run of digits.
                loop = characters.intersection(singles, self._union(*endings))
                pairs += [(self._union(run, loop), last) for run, last in head_endings.items()]
            endings = self._grouped(pairs)
            singles = self._union(
                () if tail.weight else head_singles, () if head.weight else singles
            )
        return endings, singles

    def _grouped(self, pairs: list[tuple[Characters, Term]]) -> Endings:
        self._meter.spend(sum(3 + len(run) // 64 for run, _ in pairs))
        groups: dict[Characters, list[Term]] = {}
        for run, term in pairs:
            groups.setdefault(run, []).append(term)
        return {run: self._terms.union(options) for run, options in groups.items()}

    def _union(self, *sets: Characters) -> Characters:
        self._meter.spend(1 + sum(map(len, sets)) // 8)
        return characters.union(sets)
