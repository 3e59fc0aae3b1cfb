"""SmolLM3 decides to call a tool, and answers from its result."""

import asyncio
import functools
import os
import unittest

import agents
import openai
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from servers import FORECAST, KEY, MODEL, Server, serve

QUESTION = "What is the weather in Oslo?"


@functools.cache
def server() -> Server:
    return serve(os.environ["MODEL_FOLDER"], "--max-model-len", 4096, "--quantization", "q8_0", stages=1)


class ToolLoops(unittest.TestCase):
    def setUp(self):
        self.cities = []

        def get_weather(city: str) -> str:
            """The weather in a city."""
            self.cities.append(city)
            return FORECAST

        self.tool = get_weather

    def check(self, answer: str) -> None:
        self.assertEqual(self.cities, ["Oslo"])
        self.assertIn("17", answer)
        self.assertNotIn("think>", answer)
        self.cities.clear()

    def test_langchain_over_each_dialect(self):
        ask = {"model": MODEL, "api_key": KEY, "max_retries": 0, "temperature": 0, "streaming": True}
        for model in [
            ChatOpenAI(base_url=server().url + "/v1", **ask),
            ChatOpenAI(base_url=server().url + "/v1", use_responses_api=True, **ask),
            ChatAnthropic(base_url=server().url, **ask),
        ]:
            agent = create_agent(model, [self.tool], system_prompt="Be brief. /no_think")
            self.check(agent.invoke({"messages": [("user", QUESTION)]})["messages"][-1].text)

    def test_the_agents_sdk_with_reasoning(self):
        agents.set_tracing_disabled(True)
        client = openai.AsyncOpenAI(base_url=server().url + "/v1", api_key=KEY, max_retries=0)
        agent = agents.Agent(
            name="Forecaster",
            instructions="Be brief.",
            model=agents.OpenAIResponsesModel(MODEL, client),
            tools=[agents.function_tool(self.tool)],
            model_settings=agents.ModelSettings(temperature=0),
        )
        result = asyncio.run(agents.Runner.run(agent, QUESTION))
        self.check(result.final_output)
        self.assertIn("reasoning_item", [item.type for item in result.new_items])
