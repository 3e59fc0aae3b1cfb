"""Runs the real agents in `loops/`, with their server, where they can reach nothing else."""

import os
import subprocess
import sys
import unittest
from pathlib import Path

from servers import BATON, FOLDER

HERE = Path(__file__).parent


class Agents(unittest.TestCase):
    def test_tool_loops_in_a_network_namespace_with_only_loopback(self):
        # Nothing else of the environment goes in, so no key or proxy of the user's does.
        env = {"PATH": os.environ["PATH"], "HOME": str(FOLDER), "BATON_BINARY": BATON, "PYTHONPATH": str(HERE)}
        isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        tests = [sys.executable, "-m", "unittest", "discover", "--verbose", HERE / "loops"]
        self.assertEqual(subprocess.run([*isolated, *tests], env=env, cwd=FOLDER, check=False).returncode, 0)
