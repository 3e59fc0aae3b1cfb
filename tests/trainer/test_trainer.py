"""Trains heads for the tiny checkpoints, and checks that Baton drafts with them as PyTorch does.

It needs a release build.
"""

import json
import subprocess
import sys
import tempfile
import unittest
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "ops/trainer"))
from head import Head  # noqa: E402


@contextmanager
def served(model, *flags):
    command = [ROOT / "target/release/baton", "serve", model, "--port", "0", "--threads", "1", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert any("INFO ready" in line for line in server.stderr), "the server ended before it was ready"
            yield url
        finally:
            server.terminate()


def right_in_baton(model, head, prompts):
    """The prompts whose first draft is accepted."""
    with served(model, "--speculate", "mtp", "--num-speculative-tokens", "1", "--mtp-head", head) as url:
        for index, prompt in enumerate(prompts.tolist()):
            body = {"prompt": prompt, "temperature": 0, "max_tokens": 3, "ignore_eos": True}
            with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
                if json.load(reply)["usage"]["completion_tokens_details"]["accepted_prediction_tokens"]:
                    yield index


@torch.no_grad()
def right_in_pytorch(model, path, prompts):
    model, tensors = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), load_file(path)
    head, vocab = Head(model.model), tensors.pop("mtp.draft_vocab").long()
    head.load_state_dict({name.removeprefix("mtp."): value for name, value in tensors.items()}, strict=False)
    tokens = torch.cat([prompts, model(prompts).logits[:, -1:].argmax(-1)], 1)
    states = model.model(tokens).last_hidden_state
    guesses = head(model.model.embed_tokens(tokens[:, 1:]), states[:, :-1])[:, -1]
    drafts = vocab[(guesses @ model.lm_head.weight[vocab].T).argmax(-1)]
    return (drafts == model.lm_head(states[:, -1]).argmax(-1)).nonzero()[:, 0].tolist()


class Trainer(unittest.TestCase):
    def test_heads_learn_and_a_second_run_resumes(self):
        for family in ("llama-biased", "mistral", "qwen2", "qwen3", "qwen3_5"):
            with self.subTest(family), tempfile.TemporaryDirectory() as folder:
                model, head = ROOT / "tests/fixtures/tiny" / family, Path(folder) / "head.safetensors"
                with served(model) as url:
                    command = [sys.executable, ROOT / "ops/trainer/train.py", model, head, "--url", url]
                    command += ["--chats", "300", "--answer-tokens", "40", "--epochs", "4"]
                    first = subprocess.run(command, capture_output=True, text=True)
                self.assertEqual(first.returncode, 0, first.stderr[-2000:])
                prompts = torch.randint(3, 259, (600, 10), generator=torch.Generator().manual_seed(0))
                ours, theirs = (set(right(model, head, prompts)) for right in (right_in_baton, right_in_pytorch))
                # A random model is hard to guess, but chance would get only two right.
                self.assertGreater(len(ours), 10)
                self.assertLessEqual(len(ours ^ theirs), len(ours) / 10)

                # The server is gone by now, so only saved work can give the same head.
                weights = head.read_bytes()[-4096:]
                head.unlink()
                subprocess.run(command, capture_output=True, check=True)
                self.assertEqual(head.read_bytes()[-4096:], weights)
