"""Prompt log-probabilities on three stages, against transformers in F32."""

import unittest

import torch
from servers import MODEL, ROOT, serve
from transformers import AutoModelForCausalLM

from . import GRANITE, SMOLLM3

TEXTS = [
    (ROOT / "LICENSE-MIT").read_text(),
    "def gcd(a: int, b: int) -> int:\n    while b:\n        a, b = b, a % b\n    return a\n\nprint(gcd(1071, 462))\n",
    "Der Zug nach Zürich fährt um 14:37 Uhr ab. Il pleut depuis ce matin. 東京は日本の首都です。",
]


class LogProbabilities(unittest.TestCase):
    def check(self, name: str) -> None:
        server = serve(name, "--max-model-len", 2048, stages=3)
        prompts = [server.call("/tokenize", {"prompt": text})["tokens"] for text in TEXTS]
        ask = {"model": MODEL, "echo": True, "logprobs": 0, "max_tokens": 0}
        replies = [server.call("/v1/completions", ask | {"prompt": prompt}) for prompt in prompts]
        server.stop()

        reference, errors = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
        for prompt, reply in zip(prompts, replies, strict=True):
            tokens = torch.tensor(prompt)
            with torch.no_grad():
                expected = reference(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
            errors.append((torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:]) - expected).abs())
        errors = torch.cat(errors)
        print(f"{name}: {len(errors)} tokens, mean error {errors.mean():.5f}, largest {errors.max():.5f}")
        self.assertLess(errors.mean(), 0.02)

    def test_granite(self):
        self.check(GRANITE)

    def test_smollm3(self):
        self.check(SMOLLM3)
