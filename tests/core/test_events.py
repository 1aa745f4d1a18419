from replique.core.events import EventQueue
from replique.core.request import TokenEvent, TokenLogprobs


def test_unread_tokens_merge_but_never_across_a_new_fingerprint():
    scores = [TokenLogprobs(token, -token) for token in range(5)]
    queue = EventQueue()
    queue.events += [
        TokenEvent("a", fingerprint="old"),
        TokenEvent("a", [1], [scores[1]], prompt_logprobs=[scores[0]], queue_seconds=0.5),
        TokenEvent("a", [2], [scores[2]]),
        TokenEvent("a", fingerprint="new"),
        TokenEvent("a", [3], [scores[3]]),
        TokenEvent("a", [4], [scores[4]], finish_reason="length"),
    ]
    read = [queue.pop() for _ in range(4)]
    assert read == [
        TokenEvent("a", fingerprint="old"),
        TokenEvent("a", [1, 2], scores[1:3], prompt_logprobs=[scores[0]]),
        TokenEvent("a", fingerprint="new"),
        TokenEvent("a", [3, 4], scores[3:], finish_reason="length"),
    ]
    assert read[1].queue_seconds == 0.5
    assert not queue.events
