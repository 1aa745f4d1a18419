from replique.core.request import GenerationRequest, SamplingParams, WorkerInfo
from replique.inference.drafting.draft_model import DraftModelPlanner
from replique.inference.scheduling.plan import Capacity
from replique.inference.scheduling.sequence import Sequence

MODEL = WorkerInfo("fake", vocab_size=2**20, max_model_len=4096, eos_token_ids=())


def planner_of(blocks=100, context=1024):
    capacity = Capacity(blocks, 16, 4, step_tokens=64, step_drafts=0, pages_per_slot=context // 16)
    return DraftModelPlanner(capacity, context, prefix_cache=True, overlap=False)


def running(number, length, max_tokens=100):
    prompt = range(1000 * number, 1000 * number + length)
    request = GenerationRequest("", list(prompt), SamplingParams(max_tokens=max_tokens))
    sequence = Sequence.start(number, request, MODEL)
    sequence.slot = 0
    return sequence


def test_a_long_prompt_is_read_over_several_rounds():
    planner, sequence = planner_of(), running(0, 150)
    assert [planner.plan({sequence: 4}).lengths[sequence] for _ in range(3)] == [0, 0, 4]


def test_a_preempted_sequence_gets_its_pages_back_in_a_slot_that_another_has_used():
    planner, first, second = planner_of(), running(0, 40), running(1, 40)
    pages = planner.plan({first: 1}).passes[0].new_blocks[-1].blocks
    first.slot = -1
    planner.plan({second: 1})
    first.slot, second.slot = 0, -1
    (plan,) = planner.plan({first: 1}).passes
    assert (plan.new_blocks[0], plan.pieces[0].start) == ((0, 0, pages[:2]), 32)


def test_what_does_not_fit_or_would_not_pay_is_left_out():
    assert planner_of(blocks=3).plan({running(0, 40): 4}).lengths == {}
    assert planner_of(context=32).plan({running(0, 40): 4}).lengths == {}
    assert planner_of().plan({running(0, 900, max_tokens=3): 1}).lengths == {}
