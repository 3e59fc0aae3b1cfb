"""Finds the processes that the run has started, and ends them."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

POLL_S = 0.05
EXIT_LIMIT_S = 20


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    session: int


def eventually(holds: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_S)
    return True


def live_processes() -> Iterator[Process]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            # A process holds its part of the card until its last thread has ended, which may be after its first.
            if fields and (fields[0] != b"Z" or int(fields[17]) > 1):
                yield Process(int(pid), parent=int(fields[1]), session=int(fields[3]))


def end_all(is_ours: Callable[[Process], bool]) -> None:
    """Waits until they have gone, since the next server plans with the memory that is free."""

    def none_is_left() -> bool:
        left = list(filter(is_ours, live_processes()))
        for process in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        return not left

    eventually(none_is_left, EXIT_LIMIT_S)


def end_session(leader: subprocess.Popen[bytes]) -> None:
    """Ends all that descends from a process that began a session. A process group would leave out the stages."""
    end_all(lambda process: process.session == leader.pid)


def end_with_children(parent: subprocess.Popen[bytes]) -> None:
    children = {process.pid for process in live_processes() if process.parent == parent.pid}
    parent.kill()
    end_all(lambda process: process.pid in children and process.session == os.getsid(0))
    parent.wait()
