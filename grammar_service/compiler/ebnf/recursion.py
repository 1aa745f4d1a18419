"""Arden's rule: turns a rule's recursion at either of its ends into loops.

`list: list "," item | item` becomes `item ("," item)*`, which may then be part of one DFA.
`e: e "+" e | "-" e | N` becomes `"-"* N ("+" "-"* N)*`, which is no longer ambiguous.
"""

from replique.grammar_service.compiler.ebnf.expressions import (
    EMPTY,
    NOTHING,
    Expr,
    Name,
    OneOf,
    Repeated,
    Series,
    one_of,
    repeated,
    series,
)
from replique.grammar_service.compiler.work import Meter

_FRONT, _BACK = 0, -1


def as_loops(name: str, body: Expr, meter: Meter) -> Expr:
    """Reads the body as `a infix a | prefix a | a suffix | base`, where `a` is the rule itself."""
    before_last, others = _split(body, name, _BACK, meter)
    infix, prefix = _split(before_last, name, _FRONT, meter)
    suffix, base = _split(others, name, _FRONT, meter)
    operand = series([repeated(prefix, 0, None), base, repeated(suffix, 0, None)])
    return series([operand, repeated(series([infix, operand]), 0, None)])


def _split(expr: Expr, name: str, side: int, meter: Meter) -> tuple[Expr, Expr]:
    """What stands beside the rule in the options that have it on that side, and the others."""
    meter.spend(1 + len(expr.children) // 8)
    if isinstance(expr, Name) and expr.name == name:
        return EMPTY, NOTHING
    beside: Expr = NOTHING
    others = expr
    if isinstance(expr, OneOf):
        pairs = [_split(option, name, side, meter) for option in expr.children]
        beside, others = (one_of(pair[half] for pair in pairs) for half in (0, 1))
    elif isinstance(expr, Repeated) and (expr.least, expr.most) == (0, 1):
        beside, others = _split(expr.body, name, side, meter)
        others = repeated(others, 0, 1)
    elif isinstance(expr, Series) and expr is not EMPTY:
        before, after = expr.children[:side], expr.children[1:] if side == _FRONT else ()
        beside, others = _split(expr.children[side], name, side, meter)
        beside, others = series([*before, beside, *after]), series([*before, others, *after])
    return beside, expr if beside is NOTHING else others
