"""Random context-free grammars in both notations, and lark as a judge of them."""

import contextlib
import functools
import math
from typing import NamedTuple

import lark

from replique.grammar_service.compiler.frames import steering
from tests.support.grammars import allowed


class _Terminal(NamedTuple):
    lark: str
    gbnf: str
    samples: list[str]


# Python's `re` finds the longest match of each, so lark's dynamic_complete lexer finds them all.
_TERMINALS = [
    *(_Terminal(f'"{word}"', f'"{word}"', [word]) for word in [*"ab,[]", "ab", "aa", "]]", "é"]),
    _Terminal(r'"\""', r'"\""', ['"']),
    _Terminal(r'"\n"', r'"\n"', ["\n"]),
    _Terminal('" a"', '" a"', [" a"]),
    _Terminal('"ab"i', "([aA] [bB])", ["ab", "Ab", "AB"]),
    _Terminal('"a".."b"', "[a-b]", ["a", "b"]),
    _Terminal("/[ab]+/", "[ab]+", ["a", "ba", "bbb"]),
    _Terminal("/[0-2]+/", "[0-2]+", ["1", "10"]),
    _Terminal("/[a1][ab0-2]*/", "([a1] [ab0-2]*)", ["a", "a1", "12"]),
    _Terminal("/[0-2]+|,a*|b/", '([0-2]+ | "," "a"* | "b")', ["10", ",", ",aa", "b"]),
    _Terminal("/(1b*|a)+/", '("1" "b"* | "a")+', ["1", "a1b", "1a"]),
    _Terminal("/1{1,2}/", '"1"{1,2}', ["1", "11"]),
    _Terminal(r"/\[[^\]]*\]/", r'("[" [^\]]* "]")', ["[]", "[a 日]"]),
]
_IGNORED = [
    ['" "'],
    ["/ +/"],
    [r"/[ \n]+/"],
    [r"/[ \n]+/", r"/,[^\n]*/"],
    ["/ +/", r"/,[^\n]*/"],
]
_COUNTS = [(0, 1), (0, None), (1, None), (2, 2), (0, 3), (1, 2), (2, 7)]
_NAMES = ["start", "x", "y"]


class RandomGrammar:
    """Rules are trees of ("seq" or "alt", parts), ("repeat", part, counts), names and terminals."""

    def __init__(self, rules, ignored):
        self._rules, self._ignored = rules, ignored
        lines = [f"{name}: {_write(body, 'lark')}" for name, body in rules.items()]
        self.lark = "\n".join([*lines, *(f"%ignore {each}" for each in ignored)])
        lines = [f"{name} ::= {_write(body, 'gbnf')}" for name, body in rules.items()]
        self.gbnf = None if ignored else "\n".join(["root ::= start", *lines])

    def sample(self, rng):
        """A text that it derives, or None if there is none."""
        texts = {}
        for _ in range(len(self._rules) + rng.randrange(3)):
            for name, body in self._rules.items():
                text = self._derive(body, texts, rng)
                if text is not None and (name not in texts or len(text) < 16):
                    texts[name] = text
        return texts.get("start")

    def _derive(self, node, texts, rng):
        match node:
            case _Terminal():
                return rng.choice(["", " "] if self._ignored else [""]) + rng.choice(node.samples)
            case str():
                return texts.get(node)
            case "alt", options:
                found = [self._derive(option, texts, rng) for option in options]
                return rng.choice([text for text in found if text is not None] or [None])
            case "repeat", part, (least, most):
                parts = [part] * rng.randint(least, most or 3)
                return self._derive(("alt", [("seq", parts), ("seq", [part] * least)]), texts, rng)
        found = [self._derive(part, texts, rng) for part in node[1]]
        return None if None in found else "".join(found)


def random_grammar(rng, ignores):
    """Left recursion, ambiguity, cycles and empty rules all come up often."""
    names, terminals = _NAMES[: rng.randint(1, 3)], rng.sample(_TERMINALS, 4)

    def item(depth):
        kind = rng.random() if depth else 1
        if kind < 0.2:
            return "repeat", item(depth - 1), rng.choice(_COUNTS)
        return body(depth - 1) if kind < 0.3 else rng.choice(rng.choice([names, *[terminals] * 2]))

    def body(depth):
        lengths = rng.choices([0, 1, 1, 2, 2, 3, 3], k=rng.randint(1, 3))
        return "alt", [("seq", [item(depth) for _ in range(length)]) for length in lengths]

    rules = {name: body(rng.choice([1, 1, 2])) for name in names}
    if max(map(_productions, rules.values())) > 40:
        return random_grammar(rng, ignores)
    return RandomGrammar(rules, rng.choice(_IGNORED) if ignores else [])


def _productions(node):
    """How many lark multiplies it out to."""
    match node:
        case "seq", parts:
            return math.prod(map(_productions, parts))
        case "alt", options:
            return sum(map(_productions, options))
        case "repeat", part, (least, most):
            return sum(_productions(part) ** count for count in range(least, (most or 1) + 1))
    return 1


def _write(node, notation):
    match node:
        case _Terminal():
            return getattr(node, notation)
        case str():
            return node
        case "seq", parts:
            return " ".join(_write(part, notation) for part in parts)
        case "alt", options:
            return f"({' | '.join(_write(option, notation) for option in options)})"
    _, part, (least, most) = node
    counts = f"~{least}..{most}" if notation == "lark" else f"{{{least},{most}}}"
    operator = {(0, 1): "?", (0, None): "*", (1, None): "+"}.get((least, most), counts)
    return f"({_write(part, notation)}){operator}"


class Judge:
    def __init__(self, source):
        # lark fails on some ambiguous texts unless its first rule has only one production.
        self._parser = functools.partial(
            lark.Lark, f"whole: start\n{source}", start="whole", ambiguity="forest"
        )
        self._complete = self._parser(lexer="dynamic_complete")

    def can_parse(self, text):
        """Whether the text parses when a terminal may end wherever it matches."""
        return _parses(self._complete, text)

    def parses_by_default(self, text):
        return _parses(self._default, text)

    @functools.cached_property
    def _default(self):
        return self._parser()


def _parses(parser, text):
    with contextlib.suppress(lark.UnexpectedInput):
        parser.parse(text)
        return True
    return False


def shortest_ending(matcher):
    """Bytes that end the output. The matcher's distances suggest them, and its masks allow them."""

    def distance(matcher):
        return steering.measure(matcher._stacks, {})[id(matcher._stacks)][0]

    ending = b""
    while not matcher.can_end():
        for byte in [token for token in allowed(matcher) if token < 256]:
            ahead = matcher.copy()
            ahead.advance(byte)
            if distance(ahead) < distance(matcher):
                matcher, ending = ahead, ending + bytes([byte])
                break
        else:
            raise AssertionError(f"a dead end after {ending}")
    return ending
