"""Agent frameworks against a running mesh. SmolLM2 rarely calls unasked, so turn one is forced."""

import asyncio

import pytest

from tests.support.lamps import QUESTION, READING, Lamp, lamp_reader


@pytest.fixture
def langchain(address, mesh):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(**address, model=mesh.model, temperature=0, max_tokens=60, max_retries=0)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_returns_structured_output(langchain, method):
    assert isinstance(langchain.with_structured_output(Lamp, method=method).invoke(QUESTION), Lamp)


def test_langchain_runs_a_tool_loop(langchain):
    from langchain_core.tools import tool

    function, rooms = lamp_reader()
    reader = tool(function)
    first, *rest = langchain.bind_tools([reader], tool_choice="read_lamp").stream(QUESTION)
    asking = sum(rest, first)
    result = reader.invoke(asking.tool_calls[0])
    answer = langchain.bind_tools([reader], tool_choice="none").invoke(
        [("user", QUESTION), asking, result], max_completion_tokens=6
    )
    assert (len(rooms), result.content) == (1, READING)
    assert answer.content


@pytest.fixture(params=["OpenAIResponsesModel", "OpenAIChatModel"])
def pydantic_model(request, address, mesh):
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    kind = getattr(openai, request.param)
    settings = {"temperature": 0, "max_tokens": 80}
    return kind(mesh.model, provider=OpenAIProvider(**address), settings=settings)


def test_pydantic_ai_returns_structured_output(pydantic_model):
    from pydantic_ai import Agent, NativeOutput

    async def ask():
        async with pydantic_model:  # Which closes its connections.
            by_tool = await Agent(pydantic_model, output_type=Lamp).run(QUESTION)
            native = Agent(pydantic_model, output_type=NativeOutput(Lamp))
            async with native.run_stream(QUESTION) as streamed:
                return by_tool.output, await streamed.get_output()

    assert [type(output) for output in asyncio.run(ask())] == [Lamp, Lamp]


def test_pydantic_ai_runs_a_tool_loop(pydantic_model):
    from pydantic_ai import Agent, NativeOutput

    def settings(context):
        choice = ["read_lamp"] if context.run_step <= 1 else "none"
        return {"tool_choice": choice, "parallel_tool_calls": False}

    function, rooms = lamp_reader()
    agent = Agent(
        pydantic_model, tools=[function], output_type=NativeOutput(Lamp), model_settings=settings
    )

    async def run():
        async with pydantic_model:
            return await agent.run(QUESTION)

    result = asyncio.run(run())
    assert (len(rooms), type(result.output)) == (1, Lamp)


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_openai_agents_runs_a_tool_loop_to_structured_output(address, mesh, api):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    function, rooms = lamp_reader()

    async def run():
        async with AsyncOpenAI(**address, max_retries=0) as client:
            agent = agents.Agent(
                name="electrician",
                instructions="Answer briefly.",
                model=getattr(agents, api)(mesh.model, client),
                model_settings=agents.ModelSettings(temperature=0, tool_choice="read_lamp"),
                tools=[agents.function_tool(function, is_enabled=lambda *_: not rooms)],
                output_type=Lamp,
            )
            result = agents.Runner.run_streamed(agent, QUESTION)
            return [event.type async for event in result.stream_events()], result.final_output

    events, output = asyncio.run(run())
    assert (len(rooms), type(output)) == (1, Lamp)
    assert "raw_response_event" in events
