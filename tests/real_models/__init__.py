"""Tests on real weights that are too large for CI. CONTRIBUTING.md has the command."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
os.environ.setdefault("BATON_BINARY", str(ROOT / "target" / "release" / "baton"))
sys.path.append(str(ROOT / "tests" / "clients"))

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
