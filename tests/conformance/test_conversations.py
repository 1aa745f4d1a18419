"""Faults in the prompts of tool loops that users of other servers reported."""

from tests.support.templates import call, say, tool

HELLO = [say("user", "Go on.")]


def prompt(client, **body):
    asked = {**body, "max_tokens": 1, "return_token_ids": True}
    token_ids = client.whole("/v1/chat/completions", asked)["prompt_token_ids"]
    return client.whole("/detokenize", {"tokens": token_ids})["prompt"]


def test_tool_results_follow_their_ids(client):
    depths = {"north": "2 m", "south": "9 m"}
    calls = [call(pier, "depth", f'{{"pier": "{pier}"}}') for pier in depths]
    history = [*HELLO, say("assistant", None, tool_calls=calls)]
    north, south = (say("tool", depth, tool_call_id=pier) for pier, depth in depths.items())
    swapped = prompt(client, messages=[*history, south, north])
    assert swapped == prompt(client, messages=[*history, north, south])


def test_tool_choice_none_still_shows_the_tools(client):
    tools = [tool("ring_bell")]
    assert "ring_bell" in prompt(client, messages=HELLO, tools=tools, tool_choice="none")
