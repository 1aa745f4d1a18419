from replique.core.request import GenerationRequest, SamplingParams, TokenEvent, WorkerInfo
from replique.inference.drafting.drafter import Drafter
from replique.inference.drafting.ngram import continue_ngram
from replique.inference.scheduling.plan import Piece, Plan
from replique.inference.scheduling.sequence import Sequence

MODEL = WorkerInfo("fake", vocab_size=2**20, max_model_len=64, eos_token_ids=())


def sequence_of(prompt, **request):
    return Sequence.start(0, GenerationRequest("", prompt, **request), MODEL)


def continuation(tokens, length):
    return continue_ngram(sequence_of(tokens).tokens, length)


def first_draft(sequence):
    drafter = Drafter(0)
    drafter.add(sequence)
    return drafter.drafts.get(0, ())


def test_the_longest_matching_ending_decides():
    assert continuation([1, 2, 3, 10, 11, 12, 9, 2, 3, 20, 21, 22, 1, 2, 3], 3) == (10, 11, 12)


def test_a_short_loop_is_drafted_past_the_end_of_the_text():
    assert continuation([9, 1, 2, 1, 2], 4) == (1, 2, 1, 2)


def test_bytes_that_match_across_token_boundaries_are_no_match():
    assert continuation([1 << 8, 2 << 8, 0, 5, 1, 2], 4) == ()


def test_a_given_draft_is_followed_until_the_output_leaves_it():
    given = [4, 5, 6, 7]
    assert first_draft(sequence_of([1], resume_ids=[4], draft_ids=given)) == (5, 6, 7)
    assert first_draft(sequence_of([1], resume_ids=[9], draft_ids=given)) == ()


def test_a_given_draft_is_taken_in_short_runs_under_a_long_logit_bias():
    sampling = SamplingParams(logit_bias=dict.fromkeys(range(2**17), 1.0))
    assert 0 < len(first_draft(sequence_of([1], sampling=sampling, draft_ids=[4] * 512))) <= 8


def test_drafts_fade_out_under_load():
    drafter = Drafter(32)
    for load, longest in {1: 8, 8: 3, 16: 1, 17: 0}.items():
        drafter.update(Plan(), [], load)
        assert drafter.max_length == longest


def test_a_sequence_whose_drafts_keep_failing_is_rarely_drafted_for():
    drafter, sequence, tries = Drafter(32), sequence_of([1, 2, 3, 1, 2]), 0
    for _ in range(200):
        draft = drafter.drafts.get(0, ())
        piece = Piece(0, sequence.request, 0, 4, 5 + len(draft), 1 + len(draft), draft)
        drafter.update(Plan([piece]), [(sequence, TokenEvent("", [9]))], load=1)
        tries += bool(draft)
    assert 5 < tries < 15
