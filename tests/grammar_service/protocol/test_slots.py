import numpy as np
import pytest

from replique.errors import GrammarError, UnavailableError
from replique.grammar_service.protocol.calls import Answer, Failure
from replique.grammar_service.protocol.packing import Mask
from replique.grammar_service.protocol.wire import AnswerReader, AnswerWriter
from replique.proto import grammar_pb2


def random_words(rng, width, filled):
    words = np.zeros(width, np.int32)
    words[rng.permutation(width)[:filled]] = rng.integers(-(2**31), 0, filled)
    return words


def answer(session, masks):
    flags = (False,) * len(masks)
    return Answer(session, (0,) * (len(masks) - 1), masks, flags, flags)


@pytest.mark.parametrize("width", [1, 2, 7, 8])
def test_mask_of_any_density_survives_packing(width):
    rng = np.random.default_rng(width)
    for filled in range(width + 1):
        words = random_words(rng, width, filled)
        packed = Mask.of(words).packed
        assert len(packed) == min(4 * width, 8 * filled)
        assert Mask.parse(packed, width).unpack().tolist() == words.tolist()


@pytest.mark.parametrize("values", [[0], [8, 1], [-1, 1], [0] * 10])
def test_malformed_mask_is_rejected(values):
    with pytest.raises(ValueError, match="mask"):
        Mask.parse(np.array(values, np.int32).tobytes(), 8)


@pytest.mark.parametrize("slots", [4, 5, 64])
def test_reader_sees_the_writers_masks_however_few_the_slots(slots):
    rng = np.random.default_rng(slots)
    masks = [Mask.of(random_words(rng, 8, rng.integers(1, 9))) for _ in range(20)]
    writer, reader = AnswerWriter(slots), AnswerReader(slots, vocabulary_size=256)
    travelled = 0
    for _ in range(100):
        sent = [
            answer(session, [masks[index] for index in rng.integers(20, size=rng.integers(1, 5))])
            for session in range(8)
        ]
        message = grammar_pb2.Answers()
        assert not writer.write(iter(sent), message)
        travelled += len(message.writes)
        for before, after in zip(sent, reader.read(message), strict=True):
            assert list(after.masks) == before.masks
    assert travelled == 20 if slots >= 20 else travelled > 20


def test_warnings_stay_with_their_answer():
    masks, message = [Mask.of(np.ones(1, np.int32))], grammar_pb2.Answers()
    sent = [
        answer(1, masks),
        answer(3, masks)._replace(warnings=("a: b", "c: é")),
        answer(4, masks),
    ]
    AnswerWriter(1).write(iter([Failure(2, UnavailableError("full")), *sent]), message)
    received = AnswerReader(1, 32).read(message)[:3]
    assert [each.warnings for each in received] == [each.warnings for each in sent]


def test_failures_keep_their_kind_and_field():
    message, writer = grammar_pb2.Answers(), AnswerWriter(1)
    errors = [GrammarError("schema.\ud800", "is odd"), UnavailableError("full")]
    writer.write(map(Failure, (1, 2), errors), message)
    refused, unavailable = (failure.error for failure in AnswerReader(1, 32).read(message))
    assert (type(refused), refused.field) == (GrammarError, r"schema.\ud800")
    assert (type(unavailable), str(unavailable)) == (UnavailableError, "full")


def test_answers_that_would_make_a_huge_message_are_left_for_the_next():
    rng, writer = np.random.default_rng(0), AnswerWriter(4)
    outcomes = (answer(each, [Mask.of(random_words(rng, 2**18, 2**18))]) for each in range(6))
    first, second = grammar_pb2.Answers(), grammar_pb2.Answers()
    assert [writer.write(outcomes, first), writer.write(outcomes, second)] == [True, False]
    assert [*first.sessions, *second.sessions] == list(range(6))


@pytest.mark.parametrize(
    "fields",
    [
        {"writes": []},
        {"slots": [0, 0]},
        {"slots": [4]},
        {"sessions": [0, 1]},
        {"steered": []},
        {"drafts": [1]},
        {"warnings": [{"position": 1}]},
        {"draft_counts": [1], "drafts": [32]}
        | dict.fromkeys(["slots", "complete", "steered"], (0, 0)),
    ],
)
def test_contradictory_answer_is_rejected(fields):
    sound = {name: [0] for name in ("sessions", "draft_counts", "slots", "complete", "steered")}
    sound["writes"] = [{"position": 0}]
    assert AnswerReader(4, 32).read(grammar_pb2.Answers(**sound))
    with pytest.raises(ValueError, match=r"slot|draft|column|shorter|warnings"):
        AnswerReader(4, 32).read(grammar_pb2.Answers(**sound | fields))
