import pytest

from replique.core.alternatives import alternatives


@pytest.mark.parametrize("count", [0, 3, 4, 128])
def test_alternatives_act_as_a_tuple_of_pairs(count):
    token_ids, logprobs = list(range(2**17, 2**17 + count)), [-1 / (n + 3) for n in range(count)]
    pairs, top = tuple(zip(token_ids, logprobs, strict=True)), alternatives(token_ids, logprobs)
    assert top == pairs == top == alternatives(token_ids, logprobs)
    assert (len(top), tuple(top), top[:2], hash(top)) == (count, pairs, pairs[:2], hash(pairs))
    assert top != alternatives([*token_ids[1:], 0], [*logprobs[1:], 0.0])
