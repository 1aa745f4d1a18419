"""Each format, by examples and against jsonschema's checkers."""

import json
import random
import warnings
from urllib.parse import quote

import idna
import pytest

from replique.grammar_service.compiler.schema import formats
from tests.support.grammars import (
    END,
    VOCABULARY,
    Validator,
    accepts,
    allowed,
    compiler,
    expected,
    seeds,
    spec_of,
    verdicts,
)

EXAMPLES = {
    "date": (["2024-02-29", "2000-02-29", "0001-12-31"], ["2100-02-29", "2023-04-31"]),
    "time": (["23:59:59.5+05:30", "00:00:00z"], ["24:00:00Z", "12:00:00", "12:00:60Z"]),
    "date-time": (["1999-01-01T10:00:00Z"], ["1999-01-01 10:00:00Z", "0000-01-01T10:00:00Z"]),
    "duration": (["P1Y2M3DT4H5M6S", "PT5M", "P2W"], ["P", "PT", "P1W2D", "P1H"]),
    "email": (["a.b+c@d-e.org"], ["a..b@c.org", "a@-b.org", "a", "a@b@c.org"]),
    "idn-email": (["zoë@bücher.de", "用户@例子.广告", "a@b.org"], ["zoë", "a b@c.de", "a@-ü.de"]),
    "hostname": (["a-1.b", "a" * 63], ["a" * 64, "-a", "a_b", ".".join(["a" * 63] * 4)]),
    "idn-hostname": (
        ["münchen.de", "пример.рф", "例え.jp", "한국", "ab-c.Example.org"],
        ["", "-ü.de", "ü-.de", "ab--ü.de", "Ü.de", "a_b", "\u0301a", "a" * 64],
    ),
    "ipv4": (["0.10.199.255"], ["256.0.0.1", "01.0.0.1", "1.2.3"]),
    "ipv6": (["::", "1::", "1:2:3:4:5:6:7:8", "::ffff:1.2.3.4"], ["1::2::3", "1:2", ":1::"]),
    "uri": (["https://u@[::1]:80/a%20b?c#d", "urn:a:b"], ["/a", "a://b c", "a:%zz", "a:é"]),
    "uri-reference": (["", "../a?b", "//host", "#a", "a:b"], ["a b", "\\a", "#a#b"]),
    "iri": (["https://bücher.de/日本?é=😀#ü"], ["/é", "é:a", "a:\uffff", "a://b c"]),
    "iri-reference": (["../é", "#ü", ""], ["é b", "\\é", "#é#é"]),
    "uri-template": (["/a/{b}{?c,d*}{+e.f:3}", "é%20"], ["{", "a}", "{}", "{a b}", "{a:0}", "%"]),
    "json-pointer": (["", "/", "/a~0b/~1/0/é %"], ["a", "#/a", "/~", "/~2"]),
    "relative-json-pointer": (["0", "0#", "120/a/~0"], ["", "/a", "01", "-1", "0##"]),
    "regex": (
        [r"^[a-z0-9_-]{3,16}$", r"(a|(?:b\.)+?)*\d{2}", r"(?!x)[^\]\s]\b", ""],
        ["(", "a)", "[a", "[z-a]", "*", "a**", "a{3,2}", "\\", "^*", r"\q"],
    ),
    "uuid": (["123e4567-e89b-12d3-A456-426614174000"], ["123e4567e89b12d3a456426614174000"]),
}


@pytest.mark.parametrize("name", formats.FORMATS)
def test_format_is_enforced_and_its_negation_lets_no_instance_through(name):
    good, bad = ([json.dumps(x, ensure_ascii=False) for x in texts] for texts in EXAMPLES[name])
    assert verdicts({"format": name}, good + bad) == expected(good, bad)
    assert not any(verdicts({"anyOf": [{"not": {"format": name}}, {"const": 1}]}, good).values())


def random_string(name, rng):
    """It goes on for a while before it closes, with much punctuation."""
    matcher, text = compiler().compile(spec_of({"type": "string", "format": name}, 50)), b""
    while END not in (tokens := allowed(matcher)):
        going_on = [token for token in tokens if b'"' not in VOCABULARY.tokens[token]]
        marks = [token for token in going_on if token < 128 and not chr(token).isalpha()]
        token = rng.choice(rng.choice([going_on, marks]) or tokens)
        matcher.advance(token)
        text += VOCABULARY.tokens[token]
    return json.loads(text)


@seeds(12, 1000)
@pytest.mark.parametrize(
    "name", ["idn-email", "idn-hostname", "json-pointer", "relative-json-pointer", "regex"]
)
def test_random_strings_pass_the_checkers_of_jsonschema(seeds, name):
    assert name in Validator.FORMAT_CHECKER.checkers
    for seed in seeds:
        text = random_string(name, random.Random(seed))
        with warnings.catch_warnings(action="ignore"):  # `re` warns of `&&` in a class.
            Validator.FORMAT_CHECKER.check(text, name)


@seeds(12, 1000)
@pytest.mark.parametrize("suffix", ["", "-reference"])
def test_random_iris_map_to_uris(seeds, suffix):
    uri = compiler().json_schema({"format": f"uri{suffix}"})
    for seed in seeds:
        text = random_string(f"iri{suffix}", random.Random(seed))
        assert accepts(uri, json.dumps(quote(text, safe=bytes(range(128))))), text


@pytest.mark.parametrize(
    ("first", "last", "longest"), [(0x80, 0x530, 14), (0x3000, 0x3100, 9), (0x4DF0, 0xD7B0, 9)]
)
def test_idn_labels_are_valid_with_any_letters_up_to_their_longest(first, last, longest):
    matcher, rng = compiler().json_schema({"format": "idn-hostname"}), random.Random(0)
    codes = {*rng.sample(range(first, last), min(last - first, 1200)), first, last - 1}
    letters = [chr(code) for code in sorted(codes) if accepts(matcher, f'"{chr(code)}"')]
    for letter in letters:
        label = "".join([letter, *rng.choices([*letters, "a"], k=longest - 1)])
        assert len(idna.encode(label)) <= 62
    assert accepts(matcher, f'"{label}"')
    assert not accepts(matcher, f'"{label}{letter}"')
