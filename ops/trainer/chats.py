"""Has a served model write the chats to train on: first the user's turn, from the bare template, then the answer."""

import json
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

MARK = "\ue000"
REQUESTS_AT_ONCE = 64
QUESTION_TOKENS = 40
# Left to itself, a model asks much the same few things.
OPENERS = (
    "|||What|What is|What are|Why|How|How do I|How does|Who|Where|When|Which|Is|Can you|Should I|I|I need|My|Please|"
    "Explain|Describe|Tell me|Give me|List|Compare|Suggest|Create|Write|Write a|Write an|Write a function|Help me"
).split("|")

Chat = dict[str, Any]


@dataclass
class Writer:
    url: str
    # The prompt for the answer to one message.
    render: Callable[[str], str]
    answer_tokens: int
    held_out: set[str]

    def complete(self, prompt: str, **options: float) -> Any:
        body = json.dumps({"prompt": prompt, **options}).encode()
        request = urllib.request.Request(f"{self.url}/v1/completions", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["choices"][0]

    def chat(self, number: int) -> Chat:
        """Its answer is empty if the question was unusable."""
        opener = OPENERS[number % len(OPENERS)]
        start = self.render(MARK).split(MARK)[0] + opener
        asked = self.complete(start, max_tokens=QUESTION_TOKENS, temperature=0.9, top_k=100, seed=number)
        question = (opener + asked["text"]).strip()
        if asked["finish_reason"] != "stop":
            question = question[: max(question.rfind(mark) for mark in ".?!") + 1]
        prompt, answer = self.render(question), ""
        if question and question not in self.held_out:
            answer = self.complete(prompt, max_tokens=self.answer_tokens, temperature=0.3, seed=number)["text"]
        return {"prompt": prompt, "answer": answer}

    def write(self, path: Path, count: int) -> list[Chat]:
        """Makes `count` attempts, counting those already in `path`, and returns the usable chats."""
        path.touch()
        # What follows the last newline was cut off in mid-write.
        whole = path.read_bytes().rpartition(b"\n")
        chats = [json.loads(line) for line in whole[0].splitlines()]
        pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        try:
            with path.open("a", buffering=1) as file:
                file.truncate(len(whole[0] + whole[1]))
                fresh = pool.map(self.chat, range(len(chats), count))
                for chat in tqdm(fresh, "writing chats", count, initial=min(len(chats), count), unit="chat"):
                    file.write(json.dumps(chat) + "\n")
                    chats.append(chat)
        finally:
            pool.shutdown(cancel_futures=True)
        return [chat for chat in chats[:count] if chat["answer"]]
