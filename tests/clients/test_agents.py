"""The tool loops of real agents, which are in `loops/`."""

import unittest
from pathlib import Path

from isolation import run_isolated


class Agents(unittest.TestCase):
    def test_tool_loops_in_a_network_namespace_with_only_loopback(self):
        self.assertEqual(run_isolated(Path(__file__).parent / "loops"), 0)
