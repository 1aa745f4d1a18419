"""Every option that `SamplingParams` declares, including any that is added later."""

import json

import pytest

from replique.core.request import SAMPLING_FIELDS, SAMPLING_OPTIONS
from replique.errors import RequestError, StartupError
from replique.frontend import Frontend, Options
from replique.frontend.sglang import GenerateRequest
from replique.proto.worker_conversions import request_from_message, request_to_message
from tests.support.checkpoints import write_tokenizer
from tests.support.mesh import REPO
from tests.support.scripted import ScriptedStream, scripted_frontend

NAMES = [
    (name, alias)
    for name, option in SAMPLING_OPTIONS.items()
    for alias in dict.fromkeys((name, *option.aliases))
]
NUMBERS = [name for name in SAMPLING_OPTIONS if SAMPLING_FIELDS[name].type in (int, float)]


def example(name):
    kind, option = SAMPLING_FIELDS[name]
    if option.max_entries:
        return (7,) if kind == tuple[int, ...] else {7: option.high}
    if kind is float:
        return option.low + (min(option.high, 2) - option.low) * 0.375
    return True if kind is bool else min(option.high, 7)


def at_the_worker(completions):
    return request_from_message(request_to_message(completions[0].next_request(""))).sampling


@pytest.mark.parametrize(("name", "alias"), NAMES)
def test_an_option_reaches_the_worker_under_each_name_and_is_documented(name, alias):
    frontend, given = scripted_frontend(), {alias: example(name)}
    native = GenerateRequest.parse({"text": "a", "sampling_params": given})
    for completions in (frontend.prepare(["a"], Options.parse(given)), native.prepare(frontend)):
        assert getattr(at_the_worker(completions), name) == example(name)
    assert f"`{alias}`" in (REPO / "docs/api.md").read_text()


@pytest.mark.parametrize(("name", "alias"), [pair for pair in NAMES if pair[0] in NUMBERS])
def test_a_value_out_of_range_is_refused_under_the_callers_name(name, alias):
    option = SAMPLING_OPTIONS[name]
    too_high = ".*maximum context length is" if name == "min_tokens" else "must be between"
    for value, reason in ((option.low - 2, "must be between"), (option.high + 1, too_high)):
        with pytest.raises(RequestError, match=f"^{alias}: {reason}"):
            scripted_frontend().prepare(["a"], Options.parse({alias: value}))


def test_only_the_options_that_say_so_take_a_default_from_the_model(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({n: example(n) for n in NUMBERS}))
    sampling = at_the_worker(Frontend(tmp_path, ScriptedStream()).prepare(["a"], Options()))
    for name in NUMBERS:
        assert (getattr(sampling, name) == example(name)) == SAMPLING_OPTIONS[name].model_default


def test_a_model_default_out_of_range_stops_the_start(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_k": -1, "top_p": 95}')
    with pytest.raises(StartupError, match=r"generation_config.json is wrong \(top_p"):
        Frontend(tmp_path, ScriptedStream())
