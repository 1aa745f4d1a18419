"""Families of Lark and GBNF grammars that are costly for their size, for grammar_limits.py."""

from collections.abc import Callable


def _lines(n: int, line: Callable[[int], str]) -> str:
    return "\n".join(map(line, range(n))) + "\n"


def _options(n: int, option: Callable[[int], str]) -> str:
    return " | ".join(map(option, range(n)))


def _word(number: int) -> str:
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def _letter(number: int) -> str:
    return chr(0x10000 + number)


_NESTS = '| "(" start ")"\n'
_IGNORES = "%ignore / +/\n"

GRAMMARS: dict[str, Callable[[int], str]] = {
    # The source.
    "comments": lambda n: "#\n" * 4 * n + 'start: "a"',
    "comments after a rule": lambda n: 'start: "a"' + "\n#" * 4 * n + "\n!",
    "line continuations": lambda n: "start: " + "\\\n" * 4 * n,
    "blanks": lambda n: "root ::= a" + " " * 4 * n + "b" + "\n" * 4 * n,
    "escapes": lambda n: 'start: "' + "\\n" * 2 * n + '"',
    "a long string": lambda n: 'start: "' + "a" * 4 * n + '"' + _NESTS,
    "a long string in a loop": lambda n: 'root ::= "' + "a" * 4 * n + '"*',
    "a long caseless string": lambda n: 'start: "' + "é" * 2 * n + '"i',
    "a long regex": lambda n: "start: /" + "a" * 4 * n + "/",
    "a long class": lambda n: "root ::= [" + "".join(_letter(2 * k) for k in range(n)) + "]",
    "groups": lambda n: "root ::= " + "(" * n + '"a"' + ")" * n,
    "operators": lambda n: 'root ::= "a"' + "{1,2}" * n,
    "imports": lambda n: _lines(n, lambda k: f"%import common.SIGNED_NUMBER -> N{k}") + "start: N0",
    "extensions": lambda n: 'start: "a"\n' + _lines(n, lambda k: f'%extend start: "{k}"'),
    # Names.
    "doubling terminals": lambda n: (
        f'start: A{n}\nA0: /(?!b)a?/ "c"?\n' + _lines(n, lambda k: f"A{k + 1}: A{k} A{k}")
    ),
    "doubling rules": lambda n: (
        f'root ::= a{n}\na0 ::= "a"?\n' + _lines(n, lambda k: f"a{k + 1} ::= a{k} a{k}")
    ),
    "endless templates": lambda n: (
        'start: t{"a"}\nu{x}: x\nt{x}: x | ' + _options(n, lambda _: "t{u{x}}")
    ),
    "a chain of corners": lambda n: (
        f'start: a0\na{n}: "a" {_NESTS}' + _lines(n, lambda k: f'a{k}: a{k + 1} "+" a{k + 1}')
    ),
    "a cycle of corners": lambda n: (
        "start: a0\n" + _lines(n, lambda k: f'a{k}: a{(k + 1) % n} "{k}" | "a"')
    ),
    # Terminals.
    "words": lambda n: "start: " + _options(n, lambda k: f'"{_word(k)}"') + _NESTS,
    "words after any text": lambda n: (
        f"start: any name {_NESTS}any: /.*/\nname: " + _options(n, lambda k: f'"{_word(k)}"i')
    ),
    "keywords": lambda n: f"{_IGNORES}start: |" + _options(n, lambda k: f'"{_word(k)}"i start'),
    "patterns": lambda n: f"start: {_options(n, lambda k: f'/[^{_letter(k)}]+/ start')} |",
    "Unicode patterns": lambda n: f"{_IGNORES}start: " + _options(n, lambda k: rf"/{k}\w+/"),
    "lazy patterns": lambda n: f"start: /.*?a.{{{n}}}/",
    "guards": lambda n: f"start: ({_options(n, lambda k: f'/[a{_letter(k)}]+/')})+\n{_IGNORES}",
    "ignored terminals": lambda n: 'start: "a"+\n' + _lines(n, lambda k: f"%ignore /[ {k}]+x*/"),
    # Parses.
    "optional items": lambda n: f"{_IGNORES}start: " + '"a"? ' * n,
    "optional calls": lambda n: "start: " + "x " * n + f'\nx: "a"? {_NESTS}',
    "large counts": lambda n: f"start: (x~0..{n})~{n}..{n * n % 10**9 + n}\nx: /./? {_NESTS}",
    "ambiguity": lambda n: f"start: {_options(min(n, 500), lambda k: 'start ' * k + '/./')}",
    "overlapping text": lambda n: f'start: /.*/ /.*/ start ")" | /.{{1,{n}}}/',
    "a stack for each letter": lambda n: (
        "start: |" + _options(n, lambda k: f'/[^{chr(97 + k % 26)}]/ start "{k}"')
    ),
}
