from dataclasses import replace

import pytest
from google.protobuf.message import DecodeError

from replique.core.constraints import Choice, GrammarSpec, Regex
from replique.core.request import GenerationRequest, SamplingParams
from replique.core.shared import SharedDict, SharedList, SharedTuple
from replique.errors import OverloadedError, RequestError
from replique.proto import worker_commands
from replique.proto.worker_commands import (
    MAX_COMMANDS,
    MAX_COMMANDS_BYTES,
    MAX_REQUEST_BYTES,
    CommandsReader,
    CommandsWriter,
)
from replique.proto.worker_conversions import request_to_message
from replique.proto.worker_pb2 import Commands, GenerateRequest

CONTEXT = 2**17
LARGE = GenerationRequest(
    "",
    SharedList(range(20_000)),
    SamplingParams(
        logit_bias=SharedDict.fromkeys(range(3000), 1.5), stop_token_ids=SharedTuple(range(900))
    ),
    GrammarSpec(Choice(tuple(map(str, range(5000)))), finish_within=9, thinking_budget=0),
    resume_ids=[7],
    draft_ids=SharedList(range(4000)),
)


def choices(request, count, name=""):
    return [
        replace(request, request_id=f"{name}{n}", sampling=replace(request.sampling, choice=n))
        for n in range(count)
    ]


def write(requests, can_share=True):
    writer, written = CommandsWriter(), []
    for request in requests:
        writer.submit(request)
    while writer:
        written.append(writer.take(can_share).SerializeToString())
    return written


def read(*messages):
    return [each for data in messages for _, each in CommandsReader(data, CONTEXT).submissions()]


def test_what_choices_share_is_sent_and_stored_once():
    requests = choices(LARGE, 1024)
    (data,) = write(requests)
    assert len(data) < request_to_message(LARGE).ByteSize() + 1024 * 100
    received = read(data)
    assert (received[0], received[-1]) == (requests[0], requests[-1])
    for part in (
        lambda each: each.prompt_ids,
        lambda each: each.draft_ids,
        lambda each: each.grammar.constraint,
        lambda each: each.sampling.logit_bias,
        lambda each: each.sampling.stop_token_ids,
    ):
        assert len({id(part(each)) for each in received}) == 1


def test_a_message_may_have_only_so_many_biases_and_choices(monkeypatch):
    monkeypatch.setattr(worker_commands, "MAX_ENTRIES", 2 * (3000 + 5000))
    requests = choices(LARGE, 3)
    assert read(*write(requests)) == requests
    *received, refusal = read(
        Commands(submit=map(request_to_message, requests)).SerializeToString()
    )
    assert received == requests[:2]
    assert isinstance(refusal, OverloadedError)


@pytest.mark.parametrize("can_share", [True, False])
def test_a_gateway_ends_a_message_before_it_has_too_many(monkeypatch, can_share):
    monkeypatch.setattr(worker_commands, "MAX_ENTRIES", 20_000)
    requests = [
        replace(each, sampling=SamplingParams(logit_bias=SharedDict(each.sampling.logit_bias)))
        for each in choices(LARGE, 9)
    ]
    assert read(*write(requests, can_share)) == requests


def with_different_limits(letter, count):
    """32 copies of their constraint fill a message."""
    constraint = Regex(letter * (MAX_COMMANDS_BYTES // 32 - 99))
    return [
        GenerationRequest(
            f"{letter}{n}", [5], SamplingParams(), GrammarSpec(constraint, 1 + n % 40)
        )
        for n in range(count)
    ]


def test_a_large_constraint_may_have_only_so_many_different_limits():
    (data,) = write(with_different_limits("a", 80) + with_different_limits("b", 32))
    received = read(data)
    refused = [isinstance(each, RequestError) for each in received[:80]]
    assert refused == ([False] * 32 + [True] * 8) * 2
    assert {type(each) for each in received[80:]} == {GenerationRequest}


def test_a_message_may_have_only_so_many_copies_of_all_its_constraints():
    (data,) = write([each for letter in "abc" for each in with_different_limits(letter, 32)])
    assert [isinstance(each, OverloadedError) for each in read(data)] == [False] * 67 + [True] * 29


def test_prompts_that_share_only_their_options_keep_their_own_tokens_and_limits():
    requests = [
        replace(
            each,
            prompt_ids=SharedList([number] * 30_000),
            grammar=replace(each.grammar, finish_within=number or None),
        )
        for number, each in enumerate(choices(LARGE, 200))
    ]
    written = write(requests)
    assert len(written) > 1
    assert read(*written) == requests


def test_a_worker_of_an_older_release_gets_whole_requests_in_small_messages():
    requests = choices(LARGE, 60)
    written = write(requests, can_share=False)
    assert max(map(len, written)) < MAX_COMMANDS_BYTES / 4
    parsed = [each for data in written for each in Commands.FromString(data).submit]
    assert parsed == list(map(request_to_message, requests))


def test_a_gateway_of_an_older_release_is_understood():
    requests = choices(LARGE, 16)
    data = Commands(submit=map(request_to_message, requests), abort=["a", "é"]).SerializeToString()
    unknown_fields = b"\x20\x05" + b"\x29" + bytes(8) + b"\x32\x01a"
    assert read(unknown_fields + data) == requests
    assert list(CommandsReader(data, CONTEXT).aborts()) == ["a", "é"]


def test_a_request_that_is_aborted_before_it_is_sent_is_never_sent():
    writer = CommandsWriter()
    first, second = choices(LARGE, 2)
    writer.submit(first)
    writer.submit(second)
    writer.abort(first.request_id)
    writer.abort("sent earlier")
    commands = writer.take(can_share=True)
    assert (read(commands.SerializeToString()), commands.abort) == ([second], ["sent earlier"])


def test_a_request_too_large_for_a_worker_is_refused_alone_on_either_side():
    large = replace(LARGE, request_id="large", grammar=GrammarSpec(Regex("a" * MAX_REQUEST_BYTES)))
    with pytest.raises(RequestError, match="the limit is"):
        CommandsWriter().submit(large)
    data = Commands(submit=map(request_to_message, [large, LARGE])).SerializeToString()
    (name, error), (_, request) = CommandsReader(data, CONTEXT).submissions()
    assert (name, type(error), request) == ("large", RequestError, LARGE)


def test_a_bad_shared_part_fails_only_the_requests_that_use_it():
    bad = GenerateRequest(sampling={"stop_token_ids": [1] * 2000})
    submit = [{"shared": indices} for indices in ([0], [0, 1], [2], [1])]
    data = Commands(submit=submit, shared=[bad, {"prompt_ids": [5]}]).SerializeToString()
    *errors, request = read(data)
    assert [each.field for each in errors] == ["stop_token_ids", "stop_token_ids", "shared"]
    assert request.prompt_ids == [5]


@pytest.mark.parametrize(
    "data",
    [
        b"\x0a\x05ab",
        b"\x0a" + b"\xff" * 11,
        b"\x00\x00",
        b"\x0a\x01\xff",
        b"\x0a\x00" * (MAX_COMMANDS + 1),
    ],
    ids=["cut short", "endless length", "field 0", "bad request", "too many"],
)
def test_a_malformed_message_is_refused(data):
    with pytest.raises(DecodeError):
        read(data)
