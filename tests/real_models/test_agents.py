"""Runs the agents in `loops/` against SmolLM3, where they can reach nothing else."""

import unittest
from pathlib import Path

from huggingface_hub import snapshot_download
from isolation import run_isolated

from . import SMOLLM3


class Agents(unittest.TestCase):
    def test_tool_loops_with_a_model_that_reasons(self):
        folder = snapshot_download(SMOLLM3, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
        self.assertEqual(run_isolated(Path(__file__).parent / "loops", MODEL_FOLDER=folder), 0)
