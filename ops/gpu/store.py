"""Where checkpoints lie: each in the first of the work folders that has room for it."""

import contextlib
import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The files that decide what a checkpoint holds.
SOURCES = ["publish.py", "shapes.py", "vocabulary.py", "weights.py"]
SPARE_BYTES = 32 << 20


@dataclass(frozen=True)
class Store:
    work: list[Path]
    size: str
    locks: Path

    def _places(self, name: str) -> list[Path]:
        return [folder / f"baton-accept-{self.size}-{name}" for folder in self.work]

    def lock_file(self, name: str) -> Path:
        return self.locks / f"{name}.lock"

    @staticmethod
    def stamp(*makers: str) -> str:
        """Differs whenever the weights would, so that a kept checkpoint never disagrees with the reference."""
        sources = b"".join((HERE / name).read_bytes() for name in SOURCES)
        return hashlib.sha256(sources + repr(makers).encode()).hexdigest()

    @staticmethod
    def seal(folder: Path, stamp: str) -> None:
        (folder / "stamp").write_text(stamp)

    def find(self, name: str, stamp: str) -> Path | None:
        for folder in self._places(name):
            with contextlib.suppress(FileNotFoundError):
                if (folder / "stamp").read_text() == stamp:
                    return folder
        return None

    def create(self, name: str, size: int, may_evict: Sequence[str] = ()) -> Path:
        self.delete(name)
        for folder in self._places(name):
            folder.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(folder.parent).free > 1.01 * size + SPARE_BYTES:
                folder.mkdir()
                return folder
        if may_evict:
            self.delete(may_evict[0])
            return self.create(name, size, may_evict[1:])
        free = " and ".join(f"{shutil.disk_usage(folder).free / 1e9:.1f}" for folder in self.work)
        raise OSError(
            f"the checkpoint {name} takes {size / 1e9:.1f} GB, and the work folders have {free} GB free; "
            "name a larger one, such as a tmpfs, with --work"
        )

    def delete(self, name: str) -> None:
        for folder in self._places(name):
            shutil.rmtree(folder, ignore_errors=True)
