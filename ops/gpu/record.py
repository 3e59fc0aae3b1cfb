"""A part's figures and failed checks, saved at every change so that they outlast the part's time limit."""

import json
import math
import re
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

FOLDERS = re.compile(r"(?<![\w:/.])/(?:[\w.+@~-]+/)+")
TRACEBACK_FRAMES = 8
LONGEST_TEXT = 600


def tidy(value: Any) -> Any:
    """As a report has it: four significant digits, and no folder of this machine."""
    match value:
        case float():
            return float(f"{value:.4g}") if math.isfinite(value) else str(value)
        case str():
            return FOLDERS.sub("", value)[:LONGEST_TEXT]
        case dict():
            return {key: tidy(item) for key, item in value.items()}
        case list() | tuple():
            return [tidy(item) for item in value]
    return value


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    partial.replace(path)


class Record:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._figures: dict[str, Any] = {"failures": []}
        self._start = time.monotonic()

    def begin(self) -> None:
        self._start = time.monotonic()

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:5.1f} s] {text}\n", end="", flush=True)

    def save(self) -> None:
        write_atomically(self._path, json.dumps(self._figures))

    def put(self, key: str, value: object) -> None:
        """`key` is a path, such as `G1/tokens_per_second`."""
        *parents, last = key.split("/")
        self.say(f"{key}: {json.dumps(tidy(value))}")
        with self._lock:
            table = self._figures
            for parent in parents:
                table = table.setdefault(parent, {})
            table[last] = tidy(value)
            self.save()

    def check(self, holds: bool, failure: str) -> bool:
        if not holds:
            self.say(f"FAILED: {failure}")
            with self._lock:
                self._figures["failures"].append(tidy(failure))
                self.save()
        return holds

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Turns an exception into a failed check, so that the rest of the part still runs."""
        try:
            yield
        except Exception as error:
            self.say(traceback.format_exc())
            frames = traceback.extract_tb(error.__traceback__)[1:][-TRACEBACK_FRAMES:]
            lines = [f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}: {frame.line}" for frame in frames]
            self.put(f"tracebacks/{what}", lines)
            self.check(False, f"{what}: {type(error).__name__}: {error}")
