"""Measures what one careless client costs the others, on servers that it starts on loopback.

python3 ops/benchmark/neighbours.py --baton target/release/baton [CASE ...]
"""

import argparse
import itertools
import json
import resource
import socket
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from servers import HERE, SMALL, Server, peak_megabytes

TEXT = "/v1/completions"
SHORT = {"prompt": "The capital of France is", "max_tokens": 4, "ignore_eos": True}
LONG = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True}
DESCRIPTORS = 1024
GIVE_UP_S = 90

# What was done, the figure, and its limit.
Rows = Iterator[tuple[str, str, str]]


@contextmanager
def serving(baton: Path, *flags: str) -> Iterator[Server]:
    with ExitStack() as stack:
        server, model = Server(stack), f"HuggingFaceTB/SmolLM2-{SMALL.size}-Instruct"
        limited = ["sh", "-c", f'ulimit -n {DESCRIPTORS} && exec "$0" "$@"', baton]
        server.spawn(*limited, "serve", model, "--port", server.port, "--device", "cpu", "--threads", 1, *flags)
        server.wait_until_ready()
        yield server


def post(server: Server, path: str, body: object, key: str = "") -> int:
    """The status, or 0 if there was no reply."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(
            urllib.request.Request(server.url + path, data, {"x-api-key": key}), None, GIVE_UP_S
        ) as reply:
            reply.read()
            return int(reply.status)
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return 0


def unread(server: Server, body: object, key: str = "") -> None:
    client, data = connect(server), json.dumps(body)
    head = f"POST {TEXT} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {key}\r\ncontent-length: {len(data)}"
    client.sendall(f"{head}\r\n\r\n{data}".encode())


def connect(server: Server) -> socket.socket:
    client = server.stack.enter_context(socket.socket())
    client.settimeout(1)
    with suppress(TimeoutError):
        client.connect(("127.0.0.1", server.port))
    return client


def wait_for_service(server: Server, key: str = "") -> str:
    """How long a short request takes to be answered, if it is sent again after each refusal."""
    start = time.monotonic()
    while post(server, TEXT, SHORT, key) != 200:
        if time.monotonic() - start > GIVE_UP_S:
            return f"over {GIVE_UP_S} s"
        time.sleep(1)
    return f"{time.monotonic() - start:.2f} s"


def longest_pause(server: Server, disturb: Callable[[], object]) -> str:
    """Between the tokens of another stream."""
    times, done = list[float](), threading.Event()

    def read() -> None:
        with urllib.request.urlopen(server.url + TEXT, json.dumps(LONG | {"logprobs": 0}).encode(), 600) as reply:
            for line in reply:
                if b'"token_logprobs":[-' in line:
                    times.append(time.monotonic())
                    if done.is_set():
                        return

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        time.sleep(2)
        disturb()
        done.set()
        reading.result()
    return f"{max(later - earlier for earlier, later in itertools.pairwise(times)):.2f} s"


def bodies(baton: Path) -> Rows:
    def peak(item: str, count: int) -> str:
        start = json.dumps(SHORT | {"max_tokens": 64}).removesuffix("}")
        body = f'{start}, "metadata": [{",".join([item] * count)}]}}'.encode().ljust(4_000_000)
        with serving(baton) as server, ThreadPoolExecutor(10) as pool:
            statuses = list(pool.map(lambda _: post(server, TEXT, body), range(10)))
            outcomes = ", ".join(f"{statuses.count(status)} × {status}" for status in sorted(set(statuses)))
            return f"{peak_megabytes(server.processes[0].pid):.0f} MB ({outcomes})"

    yield "Ten bodies of 4 MB with 2 million numbers: the coordinator's peak", peak("0", 1_999_000), "400 MB"
    yield "The same with as many numbers as are allowed", peak("0", 1_048_000), "400 MB"
    yield "The same with as many objects as are allowed", peak('{"a":{"a":{}}}', 43_600), "400 MB"


def grammar(baton: Path) -> Rows:
    ambiguous = {
        "prompt": "Hi",
        "grammar": "start: e\ne: e e | /./",
        "max_tokens": 500,
        "min_tokens": 500,
        "timeout": 40,
    }
    with serving(baton) as server:
        pause = longest_pause(server, lambda: post(server, TEXT, ambiguous))
    yield "An ambiguous grammar: another stream's longest pause", pause, "1 s"


def tokenize(baton: Path) -> Rows:
    body = {"prompt": "The harbour was quiet at dawn. " * 129_000, "return_token_strs": True}
    with serving(baton) as server, ThreadPoolExecutor(3) as pool:
        pause = longest_pause(server, lambda: post(server, "/tokenize", body))
        yield "A `/tokenize` of 4 MB: another stream's longest pause", pause, "1 s"
        for _ in range(3):
            pool.submit(post, server, "/tokenize", body)
        time.sleep(1)
        yield "Three of those: a short request's time", wait_for_service(server), "1 s"
        pool.shutdown()
        yield "The coordinator's peak after them", f"{peak_megabytes(server.processes[0].pid):.0f} MB", ""


def prompt(baton: Path) -> Rows:
    with serving(baton) as server, ThreadPoolExecutor(1) as pool:
        for case, delay in enumerate([0.5, 4]):
            tokens = [1000 + case + index % 997 for index in range(3000)]
            long = pool.submit(post, server, TEXT, {"prompt": tokens, "max_tokens": 1})
            time.sleep(delay)
            yield (
                f"A prompt of 3,000 tokens: the time of a short request {delay} s later",
                wait_for_service(server),
                "4 s",
            )
            long.result()
        start = time.monotonic()
        post(server, TEXT, {"prompt": [2000 + index % 997 for index in range(3000)], "max_tokens": 1})
        yield "That prompt's own time, alone", f"{time.monotonic() - start:.1f} s", ""


def streams(baton: Path) -> Rows:
    with serving(baton) as server:
        for _ in range(9):
            unread(server, LONG | {"n": 256})
        time.sleep(5)
        yield "Nine streams of `n: 256` that are never read: a short request's time", wait_for_service(server), "60 s"


def connections(baton: Path) -> Rows:
    with serving(baton) as server:
        for _ in range(1050):
            connect(server)
        yield "1,050 idle connections with 1,024 descriptors: a short request's time", wait_for_service(server), "30 s"


def flood(baton: Path) -> Rows:
    with serving(baton, "--api-key", "first,second", "--max-num-seqs", "16") as server:
        for _ in range(600):
            unread(server, LONG | {"n": 4, "max_tokens": 200}, "first")
        time.sleep(5)
        yield (
            "One key fills the queue, with 16 sequences: another key's short request",
            wait_for_service(server, "second"),
            "",
        )


CASES = {case.__name__: case for case in [bodies, grammar, tokenize, prompt, streams, connections, flood]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baton", type=Path, default=HERE.parents[1] / "target/release/baton")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    print("| Disturbance | Measured | Limit |\n| --- | --- | --- |")
    for name in arguments.cases or CASES:
        for row in CASES[name](arguments.baton.resolve()):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
