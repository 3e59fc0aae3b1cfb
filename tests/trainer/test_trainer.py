"""Trains heads for the tiny checkpoints, and checks that Baton accepts their drafts. Needs a release build."""

import json
import subprocess
import sys
import tempfile
import unittest
import urllib.request
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@contextmanager
def served(model, *flags):
    command = [ROOT / "target/release/baton", "serve", model, "--port", "0", "--threads", "1", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert "ready" in (line := server.stderr.readline()), line
            yield url
        finally:
            server.terminate()


def acceptance(model, head):
    with served(model, "--speculate", "mtp", "--num-speculative-tokens", "1", "--mtp-head", head) as url:
        body = {
            "messages": [{"role": "user", "content": "Why?"}],
            "temperature": 0.3,
            "n": 16,
            "seed": 1 << 40,
            "max_tokens": 40,
        }
        with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
            drafts = json.load(reply)["usage"]["completion_tokens_details"]
    return drafts["accepted_prediction_tokens"] / sum(drafts.values())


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
                # Chance is one in 270.
                self.assertGreater(acceptance(model, head), 0.15)

                # The server is gone by now, so only saved work can give the same head.
                weights = head.read_bytes()[-4096:]
                head.unlink()
                subprocess.run(command, capture_output=True, check=True)
                self.assertEqual(head.read_bytes()[-4096:], weights)
