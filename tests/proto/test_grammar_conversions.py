import pytest

from replique.core.constraints import (
    Choice,
    Concat,
    ControlToken,
    Ebnf,
    Either,
    FreeText,
    GrammarSpec,
    JsonSchema,
    Regex,
    Repeat,
)
from replique.core.vocabulary import Vocabulary
from replique.errors import GrammarError, RequestError
from replique.proto import grammar_pb2
from replique.proto.grammar_conversions import (
    MAX_CHOICES,
    MAX_CONSTRAINT_DEPTH,
    spec_from_message,
    spec_to_message,
    vocabulary_from_message,
    vocabulary_to_message,
)


def over_the_wire(spec):
    wire = spec_to_message(spec).SerializeToString()
    return spec_from_message(grammar_pb2.GrammarSpec.FromString(wire))


def nested(depth):
    constraint = Regex("a")
    for _ in range(depth - 1):
        constraint = Concat((constraint,))
    return constraint


@pytest.mark.parametrize("finish_within", [None, 0, 77])
@pytest.mark.parametrize(
    "constraint",
    [
        JsonSchema('{"title": "日本語"}', "tools[0]", listed_keys_only=True),
        JsonSchema("", "", plain_integers=True),
        JsonSchema("{}", any_key_order=True),
        JsonSchema("{}", relax=True),
        Regex(""),
        Choice(()),
        Ebnf('root ::= "é"', closing_tag="</a>"),
        Ebnf("", "tools[0].format.definition", as_json_string=True),
        ControlToken(0),
        Concat(()),
        Either((Choice(("", "\0")), Repeat(Regex("a+", "guided_regex")))),
        FreeText("", Either(())),
        FreeText(ControlToken(0), ControlToken(5)),
        nested(MAX_CONSTRAINT_DEPTH),
    ],
)
def test_spec_survives_the_wire(constraint, finish_within):
    spec = GrammarSpec(constraint, finish_within)
    assert over_the_wire(spec) == spec


@pytest.mark.parametrize(
    ("constraint", "field"),
    [
        (Choice(("a", "\ud800"), "guided_choice"), "guided_choice"),
        (ControlToken(-1), "control_token"),
        (nested(MAX_CONSTRAINT_DEPTH + 1), "grammar"),
    ],
)
def test_what_no_message_can_hold_is_refused_by_name(constraint, field):
    with pytest.raises(GrammarError) as refusal:
        spec_to_message(GrammarSpec(constraint))
    assert refusal.value.field == field


def test_too_many_options_are_refused_under_the_callers_name():
    with pytest.raises(GrammarError, match="options at most") as refused:
        spec_to_message(GrammarSpec(Choice(("a",) * (MAX_CHOICES + 1), "guided_choice")))
    assert refused.value.field == "guided_choice"


def test_message_without_a_constraint_is_refused():
    with pytest.raises(GrammarError, match="missing"):
        spec_from_message(grammar_pb2.GrammarSpec())


def test_vocabulary_keeps_its_digest():
    vocabulary = Vocabulary((b"", b"a", b"\xff\x00", b""), (0, 3))
    assert vocabulary_from_message(vocabulary_to_message(vocabulary)).digest == vocabulary.digest


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"spellings": b"ab", "lengths": [1]},
        {"spellings": b"a", "lengths": [1], "eos_token_ids": [1]},
        {"spellings": b"a" * 5000, "lengths": [5000]},
    ],
)
def test_contradictory_vocabulary_is_refused(fields):
    with pytest.raises(RequestError, match="vocabulary"):
        vocabulary_from_message(grammar_pb2.Vocabulary(**fields))
