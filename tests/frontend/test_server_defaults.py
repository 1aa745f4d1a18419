"""Defaults that flags give to every request, and that a request may replace."""

import json

import pytest

from replique.errors import StartupError
from replique.frontend import Chat, Frontend, FrontendConfig, Options
from tests.support.checkpoints import write_tokenizer
from tests.support.offline import user
from tests.support.scripted import ScriptedStream

TEMPLATE = "{{ messages[0].content }} {{ mood }} {{ tone }}"


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    write_tokenizer(folder)
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 9}')
    return lambda **config: Frontend(folder, ScriptedStream(), FrontendConfig(TEMPLATE, **config))


def test_template_variables(frontend):
    ours = frontend(default_chat_template_kwargs={"mood": "calm", "tone": "dry"})
    chat = Chat.parse({"messages": user("Hi"), "chat_template_kwargs": {"tone": "warm"}})
    assert ours.render_chat(chat).prompt == "Hi calm warm"
    assert ours.fingerprint() != frontend().fingerprint()


def test_suppressed_tokens_are_biased_out_of_every_request(tmp_path):
    def frontend(tokens, **config):
        (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": tokens}))
        return Frontend(tmp_path, ScriptedStream(), FrontendConfig(**config))

    def biases(frontend, **options):
        return frontend.prepare(["Hi"], Options.parse(options))[0].sampling.logit_bias

    write_tokenizer(tmp_path)
    ours = frontend([8, 7, 10**9], sampling_defaults=False)
    assert biases(ours) == {7: -100, 8: -100}
    assert biases(ours, logit_bias={"8": 0, "9": 1}) == {7: -100, 8: 0, 9: 1}
    assert frontend([]).fingerprint() == frontend(None).fingerprint() != ours.fingerprint()
    with pytest.raises(StartupError, match="suppress_tokens must list token ids"):
        frontend(["<image|>"])


def test_sampling_options(frontend):
    overrides = {"top_k": 3, "top_p": 0.5, "presence_penalty": 1, "max_new_tokens": None}
    ours = frontend(override_generation_config=overrides)
    sampling = ours.prepare(["Hi"], Options.parse({"top_p": 0.9}))[0].sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.5, 3, 0.9)
    assert sampling.presence_penalty == 1
    assert ours.fingerprint() != frontend().fingerprint()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"override_generation_config": {"max_new_tokens": 9}}, "config: max_new_tokens: is not"),
        ({"override_generation_config": {"top_p": 2}}, "config: top_p: must be between"),
        ({"default_chat_template_kwargs": {"tools": []}}, "kwargs cannot set tools"),
    ],
)
def test_wrong_default_stops_start_up(frontend, config, message):
    with pytest.raises(StartupError, match=message):
        frontend(**config)
