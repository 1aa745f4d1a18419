"""Anthropic's SDK against a running mesh."""

import pytest

from tests.support.lamps import QUESTION, READING, Lamp, lamp_reader

USER = {"role": "user", "content": QUESTION}
GREEDY = {"temperature": 0}


@pytest.fixture
def client(mesh):
    from anthropic import Anthropic

    with Anthropic(base_url=mesh.url, api_key="unused", max_retries=0) as sdk:
        yield sdk


def test_the_tool_runner_runs_a_loop_whole_and_streamed(client, mesh):
    from anthropic import beta_tool

    def run(stream):
        read_lamp, rooms = lamp_reader()
        runner = client.beta.messages.tool_runner(
            model=mesh.model,
            max_tokens=20,
            system="Answer in a few words.",
            messages=[USER],
            tools=[beta_tool(read_lamp)],
            tool_choice={"type": "tool", "name": "read_lamp"},
            extra_body=GREEDY | {"return_token_ids": True},
            stream=stream,
        )
        turns = []
        for turn in runner:
            turns.append(turn.get_final_message() if stream else turn)
            runner.set_messages_params(lambda asked: asked | {"tool_choice": {"type": "none"}})
        assert rooms == [turns[0].content[0].input["room"]]
        return turns

    call, answer = whole = run(stream=False)
    assert (call.stop_reason, answer.content[0].type) == ("tool_use", "text")
    prompt = client.post("/detokenize", body={"tokens": answer.prompt_token_ids}, cast_to=object)
    assert READING in prompt["text"]

    def outcome(turn):
        return [each.to_dict(exclude_none=True) for each in turn.content], turn.usage

    assert list(map(outcome, run(stream=True))) == list(map(outcome, whole))


def test_structured_output_is_parsed_and_finishes_within_the_limit(client, mesh):
    reply = client.messages.parse(
        model=mesh.model,
        max_tokens=30,
        messages=[USER],
        output_format=Lamp,
        extra_body={"finish_within_limit": True},
    )
    assert (reply.stop_reason, type(reply.parsed_output)) == ("end_turn", Lamp)
    assert reply.steered in (True, False)


def test_a_limit_of_zero_only_fills_the_cache(client, mesh):
    tools = [{"name": "lamp", "input_schema": Lamp.model_json_schema()}]
    reply = client.messages.create(model=mesh.model, max_tokens=0, messages=[USER], tools=tools)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
