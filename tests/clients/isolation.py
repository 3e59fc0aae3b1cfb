"""Runs real agents, with their server, where they can reach nothing else."""

import os
import subprocess
import sys
from pathlib import Path

from servers import BATON, FOLDER


def run_isolated(tests: Path, **variables: str) -> int:
    """The exit status of the tests in that folder, in a network namespace with only loopback."""
    # Nothing else of the environment goes in, so no key or proxy of the user's does.
    env = {"PATH": os.environ["PATH"], "HOME": str(FOLDER), "BATON_BINARY": BATON, **variables}
    env["PYTHONPATH"] = str(Path(__file__).parent)
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [sys.executable, "-m", "unittest", "discover", "--verbose", tests]
    return subprocess.run([*isolated, *command], env=env, cwd=FOLDER, check=False).returncode
