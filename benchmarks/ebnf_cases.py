"""Grammars for SQL, arithmetic and patches, each with a seeded source of texts that it matches."""

import inspect
import random
import textwrap
from collections.abc import Callable
from typing import NamedTuple

SQL = r"""
start: query ";"?
query: ("WITH"i NAME "AS"i "(" query ")")? select (("UNION"i "ALL"i? | "EXCEPT"i) select)*
select: "SELECT"i "DISTINCT"i? columns "FROM"i source join* where? group? order? limit?
columns: "*" | column ("," column)*
column: expr ("AS"i NAME)?
source: NAME ("AS"i NAME)? | "(" query ")" "AS"i NAME
join: ("INNER"i | "LEFT"i | "RIGHT"i)? "JOIN"i source "ON"i expr
where: "WHERE"i expr
group: "GROUP"i "BY"i expr ("," expr)* ("HAVING"i expr)?
order: "ORDER"i "BY"i key ("," key)*
key: expr ("ASC"i | "DESC"i)?
limit: "LIMIT"i INT ("OFFSET"i INT)?

?expr: expr "OR"i conjunction | conjunction
?conjunction: conjunction "AND"i negation | negation
?negation: "NOT"i negation | test
?test: sum
     | sum ("=" | "<>" | "!=" | "<" | "<=" | ">" | ">=") sum
     | sum "IS"i "NOT"i? "NULL"i
     | sum "LIKE"i STRING
     | sum "BETWEEN"i sum "AND"i sum
     | sum "IN"i "(" (query | expr ("," expr)*) ")"
?sum: sum ("+" | "-") product | product
?product: product ("*" | "/") value | value
?value: NUMBER | STRING | NAME ("." NAME)? | "(" expr ")"
      | NAME "(" ("*" | expr ("," expr)*) ")"
      | "CASE"i ("WHEN"i expr "THEN"i expr)+ ("ELSE"i expr)? "END"i
STRING: /'([^']|'')*'/

%import common.CNAME -> NAME
%import common (INT, NUMBER, WS)
%ignore WS
"""

ARITHMETIC = r"""
start: sum
sum: sum "+" product | sum "-" product | product
product: product "*" factor | product "/" factor | factor
factor: NUMBER | "-" factor | "(" sum ")"
NUMBER: /[0-9]+(\.[0-9]+)?/
%ignore / +/
"""

# The language of Codex's apply_patch tool, with the constructs that its grammar uses.
PATCH = r"""
start: "*** Begin Patch" LF file+ "*** End Patch" LF?
file: "*** Add File: " path added+
    | "*** Delete File: " path
    | "*** Update File: " path ("*** Move to: " path)? edits?
path: /(.+)/ LF
added: "+" /(.*)/ LF -> line
edits: (header | edited)+ ("*** End of File" LF)?
header: ("@@" | "@@ " /(.+)/) LF
edited: ("+" | "-" | " ") /(.*)/ LF
%import common.LF
"""

_TABLES = ["users", "orders", "order_items", "products", "payments", "sessions", "invoices"]
_COLUMNS = [
    *("id", "name", "email", "created_at", "total_amount", "status", "user_id", "price"),
    *("quantity", "country", "last_login", "discount", "category", "description", "is_active"),
]
_STRINGS = ["'paid'", "'New York'", "'2024-01-31'", "'%@example.com'", "'it''s late'", "'東京'"]


def sql(rng: random.Random, depth: int = 2) -> str:
    def maybe(chance: float, make: Callable[[], str]) -> str:
        return make() if rng.random() < chance else ""

    def several(make: Callable[[], str], separator: str = ", ") -> str:
        return separator.join(make() for _ in range(rng.randint(1, 3)))

    def column() -> str:
        return maybe(0.4, lambda: rng.choice("uopt") + ".") + rng.choice(_COLUMNS)

    def value() -> str:
        return rng.choice(
            [
                *[column] * 4,
                lambda: f"{rng.choice(['SUM', 'MAX', 'AVG', 'lower'])}({value()})",
                lambda: f"({column()} {rng.choice('+-*/')} {rng.randrange(1, 500) / 4})",
                lambda: "COUNT(*)",
                lambda: f"CASE WHEN {column()} > 0 THEN {column()} ELSE 0 END",
            ]
        )()

    def test() -> str:
        return rng.choice(
            [
                lambda: f"{value()} {rng.choice(['=', '<', '>=', '<>'])} {rng.randrange(5000)}",
                lambda: f"{column()} {rng.choice(['=', 'LIKE'])} {rng.choice(_STRINGS)}",
                lambda: f"{column()} IS NOT NULL",
                lambda: f"{column()} BETWEEN 10 AND {rng.randrange(11, 99)}",
                lambda: f"({test()} OR NOT {test()})",
                lambda: f"{column()} IN ({sql(rng, depth - 1) if depth else '1, 2, 3'})",
            ]
        )()

    clauses = [
        "SELECT " + several(lambda: value() + maybe(0.3, lambda: f" AS {rng.choice(_COLUMNS)}")),
        f"FROM {rng.choice(_TABLES)} AS {rng.choice('uopt')}",
        maybe(0.4, lambda: f"LEFT JOIN {rng.choice(_TABLES)} AS t ON {column()} = {column()}"),
        maybe(0.8, lambda: "WHERE " + several(test, " AND ")),
        maybe(0.3, lambda: f"GROUP BY {several(column)} HAVING {test()}"),
        maybe(0.4, lambda: f"ORDER BY {column()} DESC"),
        maybe(0.3, lambda: f"LIMIT {rng.randrange(1, 200)}"),
    ]
    return rng.choice(" \n").join(filter(None, clauses))


def arithmetic(rng: random.Random, depth: int = 3) -> str:
    def factor() -> str:
        if depth and rng.random() < 0.3:
            return f"{rng.choice(['', '', '-'])}({arithmetic(rng, depth - 1)})"
        return str(rng.choice([rng.randrange(1000), rng.randrange(4000) / 8]))

    return factor() + "".join(f" {rng.choice('+-*/')} {factor()}" for _ in range(rng.randint(1, 5)))


def patch(rng: random.Random) -> str:
    """Its lines are real code, from Python's own library."""
    code = inspect.getsource(rng.choice([inspect, random, textwrap])).splitlines()
    lines = ["*** Begin Patch"]
    for _ in range(rng.randint(1, 2)):
        path, start = f"src/{rng.choice(_TABLES)}.py", rng.randrange(len(code) - 12)
        excerpt = code[start : start + rng.randint(3, 12)]
        if rng.random() < 0.3:
            lines += [f"*** Add File: {path}", *(f"+{line}" for line in excerpt)]
        else:
            lines += [f"*** Update File: {path}", f"@@ def {rng.choice(_COLUMNS)}():"]
            lines += [rng.choice("  +-") + line for line in excerpt]
    return "\n".join([*lines, "*** End Patch"])


class Case(NamedTuple):
    grammar: str
    text: Callable[[random.Random], str]


CASES = {
    "sql": Case(SQL, sql),
    "arithmetic": Case(ARITHMETIC, arithmetic),
    "patch": Case(PATCH, patch),
}
