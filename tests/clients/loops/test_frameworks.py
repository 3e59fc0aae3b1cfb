"""LangChain's agent and the OpenAI Agents SDK, over each dialect that they speak, whole and streamed."""

import asyncio
import functools
import unittest

import agents
import openai
from actor import actor, call
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from servers import FORECAST, KEY, MODEL, Server

QUESTION, ANSWER = "What is the weather in Oslo?", "It is foggy."


@functools.cache
def server() -> Server:
    script = {
        QUESTION: call("get_weather", city="Oslo"),
        "Ask the desk.": call("desk.get_weather", city="Oslo"),
        "Use the shell.": call("shell", commands=["weather Oslo"]),
        "17 degrees": ANSWER,
    }
    return actor(script)


def get_weather(city: str) -> str:
    """The weather in a city."""
    return FORECAST.replace("Oslo", city)


class LangChain(unittest.TestCase):
    def models(self, **more):
        ask = {"model": MODEL, "api_key": KEY, "max_retries": 0, **more}
        yield ChatOpenAI(base_url=server().url + "/v1", verbosity="low", **ask)
        yield ChatOpenAI(base_url=server().url + "/v1", use_responses_api=True, **ask)
        yield ChatAnthropic(base_url=server().url, **ask)

    def test_a_tool_loop_and_another_turn(self):
        for model in [*self.models(), *self.models(streaming=True)]:
            with self.subTest(type(model).__name__, streaming=model.streaming):
                agent, messages = create_agent(model, [get_weather], system_prompt="Be brief."), []
                for _ in range(2):
                    messages = agent.invoke({"messages": [*messages, ("user", QUESTION)]})["messages"]
                self.assertEqual([message.text for message in messages], [QUESTION, "", FORECAST, ANSWER] * 2)

    def test_it_knows_a_full_context_by_the_error(self):
        for model in self.models():
            with self.assertRaises(ContextOverflowError):
                model.invoke("x" * 70_000)

    def test_embeddings_with_the_setting_that_the_error_names(self):
        ask = {"model": MODEL, "base_url": server().url + "/v1", "api_key": KEY}
        # By default it sends OpenAI's ids, which it could get only from the network.
        with self.assertRaisesRegex(openai.BadRequestError, "check_embedding_ctx_length=False"):
            OpenAIEmbeddings(**ask).client.create(model=MODEL, input=[[9906, 1917]])
        self.assertEqual(len(OpenAIEmbeddings(check_embedding_ctx_length=False, **ask).embed_query("Hello")), 64)


class AgentsSdk(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        asyncio.get_running_loop().set_debug(False)
        agents.set_tracing_disabled(True)
        self.client = openai.AsyncOpenAI(base_url=server().url + "/v1", api_key=KEY, max_retries=0)
        self.addAsyncCleanup(self.client.close)

    async def check(self, model: agents.Model, tools: list, question: str) -> None:
        agent = agents.Agent(name="Forecaster", instructions="Be brief.", model=model, tools=tools)
        first = await agents.Runner.run(agent, question)
        second = agents.Runner.run_streamed(agent, [*first.to_input_list(), {"role": "user", "content": question}])
        events = [event.name async for event in second.stream_events() if event.type == "run_item_stream_event"]
        self.assertEqual([first.final_output, second.final_output], [ANSWER, ANSWER])
        self.assertEqual(events, ["tool_called", "tool_output", "message_output_created"])

    async def test_a_function_over_both_dialects(self):
        for dialect in [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel]:
            await self.check(dialect(MODEL, self.client), [agents.function_tool(get_weather)], QUESTION)

    async def test_a_namespace_a_shell_and_a_hosted_tool(self):
        desk = agents.tool_namespace(name="desk", description="Weather", tools=[agents.function_tool(get_weather)])
        shell = agents.ShellTool(executor=lambda request: get_weather(request.data.action.commands[0].split()[1]))
        for question in ["Ask the desk.", "Use the shell."]:
            model = agents.OpenAIResponsesModel(MODEL, self.client)
            await self.check(model, [*desk, shell, agents.WebSearchTool()], question)
