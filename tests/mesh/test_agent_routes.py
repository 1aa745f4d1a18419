"""Messages and Responses keep their bits under load, and when their worker dies mid-stream."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.support import mesh
from tests.support.families import write_family
from tests.support.templates import say

PATIENCE = 300
WORDS = {"type": "array", "minItems": 30, "items": {"type": "string", "minLength": 4}}
SCHEMA = {"type": "object", "properties": {"words": WORDS}, "required": ["words"]}
LINES = 'start: line~28..60\nline: "+" /[a-z"]{4,9}/ "\\n"'
COMMON = {"max_tokens": 400, "finish_within_limit": True, "return_token_ids": True, "stream": True}
MESSAGES = {
    "messages": [say("user", "Go")],
    "tools": [{"name": "store", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "store"},
}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": LINES},
}
RESPONSES = {
    "input": "Go",
    "tools": [{"type": "namespace", "name": "files", "tools": [PATCH]}],
    "tool_choice": {"type": "custom", "name": "patch"},
}
# Each request, and the event after which its worker is killed: in the reasoning, or in the call.
CASES = [
    ("/v1/messages", MESSAGES | {"thinking": {"type": "adaptive"}}, "thinking_delta"),
    (
        "/v1/messages",
        MESSAGES | {"thinking": {"type": "enabled", "budget_tokens": 5}},
        "input_json",
    ),
    ("/v1/responses", RESPONSES, "reasoning_text.delta"),
    ("/v1/responses", RESPONSES | {"thinking_token_budget": 5}, "custom_tool_call_input.delta"),
]


def joined(events):
    """All that may not vary: each run of deltas as one, and no id or time of the whole reply."""
    kept = []
    for event in events:
        event.pop("sequence_number", None)
        for name in ("id", "created_at"):
            event.get("message", event.get("response", {})).pop(name, None)
        text = None
        if isinstance(delta := event.get("delta"), str):
            text = event.pop("delta")
        elif event["type"] == "content_block_delta":
            text = delta.pop(next(name for name in delta if name != "type"))
        if text is not None and kept[-1][0] == event:
            text = kept.pop()[1] + text
        kept.append((event, text))
    return kept


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4_7"])
def test_a_reply_is_the_same_alone_beside_others_and_across_a_failover(tmp_path, name):
    """These templates open the reasoning, which a random model would seldom do."""
    folder = write_family(tmp_path, name, max_position_embeddings=4096)

    def reply(seed, reached=None):
        route, body, marker = CASES[seed]
        with http.stream("POST", route, json=body | COMMON | {"seed": seed}) as response:
            assert response.status_code == 200, response.read()
            events = []
            for line in response.iter_lines():
                if line.startswith("data: "):
                    events.append(json.loads(line.removeprefix("data: ")))
                    if reached and marker in line:
                        reached[seed].set()
        assert events[-1]["type"] in ("message_stop", "response.completed")
        return joined(events)

    with ExitStack() as stack:
        start = stack.enter_context
        pod = start(mesh.start_grammar(wait=False))
        worker = start(mesh.start_worker(folder, [pod], *mesh.LIGHT, wait=False))
        gateway = start(mesh.start_gateway(folder, [worker], "--failover-timeout", PATIENCE))
        mesh.wait_until_healthy(gateway)
        http = start(httpx.Client(base_url=gateway.url, timeout=PATIENCE))
        alone = [reply(seed) for seed in range(len(CASES))]

        threads, reached = start(ThreadPoolExecutor(4)), [threading.Event() for _ in CASES]
        jobs = [threads.submit(reply, seed, reached) for seed in range(len(CASES))]
        assert all(event.wait(PATIENCE) for event in reached)
        worker.restart()
        assert [job.result() for job in jobs] == alone
        assert gateway.metric("replique_gateway_failovers_total") >= len(CASES)
