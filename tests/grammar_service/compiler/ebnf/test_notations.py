"""What each construct of the two notations matches, and how faults are reported."""

import itertools
import re

import lark
import pytest

from replique.errors import GrammarError
from tests.support.ebnf import Judge
from tests.support.grammars import accepts, compiler


def check(source, valid, invalid):
    matcher = compiler().grammar(source)
    assert [text for text in [*valid, *invalid] if accepts(matcher, text)] == valid


@pytest.mark.parametrize(
    ("source", "valid", "invalid"),
    [
        ('start: "a"~2 "b" ~ 1..3 ["c"]', ["aab", "aabbbc"], ["ab", "aabbbb", "aa"]),
        ('start: "go"i /x+/i "É"i', ["goxé", "GOXxÉ"], ["gé", "goxe"]),
        (r'start: "\n\t\x41\u00e9\"\\\d" /\/\\/', ['\n\tAé"\\\\d/\\'], ['\n\tAé"\\d/\\']),
        ('start: ("a".."c")+ /./s', ["abc\n"], ["d\n"]),
        ("start: /\n a # first\n b+\n/x", ["abb"], ["a b"]),
        (
            '?start: a -> one\n  // Why.\n\n  | b # More.\n!a.2: "a"\nb: B \\\n B\nB.-1: "b"',
            ["a", "bb"],
            ["b"],
        ),
        (
            'start: list{"a", ","} | list{N, ";"}\nlist{x, s}: x (s x)*\nN: /\\d/',
            ["a,a", "1;2"],
            ["a;a"],
        ),
        ('start: twice{pair, "a"}\ntwice{f, x}: f{f{x}}\npair{x}: x x', ["aaaa"], ["aa"]),
        ('start: a\na: "a"\nB: "b"\n%extend a: B\n%override B: "c"', ["a", "c"], ["b"]),
        ('%import common (INT, DIGIT)\n%extend DIGIT: "x"\nstart: INT', ["1x"], ["y"]),
        ("%import common.WORD -> W\n%import unicode.WS\nstart: W+\n%ignore WS", ["a\xa0b"], ["1"]),
        ('start: S\nS: /".*?"/', ['"a"'], ['"a"b"']),
        ('start: S\nS: "<" /.*?/ ">" | /[a-z]+/', ["<a>", "abc"], ["<a>>"]),
        (r'start: /(?!if)[a-z]+/ /".*?(?<!\\)"/', ['i"\\""'], ['if""', 'a"\\"']),
        # A terminal takes the whole run at its end, so words stay apart and comments last.
        ('start: /[a-z]+/ "from"\n%ignore " "', ["a from", " a  from "], ["afrom"]),
        ('start: N "in"\nN: /[a-z]+/ | /"[^"]*"/\n%ignore " "', ['"a"in', "a in"], ["ain"]),
        ('start: /[0-9]+/ /-?[0-9]+/\n%ignore " "', ["1-2", "1 2"], ["12"]),
        ('start: "a" "b"\n%ignore /#.*/\n%ignore "\\n"', ["a#b\nb#"], ["a#b"]),
        ('start: "a" "b"\n%ignore /#.*\\n?/', ["ab#c", "a#b\nb"], ["a#b"]),
        ('start: "a" "b" "\\n"\n%ignore /#.*/', ["ab#\n"], ["a#b\n"]),
    ],
)
def test_lark_grammar_matches_what_lark_parses(source, valid, invalid):
    check(source, valid, invalid)
    judge = Judge(source)
    assert [text for text in [*valid, *invalid] if judge.parses_by_default(text)] == valid


@pytest.mark.parametrize(
    ("source", "valid", "invalid"),
    [
        # llguidance's dialect.
        ('%llguidance {}\nstart: my-a{2} "b"{,1} "c"{1,}\nmy-a: "a"', ["aac", "aabcc"], ["ac"]),
        ('start: /x*/ "" /y*/ start?\n%ignore " "', ["", "x y"], ["z"]),
        ('start: head "!"\nhead[lazy, capture="x"]: /.*/ "<"', ["a<!"], ["a<b<!"]),
        ('start: head "!"\nhead[suffix="<"]: /.*/', ["a<!"], ["a<b<!"]),
        ("start: 'it\\'s' (\n  'a'\n  | 'b'\n)", ["it'sb"], ["it's"]),
        ('start: "::="', ["::="], [""]),
        ('start: "select"i', ["SELECT"], ["ſelect"]),
        # Where taking the whole run would leave no valid text, a terminal ends anywhere.
        ('start: /.+/ "END"', ["a END END"], ["END"]),
        ('start: /.+/ "END"\n%ignore " "', ["aEND"], ["END"]),
        # GBNF.
        ('root ::= "a"{2} "b"{1,} "c"{0,2} .', ["aab\n", "aabbcc日"], ["abc", "aabcccc"]),
        (
            r'root ::= [^\n"] [a-c\]-] [ぁ-ゟ] "\x41\u00e9\U0001F600\""',
            ['x]のAé😀"', '--のAé😀"'],
            [],
        ),
        (
            '# A list.\nroot ::= my-item_1 ( # More.\n "," root\n)?\nmy-item_1 ::= | "a"',
            ["a,,a"],
            ["aa"],
        ),
        ('  root ::=\n    "a" |\n    "b"\n    | Other\n  Other ::= "c"', ["a", "b", "c"], ["ab"]),
        ('root ::= root "+" root | "(" root ")" | [0-9]', ["1+(2+3)+4"], ["1+", "(1"]),
        ('root ::= ([^{}] | "{" root "}")+', ["a{b{c}}d"], ["", "{}", "a}"]),
        ('root ::= x{2,1000000}\nx ::= "a" | "(" root ")"', ["aa", "a(aaa)" * 9], ["a", "a(a)"]),
    ],
)
def test_grammar_matches(source, valid, invalid):
    check(source, valid, invalid)


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
@pytest.mark.parametrize(
    "source",
    ['# c\nstart: a # c\n  | \\\n "b"\na: "a"\n', '# c\nroot\xa0::= a # c\n  |\n "b"\na ::= "a"\n'],
)
def test_file_means_the_same_however_it_was_saved(source, line_end):
    saved = "\ufeff" + source.replace("\n", line_end)
    check(saved, ["a", "b"], ["", "a\r"])
    with pytest.raises(GrammarError, match="line 6, column 2: expected"):
        compiler().grammar(saved + " )")


def test_line_break_inside_a_gbnf_class_is_taken_as_written():
    """Python's plain strings make one of `\\r\\n`."""
    check("root ::= [\r\n]+", ["\r", "\n"], [" "])


@pytest.mark.parametrize("most", range(1, 10))
def test_counts_of_a_recursive_rule_are_exact(most):
    source = f'start: x~{most // 3}..{most}\nx: "a" | "(" x ")"'
    texts = ["a" * count for count in range(12)]
    check(source, texts[most // 3 : most + 1], texts[: most // 3] + texts[most + 1 :])


@pytest.mark.parametrize(
    ("alphabet", "names"),
    [
        ("1.e-", "DIGIT INT SIGNED_INT DECIMAL FLOAT SIGNED_FLOAT NUMBER SIGNED_NUMBER"),
        ("fG_1", "HEXDIGIT LCASE_LETTER UCASE_LETTER LETTER WORD CNAME"),
        (" \t\r\n", "WS_INLINE WS CR LF NEWLINE"),
        ('"\\\na', "ESCAPED_STRING"),
        ("/*\na", "C_COMMENT CPP_COMMENT"),
        ("#-\na", "SH_COMMENT SQL_COMMENT"),
    ],
)
def test_imported_terminals_are_larks_own(alphabet, names):
    texts = [
        "".join(each) for size in range(6) for each in itertools.product(alphabet, repeat=size)
    ]
    for name in names.split():
        source = f"start: {name}\n%import common.{name}"
        pattern = re.compile(lark.Lark(source).get_terminal(name).pattern.to_regexp())
        valid = [text for text in texts if (found := pattern.match(text)) and found[0] == text]
        assert valid
        check(source, valid, sorted(set(texts) - set(valid)))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('start: "a"\n  | ("b"', "line 2, column 9: expected the ) of the ( at line 2, column 5"),
        ('start: "a")', "line 1, column 11: expected the end of the line, found ')'"),
        ('start "a"', "line 1, column 7: expected :"),
        ('start: "é" "a\n"', "line 1, column 12: expected a string that is closed"),
        ("\nstart: /a\n/", "line 2, column 8: this regex is not closed"),
        ('start: "a" X\nX: /(b/', "line 2, column 4: missing )"),
        (r'start: "\xZZ"', r"line 1, column 9: bad escape \x"),
        ('start: "a"~3..2', "line 1, column 11: the least count is above the most"),
        ('start: "b".."a"', "line 1, column 8: a range runs"),
        ("start: a\na: b", "line 2, column 4: b is not defined"),
        ('start: "a"\nstart: "b"', "line 2, column 1: start is defined twice"),
        ('start: A\nA: "a" A?', "line 2, column 8: the terminal A holds itself"),
        ("start: A\nA: start", "line 2, column 4: a terminal cannot hold the rule start"),
        ('start: t{"a"}\nt{x, y}: x', "line 1, column 8: t takes 2 arguments"),
        ('%override a: "a"', "line 1, column 11: there is no a to override"),
        ('start: a\na ::= "a"', "line 2, column 3: ::= is GBNF's"),
        ('a: "a"', "has no rule named start"),
        ("", "has no rule named start"),
        ('start: "a" start', "matches no text"),
        (r'start: "\ud800"', "matches no text"),
        ('root ::= "a"\nb ::= ("b"', "line 2, column 11: expected the ) of the ("),
        ('root ::= "a" ]', "line 1, column 14: expected a rule"),
        ('root ::= a\na ::= "a', 'line 2, column 7: this " is never closed'),
        ("root ::= [z-a]", "line 1, column 11: the range runs backwards"),
        (r"root ::= [\d]", r"line 1, column 11: bad escape \d"),
        ('root ::= "a"{x}', "line 1, column 13: expected counts"),
        ("root ::= item", "line 1, column 10: item is not defined"),
        ('root ::= "a"\nroot ::= "b"', "line 2, column 1: root is defined twice"),
        ("root ::= 'a'", "line 1, column 10: a string takes double quotes"),
        ('start ::= "a"', "has no rule named root"),
        # What cannot be enforced.
        ("%declare A\nstart: A", "line 1, column 1: %declare is not supported"),
        ("%import .mine.A", "line 1, column 9: %import is supported only from common and unicode"),
        ("%import common.NOPE", "line 1, column 9: common has no terminal named NOPE"),
        ("start: %json {}", "line 1, column 8: %json is not supported"),
        ("start: A\nA: %regex {}", "line 2, column 4: %regex is not supported"),
        ('%llguidance {"no_forcing": true}', "line 1, column 1: the options of %llguidance"),
        ('start[stop="a"]: /.*/', "line 1, column 7: the rule option stop is not supported"),
        ("start: <|eom_id|>", "line 1, column 8: a token such as"),
        ("start: @other", "line 1, column 8: a reference to another grammar"),
        ("start: A\nA: /a/ & /b/", "line 2, column 8: the & operator"),
        ("start: A\nA: ~/a/", "line 2, column 4: the ~ operator"),
        ('start: a::0\na::_: "a"', "line 1, column 9: parametric rules"),
        (r"start: /(a)\1/", "line 1, column 8: backreferences are not supported"),
        (
            r'start: /if\b/ "x"',
            r"line 1, column 8: a terminal cannot end with a lookahead, $ or \b",
        ),
        ('start: "x" A\nA: /(?<=x)/ "a"', "line 2, column 1: a terminal cannot begin with a lookb"),
        ("start: /[[:alpha:]]/", "line 1, column 8: [:alpha:] is not in Python's regex syntax"),
        ("start: /a/l", "line 1, column 8: the flag l is not supported"),
        ("root ::= !<[7]>*", "line 1, column 10: a token such as"),
        ('root ::= "a" (="b")', "line 1, column 14: a lookahead assertion is not supported"),
        ('root ::= TagDispatch(("a", b))', "line 1, column 10: XGrammar's macros"),
    ],
)
def test_fault_is_named_with_its_place(source, message):
    with pytest.raises(GrammarError) as refusal:
        compiler().grammar(source)
    assert str(refusal.value).startswith(f"grammar: {message}")


def test_source_must_be_a_string():
    with pytest.raises(GrammarError, match=r"^grammar: must be a string"):
        compiler().grammar(b'start: "a"')


@pytest.mark.parametrize(
    "source",
    [
        'start: t{A, "b"i}~1..2 | /c+/i -> d\nt{x, y}: [x] ("a".."c" | y)*\nA.2: "\\n"\n%ignore A',
        'root ::= a{1,2} | ([^a-c\\n] . "\\x41")* # d\na ::= root? "b"',
    ],
)
def test_any_damage_to_a_source_gives_a_grammar_or_a_refusal(source):
    outcomes = set()
    for at, inserted in itertools.product(range(len(source)), ["", *'"\\({[|:\n']):
        try:
            outcomes.add(
                bool(compiler().grammar(source[:at] + inserted + source[at + 1 :]).mask().any())
            )
        except GrammarError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
