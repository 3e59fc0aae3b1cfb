"""Many streamed replies on one thread. It only notes bytes and their times, and parses them afterwards."""

import json
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from server import GREEDY, HOST, Body, Server

EVENT = b"data: {"


@dataclass
class Stream:
    reads: list[tuple[float, bytes]] = field(default_factory=list)
    # About how many events have come; one that is cut between two reads may be missed.
    count: int = 0
    has_ended: bool = False

    def events(self) -> list[tuple[float, Any]]:
        """Each whole event, with the time at which it was read."""
        events, rest = [], b""
        for at, data in self.reads:
            *lines, rest = (rest + data).split(b"\n")
            events += [(at, json.loads(line[len(EVENT) - 1 :])) for line in lines if line.startswith(EVENT)]
        if not events or "error" in events[-1][1]:
            raise RuntimeError(f"a stream failed: {b''.join(data for _, data in self.reads)[-400:]!r}")
        return events


@dataclass
class Streams:
    selector: selectors.BaseSelector
    each: list[Stream]

    def read_until(self, is_enough: Callable[[Stream], bool]) -> None:
        """Reads all streams until each has had enough or has ended."""
        short = {id(stream) for stream in self.each if not (stream.has_ended or is_enough(stream))}
        while short:
            for key, _ in self.selector.select():
                connection, stream = key.data
                if data := connection.recv(1 << 16):
                    stream.reads.append((time.perf_counter(), data))
                    stream.count += data.count(EVENT)
                else:
                    stream.has_ended = True
                    self.selector.unregister(connection)
                if stream.has_ended or is_enough(stream):
                    short.discard(id(stream))


@contextmanager
def streaming(server: Server, bodies: list[Body], path: str = "/v1/completions") -> Iterator[Streams]:
    """Sends greedy requests together. Leaving cancels those that haven't ended."""
    options = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    payloads = [json.dumps(GREEDY | body | options).encode() for body in bodies]
    with ExitStack() as stack:
        streams = Streams(stack.enter_context(selectors.DefaultSelector()), [Stream() for _ in bodies])
        for stream, payload in zip(streams.each, payloads, strict=True):
            connection = stack.enter_context(socket.create_connection((HOST, server.port)))
            # HTTP/1.0 has no chunks, so what follows the headers is the events themselves.
            head = f"POST {path} HTTP/1.0\r\ncontent-type: application/json\r\ncontent-length: {len(payload)}\r\n\r\n"
            connection.sendall(head.encode() + payload)
            streams.selector.register(connection, selectors.EVENT_READ, (connection, stream))
        yield streams
