"""The public API, over the kinds of vocabulary that models have."""

import json
import random
import re
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models

from replique import GrammarCompiler, GrammarError
from replique.core.constraints import Choice, ControlToken, FreeText, GrammarSpec, Regex
from replique.core.vocabulary import Vocabulary
from tests.support.grammars import (
    CONTROL,
    END,
    OTHER_END,
    VOCABULARY,
    accepts,
    allowed,
    compiler,
    random_schema,
    spec_of,
    walk,
)

LAMP = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "lit": {"type": "boolean"}},
    "required": ["name", "lit"],
    "additionalProperties": False,
}


def after(matcher, text):
    for byte in text.encode():
        matcher.advance(byte)
    return matcher


def test_every_end_token_is_allowed_at_the_end_and_only_there():
    matcher = after(compiler().choice(["a", "ab"]), "a")
    assert allowed(matcher) == [ord("b"), END, OTHER_END]
    matcher.advance(OTHER_END)
    assert allowed(matcher) == [END, OTHER_END]
    assert not compiler().choice(["a"]).can_end()


@pytest.mark.parametrize(
    "token", [ord("b"), END, CONTROL, len(VOCABULARY) - 1, len(VOCABULARY), -1]
)
def test_a_forbidden_token_is_refused_and_changes_nothing(token):
    matcher = compiler().regex("a.")
    before = matcher.mask().tobytes()
    with pytest.raises(GrammarError, match="not allowed"):
        matcher.advance(token)
    assert matcher.mask().tobytes() == before


def test_copies_go_their_own_ways_and_share_no_writable_mask():
    first = after(compiler().regex("a(b|cd)"), "a")
    second = after(first.copy(), "c")
    assert (allowed(first), allowed(second)) == (list(b"bc"), list(b"d"))
    with pytest.raises(ValueError, match="read-only"):
        first.mask()[0] = 0


@pytest.mark.parametrize(
    "text",
    [b"\xc0\x80", b"\xe0\x9f\xbf", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\x80", b"\xe6\x97"],
)
def test_output_is_never_broken_utf8(text):
    assert not accepts(compiler().regex("(?s).*"), text)
    assert not accepts(compiler().json_schema({}), b'"%b"' % text)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"\p{Lu}\P{L}\p{Han}", "É1法", "é1法"),
        (r"(?i)straße[k]", "STRAßE\u212a", "strasse k"),
        (r"(?x) a \  b  # note", "a b", "ab"),
        (r"(?m)a$\n^b", "a\nb", "ab"),
        (r"a$\n|b$\nc", "a\n", "b\nc"),
        (r"(?a)\w", "a", "é"),
        (r"(?a)(?u:\W)", "-", "é"),
        (r"(?s)(?!foo$).*", "food", "foo\n"),
        (r"(?<year>\d{2})(?P<rest>\u00e9|\u{1F600})", "12😀", "12e"),
        (r"[^\D5]+?\b", "14", "15"),
        (r"(ab){300,1000000000}", "ab" * 300, "ab" * 299),
        (r"(?=.*\d)(?!.*x)[a-z\d]{3}", "a1b", "a1x"),
    ],
)
def test_regex_syntax(pattern, good, bad):
    matcher = compiler().regex(pattern)
    assert (accepts(matcher, good), accepts(matcher, bad)) == (True, False)


@pytest.mark.parametrize("pattern", [r"\B-?", r"(?!\B)a?", r"-?\B"])
def test_no_boundary_in_the_empty_text_is_as_in_re(pattern):
    for text in ("", "-", "a"):
        assert accepts(compiler().regex(pattern), text) == bool(re.fullmatch(pattern, text))


def test_free_text_is_bound_from_its_trigger_on():
    matcher = compiler().compile(GrammarSpec(FreeText("<tool>", Regex("[0-9]"))))
    texts = ["", "a <too", "<<tool>1", "<tool>", "<tool>a", "<tool>1 "]
    assert [accepts(matcher, text) for text in texts] == [True] * 3 + [False] * 3
    matcher = compiler().compile(GrammarSpec(FreeText(ControlToken(CONTROL), Choice(("x",)))))
    assert accepts(matcher, [*b"hi", CONTROL, *b"x"])
    assert not accepts(matcher, [*b"hi", CONTROL])


def test_forced_tokens_decode_to_the_text_up_to_the_next_choice():
    matcher = after(compiler().json_schema(LAMP), '{"name": "a"')
    assert b"".join(VOCABULARY.tokens[each] for each in matcher.forced_tokens(16)) == b', "lit": '
    assert len(matcher.forced_tokens(2)) == 2
    assert after(matcher, ', "lit": ').forced_tokens(16) == []


def test_too_small_a_limit_is_refused_with_one_that_does():
    shortest = '{"name":"","lit":true}'
    with pytest.raises(GrammarError, match=f"finish_within: .* at least {len(shortest) + 1}$"):
        compiler().compile(spec_of(LAMP, len(shortest)))
    assert accepts(compiler().compile(spec_of(LAMP, len(shortest) + 1)), shortest)


@pytest.mark.parametrize(
    ("schema", "shortest", "longer"),
    [
        (
            {"properties": {name: {"const": 1} for name in ("ccc", "a", "dddd", "bb")}},
            '{"a":1,"bb":1}',
            '{"c',
        ),
        ({"items": {"enum": [333, "a", 4444, 1]}, "uniqueItems": True}, '["a",1]', "[4"),
    ],
)
def test_a_tight_limit_leaves_the_cheapest_entries_that_are_due(schema, shortest, longer):
    counts = {"type": "array" if "items" in schema else "object", "minItems": 2, "minProperties": 2}
    spec = spec_of(schema | counts, len(shortest) + 1, listed_keys_only=True)
    assert accepts(compiler().compile(spec), shortest)
    assert ord(longer[-1]) not in allowed(after(compiler().compile(spec), longer[:-1]))


def test_masks_are_steered_only_as_the_limit_nears():
    plain, limited = (after(compiler().compile(spec_of(LAMP, n)), '{"name":"') for n in (None, 80))
    steered = []
    while limited.allows(ord("a")):
        steered.append(limited.steered())
        assert (limited.mask().tobytes() != plain.mask().tobytes()) == limited.steered()
        after(limited, "a")
    assert not any(steered[:30])
    assert limited.steered()
    assert accepts(limited, '","lit":true}')


def test_no_character_is_begun_that_the_vocabulary_cannot_finish():
    partial = GrammarCompiler(Vocabulary((b"a", b"\xc3", b"\xa9", b"\xe6", b""), (4,)))
    assert allowed(partial.regex("[aèé日]")) == [0, 1]
    for refused in (lambda: partial.choice(["è"]), lambda: partial.json_schema({})):
        with pytest.raises(GrammarError, match="vocabulary"):
            refused()


def test_a_byte_fallback_tokenizer_loads_without_torch(tmp_path):
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁a", "é", "a"]
    model = models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    script = f"""
import sys, replique
words = replique.GrammarCompiler.from_tokenizer({str(tmp_path)!r}).regex(" a|é|a|").mask()
print([token for token in range(260) if words[token >> 5] >> (token & 31) & 1])
assert "torch" not in sys.modules
"""
    found = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert found == [0, 1 + ord(" "), 1 + ord("a"), 1 + 0xC3, 257, 258, 259]


EXPORTING = """
import json, random, sys
from replique import GrammarCompiler, GrammarError
from tests.support.grammars import VOCABULARY, random_schema, spec_of, walk
compiler = GrammarCompiler(VOCABULARY, record=True)
for seed in reversed(range(60)):
    spec = spec_of(random_schema(random.Random(seed)))
    try:
        list(walk(compiler.compile(spec), random.Random(0), 30))
    except GrammarError:
        pass
found = compiler.export_scans()
json.dump({key: {a.hex(): b.hex() for a, b in found[key].items()} for key in found}, sys.stdout)
"""


def test_scans_of_another_process_save_work_and_change_no_mask(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    output = subprocess.check_output([sys.executable, "-c", EXPORTING], cwd=pytestconfig.rootpath)
    importer = GrammarCompiler(VOCABULARY)
    for key, states in json.loads(output).items():
        importer.import_scans(key, {bytes.fromhex(a): bytes.fromhex(b) for a, b in states.items()})
    for seed in range(60):
        spec = spec_of(random_schema(random.Random(seed)))
        try:
            matchers = compiler().compile(spec), importer.compile(spec)
        except GrammarError:
            continue
        own, imported = (
            [m.mask().tobytes() for _ in walk(m, random.Random(0), 30)] for m in matchers
        )
        assert own == imported
    assert importer.stats().masks_imported > 100
    assert importer.stats().masks_computed == 0


def test_malformed_scans_are_ignored():
    finder, importer = GrammarCompiler(VOCABULARY, record=True), GrammarCompiler(VOCABULARY)
    expected = finder.json_schema(LAMP).mask().tobytes()
    for key, states in finder.export_scans().items():
        importer.import_scans(key, {name: payload[:-9] for name, payload in states.items()})
    assert importer.json_schema(LAMP).mask().tobytes() == expected
    assert importer.stats() == (1, 0)
