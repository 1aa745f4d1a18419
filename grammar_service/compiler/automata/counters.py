"""Counting-set automata, in which a state holds the possible counts of a repeat as intervals.

After `abc`, the pattern `(\\w+ ?){50,100}` may have matched one, two or three rounds. That is one
term with 47 to 99 rounds left, and not three terms.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from replique.grammar_service.compiler.automata.terms import (
    COUNTS,
    COUNTS_FAR,
    COUNTS_MANY,
    Concat,
    Repeat,
    Term,
    Terms,
    Union,
)
from replique.grammar_service.compiler.work import Meter

_Interval = tuple[int, float]
_Box = tuple[_Interval, ...]
"""The rounds left in each of several repeats."""
_Change = Callable[[int, int | None], tuple[int, int | None]]


def merge_counts(terms: Terms, options: list[Term], meter: Meter) -> list[Term]:
    """The same union in fewer options, by joining those that differ only in their counts."""
    if len(options) < 2 or not any(option.traits & COUNTS for option in options):
        return options
    alike = defaultdict(list)
    for option in dict.fromkeys(options):
        alike[option.outline].append(option)
    return [
        option
        for group in alike.values()
        for option in (group if len(group) == 1 else _merge_alike(terms, group, meter))
    ]


def _merge_alike(terms: Terms, group: list[Term], meter: Meter) -> Iterator[Term]:
    # Take the options apart side by side, down to the repeats in which they differ. This lists
    # their tree in postfix order, with None for a concatenation.
    tree: list[tuple[Term, ...] | None] = []
    varying: list[tuple[Term, ...]] = []
    pending = [tuple(group)]
    while pending:
        meter.spend(1 + len(group) // 8)
        column = pending.pop()
        if column.count(column[0]) == len(column):
            tree.append(column[:1])
        elif isinstance(column[0], Concat):
            tree.append(None)
            pending += zip(*[term.parts for term in column], strict=True)
        else:
            tree.append(column)
            varying.append(column)
    tree.reverse()

    boxes = zip(*[map(_interval, column) for column in varying], strict=True)
    unmerged = dict(zip(boxes, group, strict=True))
    for box in _merge_boxes(list(unmerged), meter):
        if box not in unmerged:
            meter.spend(len(tree))
        yield unmerged.get(box) or _rebuild(terms, tree, list(box))


def _interval(repeat: Term) -> _Interval:
    _, least, most = repeat.parts
    return least, math.inf if most is None else most


def _merge_boxes(boxes: list[_Box], meter: Meter) -> list[_Box]:
    """Join boxes that touch along one axis, and drop those that lie inside another."""
    axes = len(boxes[0])
    for axis in range(axes):
        meter.spend(1 + len(boxes) * (4 + axes) // 8)
        lines: defaultdict[tuple[_Box, _Box], list[_Interval]] = defaultdict(list)
        for box in sorted(boxes):
            line, (low, high) = lines[box[:axis], box[axis + 1 :]], box[axis]
            if line and low <= line[-1][1] + 1:
                line[-1] = line[-1][0], max(high, line[-1][1])
            else:
                line.append((low, high))
        boxes = [(*left, each, *right) for (left, right), line in lines.items() for each in line]
    if axes == 1:
        return boxes
    kept = []
    for box in boxes:
        meter.spend(1 + len(boxes) * (8 + axes) // 32)
        if not any(other is not box and _is_inside(box, other) for other in boxes):
            kept.append(box)
    return kept


def _is_inside(box: _Box, other: _Box) -> bool:
    return all(a[0] >= b[0] and a[1] <= b[1] for a, b in zip(box, other, strict=True))


def _rebuild(terms: Terms, tree: list[tuple[Term, ...] | None], counts: list[_Interval]) -> Term:
    stack: list[Term] = []
    for column in tree:
        if column is None:
            stack[-2:] = [terms.concat(*stack[-2:])]
        elif len(column) == 1:
            stack.append(column[0])
        else:
            least, most = counts.pop()
            body = column[0].parts[0]
            stack.append(terms.repeat(body, least, None if most == math.inf else int(most)))
    return stack[0]


def clamp_counts(terms: Terms, term: Term, keep_weight: bool, meter: Meter) -> Term:
    """Cut counts down to what one token can reach."""

    def clamp(least: int, most: int | None) -> tuple[int, int | None]:
        least = least if keep_weight else min(least, terms.reach)
        return least, None if most is None or most > terms.reach else most

    return _map_counts(terms, term, COUNTS_FAR, clamp, meter)


def widen_counts(terms: Terms, state: Term, meter: Meter) -> Term:
    """A term without counts, which matches all that `state` does."""

    def widen(least: int, most: int | None) -> tuple[int, int | None]:
        return min(least, 1), None

    return _map_counts(terms, state, COUNTS, widen, meter)


def narrow_counts(terms: Terms, state: Term, cap: int, meter: Meter) -> Term:
    """A term with counts up to about `cap`, whose every prefix is a prefix of `state`."""

    def narrow(least: int, most: int | None) -> tuple[int, int | None]:
        return least, most and min(most, max(least, cap))

    options = []
    for option in state.parts[0] if isinstance(state, Union) else (state,):
        factors = []
        for factor in _factors(option, meter):
            if not isinstance(factor, Repeat):
                factors.append(factor)
                continue
            body, least, most = factor.parts
            body = _map_counts(terms, body, COUNTS_MANY, narrow, meter)
            most = most and min(1 << most.bit_length() - 1, cap)  # Powers of two recur.
            factors.append(terms.repeat(body, int(least == 1), most))
            if least > 1:  # Whether the rest may follow depends on the count.
                break
        options.append(terms.sequence(factors))
    return terms.union(merge_counts(terms, options, meter))


def _map_counts(terms: Terms, term: Term, trait: int, change: _Change, meter: Meter) -> Term:
    """`term` with new counts for each repeat that has `trait`."""
    heads = []
    while term.traits & trait and isinstance(term, Concat):
        heads.append(_map_counts(terms, term.parts[0], trait, change, meter))
        term = term.parts[1]
    meter.spend(1 + len(heads))
    if term.traits & trait and isinstance(term, Union):
        term = terms.union(_map_counts(terms, each, trait, change, meter) for each in term.parts[0])
    elif term.traits & trait:
        body, least, most = term.parts
        term = terms.repeat(_map_counts(terms, body, trait, change, meter), *change(least, most))
    return terms.sequence([*heads, term])


def _factors(term: Term, meter: Meter) -> Iterator[Term]:
    """The parts of a concatenation, in order. Those without counts are not taken apart."""
    pending = [term]
    while pending:
        meter.spend()
        if isinstance(term := pending.pop(), Concat) and term.traits & COUNTS:
            pending += reversed(term.parts)
        else:
            yield term
