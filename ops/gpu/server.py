"""Starts `baton serve` on loopback with its own stages, talks to it, and stops it."""

import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from job import Job
from processes import POLL_S, end_with_children

Body = dict[str, Any]
# A switch has the value None.
Flags = dict[str, str | int | None]

HOST = "127.0.0.1"
GREEDY = {"temperature": 0, "ignore_eos": True, "skip_special_tokens": False}


def sharing(job: Job, sequences: int) -> Flags:
    """For a server that shares the card. It takes little memory, and a slow neighbour is not taken for a lost stage."""
    context = job.size.context
    return {
        "--max-model-len": context,
        "--kv-cache-tokens": context,
        "--max-num-seqs": sequences,
        "--stage-timeout": 30,
    }


def peak_megabytes(pid: int) -> float | None:
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) * 1024 / 1e6 if peak else None


class Server:
    """Nothing here has a timeout of its own, since the part has one."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process, self.log = process, log
        start = time.monotonic()
        self.port = int(self._logged(r"listening on http://[\d.]+:(\d+)\D")[1])
        self._logged(r"ready: layers")
        self.load_seconds = time.monotonic() - start

    def _logged(self, pattern: str) -> re.Match[str]:
        while not (found := re.search(pattern, self.log.read_text(errors="replace"))):
            if self.process.poll() is not None:
                text = self.log.read_text(errors="replace")
                reason = re.search(r"^error: (.*)", text, re.M | re.S)
                raise RuntimeError(f"the server ended as it started: {reason[1] if reason else text[-400:]}")
            time.sleep(POLL_S)
        return found

    def _call(self, path: str, body: Body | None, headers: dict[str, str]) -> bytes:
        with contextlib.closing(HTTPConnection(HOST, self.port)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, {"content-type": "application/json", **headers})
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"{method} {path[1:]} gave {reply.status}: {reply.read().decode()}")
            return reply.read()

    def post(self, path: str, body: Body, trace: str | None = None) -> Any:
        return json.loads(self._call(path, body, {"x-trace-level": trace} if trace else {}))

    def complete(self, body: Body, trace: str | None = None) -> Any:
        return self.post("/v1/completions", GREEDY | body, trace)

    def stages(self) -> list[dict[str, Any]]:
        return list(json.loads(self._call("/cluster", None, {}))["stages"])

    def metric(self, name: str) -> float:
        """The sum over its labels."""
        series = re.findall(rf"^baton_{name}(?:{{.*}})? (\S+)$", self._call("/metrics", None, {}).decode(), re.M)
        return sum(map(float, series))


@contextmanager
def serving(
    job: Job, title: str, model: Path, flags: Flags, more: Sequence[str] = (), variables: dict[str, str] | None = None
) -> Iterator[Server]:
    command = [job.settings.baton, "serve", str(model), "--port", "0", "--device", job.settings.device]
    command += [str(word) for pair in flags.items() for word in pair if word is not None] + list(more)
    if job.settings.is_tiny:
        command += ["--threads", "1"]
    log = job.log_file(title)
    environment = os.environ | {"RUST_LOG": os.environ.get("RUST_LOG", "info")} | (variables or {})
    with log.open("w") as file:
        print(*(f"{name}={value}" for name, value in (variables or {}).items()), *command, file=file, flush=True)
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment)
    try:
        server = Server(process, log)
        job.record.say(f"{title}: ready in {server.load_seconds:.1f} s")
        yield server
    finally:
        end_with_children(process)
