"""Runs each part in a process of its own, within its time limit, and side by side where that does no harm."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from job import FIGURES, Settings
from processes import POLL_S, end_session

HERE = Path(__file__).resolve().parent
IMPORT_LIMIT_S = 180


@dataclass(frozen=True)
class Part:
    name: str
    module: str
    function: str
    limit_s: float
    # The most of the card's memory that it takes. None for a timed part, beside which nothing runs.
    card_gb: float | None
    checkpoints: tuple[str, ...] = ()


class Worker:
    def __init__(self, part: Part, settings: Settings, scratch: Path) -> None:
        self.part, self.settings = part, settings
        self.folder = scratch / part.name
        self.folder.mkdir()
        self.spawned = time.monotonic()
        self.began: float | None = None
        environment = os.environ | {"HF_HUB_OFFLINE": "1"} | ({"OMP_NUM_THREADS": "1"} if settings.is_tiny else {})
        with (self.folder / "0 figures and checks.log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, HERE / "job.py", part.module, part.function, self.folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )

    def has_imported(self) -> bool:
        is_late = time.monotonic() - self.spawned > IMPORT_LIMIT_S
        return (self.folder / FIGURES).exists() or self.process.poll() is not None or is_late

    def begin(self) -> None:
        assert self.process.stdin is not None
        self.began = time.monotonic()
        with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
            pipe.write(json.dumps(asdict(self.settings)).encode() + b"\n")

    def seconds(self) -> float:
        return 0.0 if self.began is None else time.monotonic() - self.began

    def limit_s(self) -> float:
        return self.part.limit_s * self.settings.time_scale

    def is_over(self) -> bool:
        return self.process.poll() is not None or self.seconds() > self.limit_s()

    def finish(self) -> dict[str, Any]:
        status, seconds = self.process.poll(), self.seconds()
        end_session(self.process)
        path = self.folder / FIGURES
        figures = json.loads(path.read_text()) if path.exists() else {"failures": []}
        if status is None:
            is_late = seconds > self.limit_s()
            figures["failures"].append(f"passed its limit of {self.limit_s():g} s" if is_late else "was interrupted")
        elif status != 0:
            figures["failures"].append(f"its process ended with status {status}")
        return {"ok": not figures["failures"], "seconds": round(seconds, 1), **figures}

    def log(self) -> str:
        files = sorted(self.folder.glob("*.log"), key=lambda path: int(path.name.split()[0]))
        titles = (f"\n===== {self.part.name}: {path.stem.split(maxsplit=1)[1]} =====\n" for path in files)
        return "".join(title + path.read_text(errors="replace") for title, path in zip(titles, files, strict=True))


def may_begin(worker: Worker, running: list[Worker], waiting: list[Worker]) -> bool:
    if worker.part.card_gb is None:
        return not running and all(other.has_imported() for other in waiting)
    needs = [other.part.card_gb for other in [*running, worker]]
    if None in needs or not worker.has_imported():
        return False
    settings = worker.settings
    return not running or settings.is_tiny or sum(need or 0 for need in needs) <= (settings.card_gb or 0)


def run_parts(
    parts: list[Part], settings: Settings, scratch: Path, report: Callable[[str, dict[str, Any], str], None]
) -> None:
    """Begins the parts in order, and calls `report` with the name, figures and log of each as it ends."""
    store = settings.store(scratch)
    waiting = [Worker(part, settings, scratch) for part in parts]
    running: list[Worker] = []

    def conclude(worker: Worker) -> None:
        figures = worker.finish()
        running.remove(worker)
        report(worker.part.name, figures, worker.log())
        while waiting and settings.fail_fast and not figures["ok"]:
            end_session(waiting.pop().process)
        needed = {name for other in running + waiting for name in other.part.checkpoints}
        for name in set() if settings.keep else set(worker.part.checkpoints) - needed:
            store.delete(name)

    try:
        while waiting or running:
            for worker in [worker for worker in running if worker.is_over()]:
                conclude(worker)
            while waiting and may_begin(waiting[0], running, waiting):
                running.append(waiting.pop(0))
                running[-1].begin()
            time.sleep(POLL_S)
    finally:
        while waiting:
            end_session(waiting.pop().process)
        while running:
            conclude(running[0])
        for name in set() if settings.keep else {name for part in parts for name in part.checkpoints}:
            store.delete(name)
