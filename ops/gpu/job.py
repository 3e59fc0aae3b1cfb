"""What a part is given to work with, and the entry point of the process that it runs in."""

import importlib
import json
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from record import Record
from shapes import SIZES, Size
from store import Store

FIGURES = "figures.json"


@dataclass(frozen=True)
class Settings:
    baton: str
    device: str
    size: str
    work: list[str]
    keep: bool
    fail_fast: bool
    models: list[str]
    rows: list[str]
    serve_flags: list[str]
    time_scale: float
    # None if there is no card, or nvidia-smi doesn't know it.
    card_gb: float | None

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def is_tiny(self) -> bool:
        return self.size == "tiny"

    def store(self, scratch: Path) -> Store:
        return Store([Path(folder) for folder in self.work], self.size, scratch)


@dataclass(frozen=True)
class Job:
    settings: Settings
    # The part's own, inside the run's scratch folder.
    folder: Path
    record: Record

    @property
    def size(self) -> Size:
        return SIZES[self.settings.size]

    @property
    def store(self) -> Store:
        return self.settings.store(self.folder.parent)

    def log_file(self, title: str) -> Path:
        """A file that is added to the run's log when the part ends, however it does."""
        return self.folder / f"{time.monotonic_ns():020} {re.sub(r'[^a-zA-Z0-9_,. -]', '', title)}.log"


def main() -> None:
    """Imports the part's libraries while earlier parts run, and begins when the settings come on standard input."""
    module, function, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    record = Record(folder / FIGURES)
    with record.attempt("the part"):
        run = getattr(importlib.import_module(module), function)
        # The file tells the runner that this process has gone quiet.
        record.save()
        if line := sys.stdin.readline():
            record.begin()
            run(Job(Settings(**json.loads(line)), folder, record))
    sys.stdout.flush()
    # An orderly exit spends seconds on unloading PyTorch.
    os._exit(0)


if __name__ == "__main__":
    main()
