"""Runs a copy of `ops/gpu/` in an otherwise empty directory, as on a machine that has no checkout."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BATON = Path(os.environ.get("BATON_BINARY", ROOT / "target" / "debug" / "baton"))
# The limits are for a card's host. Here they only turn a hang into a failure.
PATIENT = "--size tiny --time-scale 10"


def standin() -> dict[str, str]:
    """The variables that put the stand-in driver in the place of NVIDIA's."""
    folder = os.environ.get("BATON_STANDIN")
    if folder is None:
        built = sorted(ROOT.glob("target/tmp/standin-*/built"), key=lambda path: path.stat().st_mtime)
        assert built, "build the stand-in with `cargo test gpu::`, or name its folder in BATON_STANDIN"
        folder = str(built[-1].parent)
    return {"LD_LIBRARY_PATH": folder, "BATON_CACHE": folder}


@dataclass(frozen=True)
class Run:
    status: int
    printed: str
    report: dict[str, Any]
    log: str

    @property
    def parts(self) -> Any:
        return self.report["parts"]


class AcceptanceTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copytree(ROOT / "ops" / "gpu", self.folder / "gpu", ignore=shutil.ignore_patterns("__pycache__"))
        self.work = self.folder / "work"

    def program(self, name: str, script: str) -> Path:
        path = self.folder / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def start(self, baton: Path, flags: str, **variables: str) -> subprocess.Popen[str]:
        command = [sys.executable, "gpu/accept.py", "--baton", str(baton), "--out", "out", "--work", "work"]
        path = f"{self.folder / 'bin'}:{os.environ['PATH']}"
        environment = os.environ | {"PATH": path} | variables
        return subprocess.Popen(
            command + flags.split(), cwd=self.folder, env=environment, stdout=subprocess.PIPE, text=True
        )

    def finish(self, process: subprocess.Popen[str]) -> Run:
        printed, out = process.communicate()[0], self.folder / "out"
        self.assertEqual(sorted(path.name for path in out.iterdir()), ["log.txt", "report.json"])
        report = (out / "report.json").read_text()
        self.assertNotIn(str(self.folder), report)
        return Run(process.returncode, printed, json.loads(report), (out / "log.txt").read_text())

    def accept(self, baton: Path, flags: str, **variables: str) -> Run:
        return self.finish(self.start(baton, flags, **variables))

    def assert_held(self, run: Run) -> None:
        self.assertEqual((run.status, run.report["ok"]), (0, True), f"{run.printed}\n{run.log[-20_000:]}")

    def assert_failed(self, run: Run, part: str, text: str) -> None:
        self.assertEqual((run.status, run.report["ok"]), (1, False), run.printed)
        self.assertIn(text, "\n".join(run.parts[part]["failures"]), run.printed)
