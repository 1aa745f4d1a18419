from replique.core.request import GenerationRequest, SamplingParams, WorkerInfo
from replique.inference.scheduling.drafter import Drafter
from replique.inference.scheduling.sequence import Sequence

MODEL = WorkerInfo("fake", vocab_size=2**20, max_model_len=64, eos_token_ids=())


def sequence_of(prompt, **request):
    return Sequence.start(0, GenerationRequest("", prompt, **request), MODEL)


def test_the_longest_matching_ending_decides():
    sequence = sequence_of([1, 2, 3, 10, 11, 12, 9, 2, 3, 20, 21, 22, 1, 2, 3])
    assert Drafter(32).propose(sequence, allowance=3) == (10, 11, 12)


def test_a_short_loop_is_drafted_past_the_end_of_the_text():
    assert Drafter(32).propose(sequence_of([9, 1, 2, 1, 2]), allowance=4) == (1, 2, 1, 2)


def test_bytes_that_match_across_token_boundaries_are_no_match():
    assert Drafter(32).propose(sequence_of([1 << 8, 2 << 8, 0, 5, 1, 2]), allowance=4) == ()


def test_a_given_draft_is_followed_until_the_output_leaves_it():
    drafter, given = Drafter(0), [4, 5, 6, 7]
    assert drafter.propose(sequence_of([1], resume_ids=[4], draft_ids=given), 0) == (5, 6, 7)
    assert drafter.propose(sequence_of([1], resume_ids=[9], draft_ids=given), 0) == ()


def test_a_given_draft_is_taken_in_short_runs_under_a_long_logit_bias():
    sampling = SamplingParams(logit_bias=dict.fromkeys(range(2**17), 1.0))
    sequence = sequence_of([1], sampling=sampling, draft_ids=[4] * 512)
    assert 0 < len(Drafter(0).propose(sequence, 0)) <= 8


def test_drafts_fade_out_under_load():
    assert [Drafter(32).allowance(running) for running in (1, 8, 16, 17)] == [8, 3, 1, 0]


def test_a_sequence_whose_drafts_keep_failing_is_rarely_drafted_for():
    drafter, sequence, tries = Drafter(32), sequence_of([1, 2, 3, 1, 2]), 0
    for _ in range(200):
        if draft := drafter.propose(sequence, allowance=8):
            drafter.learn(sequence, len(draft), accepted=0)
            tries += 1
    assert 5 < tries < 15
