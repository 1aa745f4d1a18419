"""Requests at every limit, alone and multiplied, crash nothing and change no other reply.

`Target.send` holds the checks and the caps. benchmarks/limits.py reports the actual costs.
"""

import random
import sys

import pytest

from tests.limits.fields import all_fields
from tests.limits.grpc_requests import grpc_cases
from tests.limits.search import largest_accepted
from tests.limits.target import LONG_CONTEXT, SHORT_CONTEXT, start_target
from tests.limits.trials import body_trials, combination_trials, control_trials, field_trials

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps a running process")

COMBINED = {trial.name: trial for trial in (*combination_trials(), *body_trials())}


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    with start_target(tmp_path_factory.mktemp("short"), SHORT_CONTEXT) as target:
        yield target


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    with start_target(tmp_path_factory.mktemp("long"), LONG_CONTEXT) as target:
        yield target


def run(target, trials):
    for trial in trials:
        trial.run(lambda request: target.send(request).is_accepted)
    target.check_unharmed()


def test_fields_are_found_in_nested_and_hand_parsed_types():
    found = set(map(str, all_fields()))
    assert found >= {
        "/generate rid",
        "/generate sampling_params.logit_bias",
        "/v1/chat/completions messages[0].tool_calls[0].function.arguments",
        "/v1/chat/completions structured_outputs.choice",
        "/v1/chat/completions tools[0].function.description",
        "/v1/completions lora_path",
        "/v1/completions max_new_tokens",
        "/v1/messages messages[0].content[2].source.data",
        "/v1/responses tools[0].tools[0].format.definition",
        "/tokenize chat_template_kwargs",
        "/v1/embeddings dimensions",
    }


@pytest.mark.parametrize("guess", [None, 0, 4, 2**15, 2**40])
@pytest.mark.parametrize(("limit", "found"), [(0, 0), (128, 128), (8190, 7936), (10**7, 10**6)])
def test_search_finds_the_limit_whatever_the_guess(limit, found, guess):
    assert largest_accepted(lambda size: size <= limit, 10**6, guess) == found


def test_a_sample_of_fields_at_their_limits(short):
    rng = random.Random(0)
    names = {*map(str, rng.sample(all_fields(), 5)), rng.choice(list(grpc_cases()))[0].name}
    trials = field_trials(rng, names.__contains__)
    run(short, [*trials, COMBINED["rid × n"], COMBINED["logit_bias × n"]])


def test_adapters_with_the_longest_names(short):
    run(short, control_trials(adapters=2)[-1:])


@pytest.mark.slow
def test_control_routes_and_the_most_adapters(short):
    run(short, control_trials())


@pytest.mark.slow
def test_each_field_at_its_limit(short):
    run(short, field_trials(random.Random(0)))


@pytest.mark.slow
@pytest.mark.parametrize("name", COMBINED)
def test_combinations_and_whole_bodies(long, name):
    run(long, [COMBINED[name]])
