"""Messages that take each field of a pod's stream to its limit, and past it."""

import random

import grpc

from replique.core.constraints import Choice, GrammarSpec, JsonSchema, Regex
from replique.core.vocabulary import Vocabulary
from replique.grammar_service.protocol import limits
from replique.proto import grammar_conversions as conversions
from replique.proto.grammar_pb2 import Calls, WorkerMessage

LARGEST = 2**32 - 1
ROOM = limits.MAX_MESSAGE_BYTES - 64


def serialised(constraint, **options):
    return conversions.spec_to_message(GrammarSpec(constraint, **options)).SerializeToString()


def nested(numbers, payload):
    """`payload` as the content of these fields, the first outermost."""
    for number in reversed(numbers):
        length, size = bytearray(), len(payload)
        while size > 127:
            length.append(size & 127 | 128)
            size >>= 7
        payload = bytes([number << 3 | 2, *length, size]) + payload
    return payload


def opens(spec, count=1, tokens=(), draft=(), max_forced=0, request_id=""):
    """`count` sessions, which share their spec."""
    first = {"session": 0, "spec": spec, "request_id": request_id}
    return Calls(
        opens=[first, *({"session": n, "same_spec_as": 0} for n in range(1, count))],
        sessions=range(count),
        token_counts=[len(tokens)] * count,
        draft_counts=[len(draft)] * count,
        max_forced=[max_forced] * count,
        tokens=list(tokens) * count,
        drafts=list(draft) * count,
    )


def calls(vocabulary, scale=1.0):
    """By name: a message, and the outcome of its sessions or of its stream.

    `scale` shrinks those that are accepted, and so take seconds to serve.
    """
    letter, bracket = map(vocabulary.tokens.index, (b"a", b"["))
    text, value = serialised(Regex("(?s).*")), serialised(JsonSchema("{}"))
    sessions, tokens = int(limits.MAX_CALLS * scale), int(limits.MAX_TOKENS * scale)
    spec_room = limits.MAX_SPEC_BYTES - 64
    long_path = JsonSchema('{"properties": {"%s": {"type": 1}}}' % ("k" * 2**20))
    return {
        "sessions": (lambda: opens(text, sessions), "answered"),
        "sessions of a large spec": (
            lambda: opens(serialised(JsonSchema('{"title": "%s"}' % ("a" * 2**20))), sessions),
            "answered",
        ),
        "sessions of a costly refusal": (
            lambda: opens(serialised(Regex("(?=.*b).*a.{30}")), sessions),
            "regex",
        ),
        "sessions of a long error": (lambda: opens(serialised(long_path), sessions), "schema"),
        "too many sessions": (lambda: opens(text, limits.MAX_CALLS + 1), "calls.opens"),
        "empty opens": (lambda: nested([3], b"\n\0" * (ROOM // 2)), "calls.opens"),
        "closed": (lambda: nested([3, 8], bytes(ROOM)), "calls.closed"),
        "a later open's spec": (
            lambda: Calls(opens=[{"same_spec_as": LARGEST}]),
            "calls.opens.same_spec_as",
        ),
        "token counts": (
            lambda: Calls(sessions=[0], token_counts=[LARGEST], draft_counts=[0], max_forced=[0]),
            "calls",
        ),
        "tokens": (lambda: opens(text, tokens=[letter] * tokens), "answered"),
        "tokens that nest": (lambda: opens(value, tokens=[bracket] * (tokens // 4)), "answered"),
        "too many tokens": (lambda: nested([3, 6], bytes(ROOM)), "calls.tokens"),
        "a long draft": (lambda: opens(text, draft=[letter] * limits.MAX_TOKENS), "answered"),
        "drafts": (
            lambda: opens(serialised(Regex("[a-z]{0,999}")), sessions // 64, (), [letter] * 999),
            "answered",
        ),
        "max_forced": (
            lambda: opens(serialised(Choice(("a" * 9999,))), max_forced=LARGEST),
            "answered",
        ),
        "finish_within": (
            lambda: opens(serialised(Regex("a{999999999}"), finish_within=LARGEST)),
            "answered",
        ),
        "request_id": (lambda: opens(text, request_id="a" * (ROOM - 64)), "answered"),
        "a long spec": (lambda: opens(bytes(limits.MAX_SPEC_BYTES + 1)), "spec"),
        "a long source": (lambda: opens(serialised(Regex("a" * spec_room))), "regex"),
        "a long field": (lambda: opens(serialised(Regex("(", "f" * spec_room))), "fffffff"),
        "parts": (lambda: opens(nested([1, 5], b"\n\0" * (spec_room // 2))), "grammar"),
        "options": (lambda: opens(nested([1, 3], b"\n\0" * (spec_room // 2))), "choice"),
        "depth": (lambda: opens(nested([1, *[7] * 90], b"")), "grammar"),
        "more depth": (lambda: opens(nested([1, *[7] * 5000], b"")), "spec"),
        "a long message": (lambda: nested([3, 6], bytes(ROOM + 128)), "RESOURCE_EXHAUSTED"),
    }


def outcome_of_calls(stream, message):
    """What every session got, or the field or status with which the stream ended."""
    if isinstance(message, Calls):
        message, due = WorkerMessage(calls=message).SerializeToString(), len(message.sessions)
    else:
        due = 1
    stream.send(message)
    outcomes = []
    try:
        while len(outcomes) < max(due, 1):
            answers = next(stream.call).answers
            outcomes += ["answered"] * len(answers.sessions)
            outcomes += [each.field.partition(".")[0][:7] for each in answers.failures]
    except grpc.RpcError as error:
        return _ending(error)
    [outcome] = set(outcomes)
    return outcome


def vocabularies(scale=1.0):
    """By name: a vocabulary, and the outcome of its handshake."""
    most, longest = conversions.MAX_VOCABULARY_SIZE, conversions.MAX_TOKEN_BYTES
    long_tokens = conversions.MAX_VOCABULARY_BYTES // longest
    rng = random.Random(0)

    def of(count, length, ends=(0,)):
        characters = bytes(range(32, 96)) * 4
        return Vocabulary(
            tuple(rng.randbytes(length).translate(characters) for _ in range(count)), ends
        )

    return {
        "many tokens": (lambda: of(int(most * scale), 6), "answered"),
        "long tokens": (lambda: of(int(long_tokens * scale), longest), "answered"),
        "too many tokens": (lambda: Vocabulary((b"",) * (most + 1), ()), "vocabulary.lengths"),
        "too long a token": (lambda: of(1, longest + 1), "vocabulary.lengths"),
        "too many bytes": (lambda: of(long_tokens + 1, longest), "vocabulary.spellings"),
        "end tokens": (lambda: of(9, 1, (0,) * most), "vocabulary.eos_token_ids"),
    }


def outcome_of_vocabulary(stream, vocabulary):
    try:
        stream.handshake(vocabulary, slots=2**16)
    except grpc.RpcError as error:
        return _ending(error)
    return "answered"


def _ending(error):
    is_named = error.code() == grpc.StatusCode.INVALID_ARGUMENT
    return error.details().partition(":")[0] if is_named else error.code().name
