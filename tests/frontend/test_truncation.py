import random
from dataclasses import replace
from itertools import accumulate

import pytest

from replique.api.routes import Api
from replique.errors import ContextLengthError
from replique.frontend import Chat, Frontend, Options
from replique.frontend.truncation import drop_oldest_turns
from tests.support.scripted import ScriptedStream, scripted_frontend
from tests.support.templates import say, write_family

LONG = " word" * 100


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("special", [True, False])
def test_tokens_are_cut_as_transformers_cuts_them(tmp_path, side, special):
    from transformers import AutoTokenizer

    frontend = Frontend(write_family(tmp_path, "mistral"), ScriptedStream())
    theirs = AutoTokenizer.from_pretrained(tmp_path, truncation_side=side)
    for keep in range(2, 9):
        asked = {"truncation_side": side, "add_special_tokens": special}
        options = Options.parse({"truncate_prompt_tokens": keep, **asked})
        expected = theirs.encode(
            "abcdef", add_special_tokens=special, truncation=True, max_length=keep
        )
        assert frontend.prepare(["abcdef"], options)[0].prompt_ids == expected


def test_token_ids_are_cut_on_the_right_to_what_fits():
    asked = {"truncate_prompt_tokens": -1, "truncation_side": "right", "max_tokens": 92}
    (completion,) = scripted_frontend().prepare([range(9000)], Options.parse(asked))
    assert completion.prompt_ids == list(range(8100))


def prompt(items, context, **fields):
    frontend = scripted_frontend()
    frontend.stream.model = replace(frontend.stream.model, max_model_len=context)
    body = {"instructions": "Be brief.", "input": items, "truncation": "auto", **fields}
    return Api(frontend).prepare("/v1/responses", body).completions[0].prompt_ids


def turn(number):
    return [say("user", f"Question {number}{LONG}"), say("assistant", f"Answer {number}")]


def step(number):
    return [
        {"type": "function_call", "call_id": str(number), "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": str(number), "output": f"{number}{LONG}"},
    ]


TASK = [say("user", "Find it.")]
ENDINGS = [
    [*turn(1), *turn(2), *TASK, *step(1), *step(2), *step(3)],
    [*turn(2), *TASK, *step(1), *step(2), *step(3)],
    [*TASK, *step(1), *step(2), *step(3)],
    [*TASK, *step(2), *step(3)],
    [*TASK, *step(3)],
]


def test_the_longest_ending_that_fits_is_kept():
    prompts = [prompt(each, 8192, truncation="disabled") for each in ENDINGS]
    too_long_still = prompts[-1][1:]
    for expected, next_shorter in zip(prompts, [*prompts[1:], too_long_still], strict=True):
        assert prompt(ENDINGS[0], len(expected) + 10, max_output_tokens=10) == expected
        assert prompt(ENDINGS[0], len(expected) + 10, max_output_tokens=11) == next_shorter


@pytest.mark.parametrize(("densities", "most_tries"), [([3], 4), ([2, 3, 5], 7), ([1, 500], 16)])
def test_the_ending_is_found_in_few_tries_and_however_dense_the_text(densities, most_tries):
    rng = random.Random(0)
    turns = [(rng.randrange(1, 200), rng.choice(densities)) for _ in range(1000)]
    messages = [say("user", "a" * tokens * each) | {"name": str(tokens)} for tokens, each in turns]
    chat, tries = Chat.parse({"messages": messages}), []

    def length(ending):
        tries.append(ending)
        return sum(int(message.name) for message in ending.messages)

    for room in [1, 10**6, *rng.sample(range(10**5), 20)]:
        tries.clear()
        kept = len(drop_oldest_turns(chat, length, room).messages)
        totals = accumulate(tokens for tokens, _ in reversed(turns))
        assert kept == max(1, sum(total <= room for total in totals))
        assert len(tries) <= most_tries


def test_an_output_without_a_limit_is_left_room():
    assert len(prompt(LONG * 100, 800)) == 700
    with pytest.raises(ContextLengthError):
        prompt(LONG * 100, 800, truncation="disabled")


def test_a_history_of_more_text_than_may_be_tokenised_is_still_cut():
    assert prompt([say("user", "word " * 10**6), *TASK], 800) == prompt(TASK, 800)
