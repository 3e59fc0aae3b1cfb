"""The `anthropic` package."""

import functools
import unittest

import anthropic
import pydantic
from anthropic.types import Message
from servers import CITY, FORECAST, KEY, MODEL, PUPPET, QUESTION, REPORT, WEATHER_QUESTION, Server, smollm2, thinker

WEATHER = {"name": "get_weather", "description": "The weather in a city", "input_schema": CITY}


class Capital(pydantic.BaseModel):
    city: str


@functools.cache
def messages(server: Server, key: str = KEY):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0).messages


def greedy(**more) -> dict:
    return {"model": MODEL, "max_tokens": 60, "extra_body": {"temperature": 0, **more}}


class Messages(unittest.TestCase):
    def both_ways(self, server: Server, **ask) -> Message:
        whole = Message.model_validate(messages(server).create(**ask).to_dict())
        with messages(server).stream(**ask) as stream:
            streamed = stream.get_final_message()

        def gist(message: Message) -> list[object]:
            blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
            return [blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens]

        self.assertEqual(gist(streamed), gist(whole))
        return streamed

    def test_text_its_endings_and_its_count(self):
        chat = {"system": [{"type": "text", "text": "Be brief."}], "messages": QUESTION}
        answer = self.both_ways(smollm2(), **chat, **greedy())
        self.assertEqual((answer.stop_reason, "Paris" in answer.content[0].text), ("end_turn", True))
        self.assertGreater(answer.usage.cache_read_input_tokens, 0)
        count = messages(smollm2()).count_tokens(model=MODEL, **chat).input_tokens
        self.assertEqual(count, answer.usage.input_tokens + answer.usage.cache_read_input_tokens)

        stopped = self.both_ways(smollm2(), stop_sequences=["Paris"], **chat, **greedy())
        self.assertEqual((stopped.stop_reason, stopped.stop_sequence), ("stop_sequence", "Paris"))
        self.assertEqual(self.both_ways(smollm2(), **chat, **greedy() | {"max_tokens": 2}).stop_reason, "max_tokens")
        begun = [*QUESTION, {"role": "assistant", "content": "It is called"}]
        self.assertRegex(messages(smollm2()).create(messages=begun, **greedy()).content[0].text, "^ .?Paris")

    def test_a_tool_round_trip(self):
        choice = {"type": "any", "disable_parallel_tool_use": True}
        first = self.both_ways(smollm2(), messages=WEATHER_QUESTION, tools=[WEATHER], tool_choice=choice, **greedy())
        [call] = first.content
        self.assertEqual((first.stop_reason, call.name, call.input), ("tool_use", "get_weather", {"city": "Oslo"}))
        result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": FORECAST}]}
        turns = [*WEATHER_QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        ask = {"tools": [WEATHER], "tool_choice": {"type": "none"}, **greedy(**REPORT)}
        answer = messages(smollm2()).create(messages=turns, **ask)
        self.assertIn("17", answer.content[0].text)

    def test_a_parsed_schema(self):
        answer = messages(smollm2()).parse(messages=QUESTION, output_format=Capital, **greedy())
        self.assertEqual(answer.parsed_output, Capital(city="Paris"))

    def test_thinking_is_a_block_of_its_own_within_its_budget(self):
        thinking = {"type": "enabled", "budget_tokens": 9}
        thought, said = self.both_ways(thinker(), messages=QUESTION, thinking=thinking, **greedy(**PUPPET)).content
        self.assertEqual((thought.thinking, said.text), ("x" * 9, "ok"))

    def test_errors_have_their_types(self):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
        for error, kind, key, change in [
            (anthropic.AuthenticationError, "authentication_error", "wrong", {}),
            (anthropic.NotFoundError, "not_found_error", KEY, {"model": "another"}),
            (anthropic.BadRequestError, "invalid_request_error", KEY, {"stop_sequences": ["x" * 2000]}),
            (
                anthropic.BadRequestError,
                "invalid_request_error",
                KEY,
                {"messages": [QUESTION[0] | {"content": [image]}]},
            ),
        ]:
            with self.assertRaises(error) as caught:
                messages(smollm2(), key).create(**greedy() | {"messages": QUESTION} | change)
            self.assertEqual(caught.exception.body["error"]["type"], kind)
        endless = greedy(ignore_eos=True, timeout=0.2) | {"max_tokens": 1_000_000}
        with self.assertRaisesRegex(anthropic.APIStatusError, "timeout_error"):
            list(messages(thinker()).create(messages=QUESTION, stream=True, **endless))
