from replique.grammar_service.protocol import limits
from replique.grammar_service.protocol.calls import Call
from replique.inference.masks.outbox import Outbox

LARGEST_SPEC = b"a" * limits.MAX_SPEC_BYTES


def open_sessions(count, request_id, tokens=()):
    sent = []
    outbox = Outbox(sent.append)
    for session in range(count):
        outbox.open(Call(session, tokens), LARGEST_SPEC, request_id)
    outbox.flush()
    assert sum(len(message.calls.opens) for message in sent) == count
    return sent


def test_the_largest_spec_is_sent_once_for_all_of_a_requests_choices():
    assert len(open_sessions(1024, "a" * 40)) == 1


def test_long_ids_and_many_tokens_beside_it_keep_to_the_limit_on_a_message():
    sent = open_sessions(300, "😀" * 300, [2**20 - 1] * (limits.MAX_TOKENS // 250))
    assert max(message.ByteSize() for message in sent) <= limits.MAX_MESSAGE_BYTES
