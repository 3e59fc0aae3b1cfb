"""Starts Baton or llama.cpp on loopback in a given set-up, and stops what it started."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MTP_HEAD = HERE.parent / "heads/smollm2-135m-instruct.safetensors"
KV_TOKENS = 8192
START_TIMEOUT_S = 1800
# The peer is slower with 7.
PEER_DRAFTS = 3
# A port stays free until its server has started, so the system may offer it twice.
GIVEN_PORTS: set[int] = set()
# The last is the average in the 1.7B model's file.
BYTES_PER_WEIGHT = {"bf16": 2, "q8_0": 34 / 32, "q4_k_m": 0.6158}


@dataclass(frozen=True)
class Model:
    size: str
    layers: int
    layer_weights: int
    table_weights: int
    layer_kv_bytes: int
    repository: str = "HuggingFaceTB/SmolLM2-{size}-Instruct"

    def checkpoint(self) -> str:
        return self.repository.format(size=self.size)


SMALL = Model("135M", 30, 3_538_944, 28_311_552, 768)
MEDIUM = Model("360M", 32, 9_830_400, 47_185_920, 1280)
LARGE = Model("1.7B", 24, 67_108_864, 100_663_296, 8192)
MIXTURE = Model("Granite", 24, 53_510_144, 50_334_720, 2048, "ibm-granite/granite-3.1-1b-a400m-instruct")


@dataclass(frozen=True)
class Setup:
    hosts: int = 1
    replicas: int = 1
    mirror: bool = True
    threads: int = 1
    delay_ms: int = 0
    model: Model = MEDIUM
    weights: str = "q8_0"
    speculate: str = "off"
    draft: Model | None = None
    peer: bool = False
    # The peer has the first host's layers behind an RPC server too, which lets it overlap prefill across hosts.
    all_remote: bool = False
    kv_tokens: int = KV_TOKENS

    def weight_bytes(self, first: int, end: int) -> float:
        """These models tie their LM head to the embedding, which the first and the last stage each hold."""
        table = self.model.table_weights if first == 0 or end == self.model.layers else 0
        return ((end - first) * self.model.layer_weights + table) * BYTES_PER_WEIGHT[self.weights]

    def gguf_name(self) -> str:
        return f"{self.model.size}-{self.weights}.gguf"


@dataclass(frozen=True)
class Programs:
    baton: Path
    peer: Path
    gguf: Path


@dataclass
class Server:
    stack: ExitStack
    port: int = field(default_factory=lambda: free_port(socket.SOCK_STREAM))
    key: str = field(default_factory=secrets.token_hex)
    processes: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = self.stack.enter_context(tempfile.TemporaryFile())

    def spawn(self, *command: object) -> subprocess.Popen[bytes]:
        environment = {**os.environ, "BATON_CLUSTER_KEY": self.key}
        process = subprocess.Popen([str(word) for word in command], stdout=self.log, stderr=self.log, env=environment)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        self.processes.append(process)
        return process

    def behind_link(self, kind: socket.SocketKind, port: int, delay_ms: int) -> str:
        if delay_ms:
            target, port = port, free_port(kind)
            protocol = "udp" if kind == socket.SOCK_DGRAM else "tcp"
            self.spawn(sys.executable, HERE / "delay_relay.py", protocol, port, target, delay_ms)
        return f"127.0.0.1:{port}"

    def get(self, path: str) -> Any:
        with urllib.request.urlopen(self.url + path, timeout=10) as reply:
            return json.load(reply)

    def send(self, path: str, body: object, headers: dict[str, str] | None = None) -> bytes:
        headers = {"content-type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=600) as reply:
            return bytes(reply.read())

    def post(self, path: str, body: object) -> Any:
        return json.loads(self.send(path, body))

    def stream(self, path: str, body: dict[str, object], headers: dict[str, str] | None = None) -> list[Any]:
        lines = self.send(path, {**body, "stream": True}, headers).splitlines()
        events = [json.loads(line.removeprefix(b"data:")) for line in lines if line.startswith(b"data: {")]
        if "error" in events[-1]:
            sys.exit(f"a stream failed: {events[-1]}")
        return events

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while time.monotonic() < deadline and all(process.poll() is None for process in self.processes):
            try:
                self.get("/health")
            except OSError:
                time.sleep(0.2)
            else:
                return
        self.log.seek(0)
        sys.exit(f"a server did not start:\n{self.log.read()[-2000:].decode(errors='replace')}")


def peak_megabytes(pid: int) -> float:
    peak = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(peak[0]) * 1024 / 1e6


def free_port(kind: socket.SocketKind) -> int:
    with socket.socket(socket.AF_INET, kind) as probe:
        probe.bind(("127.0.0.1", 0))
        port = int(probe.getsockname()[1])
    if port in GIVEN_PORTS:
        return free_port(kind)
    GIVEN_PORTS.add(port)
    return port


def start_baton(server: Server, programs: Programs, setup: Setup) -> None:
    flags: list[object] = ["--port", server.port, "--speculate", setup.speculate, "--no-prefix-cache"]
    flags += ["--quantization", "q8_0" if setup.weights == "q8_0" else "none", "--kv-cache-tokens", setup.kv_tokens]
    flags += ["--replicas", setup.replicas] + ["--no-kv-mirror"] * (not setup.mirror)
    if setup.draft:
        flags += ["--draft-model", setup.draft.checkpoint(), "--draft-threads", 1]
    elif setup.speculate != "off":
        flags += ["--mtp-head", MTP_HEAD]
    for host in range(setup.hosts):
        port = free_port(socket.SOCK_DGRAM)
        server.spawn(
            programs.baton, "stage", "--listen", f"127.0.0.1:{port}", "--threads", setup.threads, "--device", "cpu"
        )
        # The coordinator shares the first host.
        flags += ["--stage", server.behind_link(socket.SOCK_DGRAM, port, setup.delay_ms if host else 0)]
    model = programs.gguf / setup.gguf_name() if setup.weights == "q4_k_m" else setup.model.checkpoint()
    server.spawn(programs.baton, "serve", model, *flags)


def start_peer(server: Server, programs: Programs, setup: Setup) -> None:
    flags: list[object] = ["--host", "127.0.0.1", "--port", server.port, "--threads", setup.threads]
    flags += ["--model", programs.gguf / setup.gguf_name()]
    flags += ["--parallel", 8, "--ctx-size", 8 * 4352, "--no-cache-prompt", "--cache-ram", 0, "--flash-attn", "on"]
    remotes = []
    for host in range(not setup.all_remote, setup.hosts):
        port = free_port(socket.SOCK_STREAM)
        worker = programs.peer / "ggml-rpc-server"
        server.spawn(worker, "--host", "127.0.0.1", "--port", port, "--threads", setup.threads)
        remotes.append(server.behind_link(socket.SOCK_STREAM, port, setup.delay_ms if host else 0))
    if remotes:
        time.sleep(1)  # llama-server gives up on a worker that isn't listening yet.
        remote_layers = setup.model.layers * len(remotes) // setup.hosts
        flags += ["--rpc", ",".join(remotes), "--n-gpu-layers", remote_layers + 1, "--fit", "off"]
        flags += ["--ubatch-size", 64] * setup.all_remote
    if setup.draft:
        flags += ["--model-draft", programs.gguf / replace(setup, model=setup.draft).gguf_name()]
        flags += ["--spec-type", "draft-simple", "--device-draft", "none", "--spec-draft-n-max", PEER_DRAFTS]
    flags += os.environ.get("PEER_FLAGS", "").split()
    server.spawn(programs.peer / "llama-server", *flags)


@contextmanager
def running(programs: Programs, setup: Setup) -> Iterator[Server]:
    with ExitStack() as stack:
        server = Server(stack)
        (start_peer if setup.peer else start_baton)(server, programs, setup)
        server.wait_until_ready()
        yield server
