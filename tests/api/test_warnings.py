"""A prepared request's warnings reach its caller, and no field appears when there are none."""

import pytest

from replique.frontend import Chat, Options, sglang
from replique.frontend.tools import Toolbox
from tests.support.scripted import read_events, scripted_frontend
from tests.support.templates import say

CHAT = {"messages": [say("user", "Hello")]}


@pytest.mark.parametrize("warnings", [[], ["tools[0]: left out"]])
def test_warnings_are_reported(http, monkeypatch, warnings):
    plain = Toolbox.read([], "auto", True)
    monkeypatch.setattr(Toolbox, "of", lambda *_: Toolbox([], plain.choice, warnings))
    chunks = read_events(http.post("/v1/chat/completions", json={**CHAT, "stream": True}))
    events = read_events(http.post("/v1/responses", json={"input": "Hello", "stream": True}))
    (completion,) = scripted_frontend().prepare_chat(Chat.parse(CHAT), Options.parse({}))
    replies = [
        http.post("/v1/chat/completions", json=CHAT).json(),
        chunks[0],
        http.post("/v1/responses", json={"input": "Hello"}).json(),
        events[-1]["response"],
        http.post("/v1/messages", json=CHAT).json(),
        read_events(http.post("/v1/messages", json={**CHAT, "stream": True}))[0]["message"],
        sglang.result(completion)["meta_info"],
    ]
    assert [reply.get("warnings") for reply in replies] == [warnings or None] * len(replies)
