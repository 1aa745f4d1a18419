"""Removes a pattern's outer anchors, so that the usual `^...$` has no assertion and stays lazy."""

from replique.grammar_service.compiler.automata.terms import (
    ASSERTS,
    Concat,
    Lookahead,
    Repeat,
    Term,
    Terms,
    Union,
)

_FRONT, _BACK = 0, -1


def whole_text(terms: Terms, pattern: Term, search: bool) -> Term:
    """The texts that match `pattern`: anywhere within them if `search`, else from end to end."""
    padding = terms.any_text if search else terms.empty
    return _pad(terms, _pad(terms, pattern, _BACK, padding), _FRONT, padding)


def _pad(terms: Terms, term: Term, side: int, padding: Term) -> Term:
    """Add `padding` to one side of `term`, given that the text begins or ends on that side."""
    if side == _FRONT and term is terms.text_start:
        return terms.empty
    if side == _BACK and term is terms.text_end:
        return terms.empty
    if side == _BACK and isinstance(term, Lookahead):
        conditions = term.parts[0]
        if padding is terms.empty and not any(each.traits & ASSERTS for each, _ in conditions):
            holds = all(each.accepting == wanted for each, wanted in conditions)
            return terms.empty if holds else terms.nothing
        return terms.concat(term, padding)
    if isinstance(term, Union) and term.traits & ASSERTS:
        return terms.union(_pad(terms, option, side, padding) for option in term.parts[0])
    if isinstance(term, Repeat) and term.traits & ASSERTS and term.parts[1:] == (0, 1):
        return terms.union([padding, _pad(terms, term.parts[0], side, padding)])
    if not isinstance(term, Concat):
        return terms.sequence([padding, term] if side == _FRONT else [term, padding])
    parts = []
    while isinstance(term, Concat):
        parts.append(term.parts[0])
        term = term.parts[1]
    parts.append(term)
    parts[side] = _pad(terms, parts[side], side, padding)
    return terms.sequence(parts)
