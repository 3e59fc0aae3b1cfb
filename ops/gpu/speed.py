"""Times the speed rows through HTTP, at the client, against the card's ceilings."""

import statistics
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ceilings import Ceilings, measure_ceilings
from job import Job
from processes import eventually
from publish import checkpoint_folder
from rows import DECODE_PROMPT, ROUNDS, ROWS, Row, Setup, prefill_flops, step_bytes
from server import Body, Flags, Server, peak_megabytes, serving
from streams import Stream, streaming
from vocabulary import random_prompt

# A graph is captured at the third sight of a step's shape, and a prompt shows each shape only once.
PREFILL_WARM_UPS = 3
# The client hangs up long before this.
ENDLESS = 4000
TRACED_TOKENS = 16
SLOWEST_KERNELS = 6
IDLE_LIMIT_S = 30


@dataclass(frozen=True)
class Round:
    tokens_per_second: float
    # The mean of what all streams together had in the KV cache.
    cached_tokens: float = 0.0


def bodies(job: Job, row: Row) -> list[Body]:
    vocab, length = job.size.checkpoints[row.setup.checkpoint].vocab, row.prompt_length(job.size)
    prompts = [random_prompt(vocab, length, seed) for seed in range(row.streams(job.size))]
    return [{"prompt": prompt, "max_tokens": 1 if row.work == "prefill" else ENDLESS} for prompt in prompts]


def wait_until_idle(server: Server) -> None:
    if not eventually(lambda: server.metric("num_requests_running") == 0, IDLE_LIMIT_S):
        raise RuntimeError("requests went on after their clients had hung up")


def time_prefill(server: Server, body: Body) -> Round:
    start = time.perf_counter()
    server.complete(body)
    return Round(len(body["prompt"]) / (time.perf_counter() - start))


def time_decoding(server: Server, requests: list[Body], tokens: int) -> Round:
    """Counts only the time after the last stream's first token, when all of them decode."""
    with streaming(server, requests) as streams:
        streams.read_until(lambda stream: stream.count >= 2)
        start = time.perf_counter()
        marks = {id(stream): (stream.count, len(stream.reads)) for stream in streams.each}

        def is_enough(stream: Stream) -> bool:
            count, reads = marks[id(stream)]
            return stream.count > count + tokens and len(stream.reads) >= reads + 2

        streams.read_until(is_enough)
    wait_until_idle(server)
    rate = cached = 0.0
    for stream in streams.each:
        # Of the events that were read together, this keeps the last.
        totals = {at: event["usage"]["total_tokens"] for at, event in stream.events() if at > start}
        if len(totals) < 2:
            raise RuntimeError("a stream ended before all of them had begun")
        first, last = min(totals), max(totals)
        rate += (totals[last] - totals[first]) / (last - first)
        cached += (totals[last] + totals[first]) / 2
    return Round(rate, cached)


def slowest_kernels(job: Job, server: Server, row: Row) -> dict[str, Any]:
    """A trace waits for the card after every kernel, so short kernels look longer than they are."""
    traced, *others = bodies(job, row)
    if row.work != "prefill":
        traced = {"prompt": traced["prompt"][: 1 if others else DECODE_PROMPT], "max_tokens": TRACED_TOKENS}
    # The traced request's steps hold the rows of the other streams too.
    with streaming(server, others) as streams:
        streams.read_until(lambda stream: stream.count >= 2)
        trace = server.complete(traced, trace="brick")["trace"]
    wait_until_idle(server)
    job.record.say(f"{row.name}, all kernels in {trace['steps']} steps: {trace['kernels']}")
    calls: Counter[str] = Counter()
    ms: Counter[str] = Counter()
    for kernel in trace["kernels"]:
        calls[kernel["kernel"]] += kernel["calls"]
        ms[kernel["kernel"]] += kernel["ms"]
    slowest = ms.most_common(SLOWEST_KERNELS)
    return {name: {"share": total / ms.total(), "us_per_call": 1e3 * total / calls[name]} for name, total in slowest}


def streams_per_step(server: Server, requests: list[Body]) -> float:
    """The scheduler may spread streams over several steps, each of which reads all of the weights."""
    names, links = ("generation_tokens_total", "link_transit_seconds_count"), len(server.stages()) + 1
    with streaming(server, requests) as streams:
        streams.read_until(lambda stream: stream.count >= 2)
        before, enough = list(map(server.metric, names)), 2 * TRACED_TOKENS * len(requests)
        eventually(lambda: server.metric(names[0]) > before[0] + enough, IDLE_LIMIT_S)
        tokens, crossings = (server.metric(name) - count for name, count in zip(names, before, strict=True))
    wait_until_idle(server)
    return tokens * links / max(crossings, 1)


def time_row(job: Job, server: Server, row: Row) -> list[Round]:
    requests = bodies(job, row)
    if row.work == "prefill":
        return [time_prefill(server, requests[0]) for _ in range(PREFILL_WARM_UPS + ROUNDS)][-ROUNDS:]
    return [time_decoding(server, requests, job.size.timed_tokens) for _ in range(1 + ROUNDS)][-ROUNDS:]


def share_of_ceiling(job: Job, row: Row, median: Round, ceilings: Ceilings) -> tuple[str, float]:
    checkpoint, tokens = job.size.checkpoints[row.setup.checkpoint], job.size.long_prompt
    if row.work == "prefill":
        return "product", prefill_flops(checkpoint, tokens) * median.tokens_per_second / tokens / ceilings.flops
    steps_per_second = median.tokens_per_second / row.streams(job.size)
    read = step_bytes(checkpoint, row.setup.quantization, median.cached_tokens)
    return "bandwidth", read * steps_per_second / ceilings.bytes_per_second


def run_setup(job: Job, setup: Setup, rows: list[Row], ceilings: Ceilings, rates: dict[str, float]) -> None:
    """Adds the rows' tokens per second to `rates`."""
    record, names = job.record, " ".join(row.name for row in rows)
    flags: Flags = {"--speculate": "off", "--no-prefix-cache": None}
    flags |= {"--quantization": setup.quantization, "--stages": setup.stages}
    if job.settings.is_tiny:
        flags["--stage-timeout"] = 30
    with serving(
        job, names, checkpoint_folder(job, setup.checkpoint, is_alone=True), flags, job.settings.serve_flags
    ) as server:
        stages = [stage["pid"] for stage in server.stages()]
        record.check(len(stages) == setup.stages, f"{names}: {len(stages)} stages serve instead of {setup.stages}")
        for row in rows:
            with record.attempt(row.name):
                rounds = time_row(job, server, row)
                each = [one.tokens_per_second for one in rounds]
                rates[row.name] = statistics.median_low(each)
                if row.against:
                    of, share = row.against, rates[row.name] / rates[row.against]
                else:
                    of, share = share_of_ceiling(job, row, rounds[each.index(rates[row.name])], ceilings)
                figures = {"work": row.description, "tokens_per_second": rates[row.name], "rounds": each}
                figures |= {"share": share, "of": of, "target": row.target, "met": share >= row.target}
                record.put(f"rows/{row.name}", figures)
        for row in rows:
            with record.attempt(f"the trace of {row.name}"):
                record.put(f"rows/{row.name}/slowest_kernels", slowest_kernels(job, server, row))
                if row.work == "streams":
                    record.put(f"rows/{row.name}/streams_per_step", streams_per_step(server, bodies(job, row)))
        record.check(server.metric("failovers_total") == 0, f"{names}: a stage was lost")
        memory = {"stage_peak_mb": list(map(peak_megabytes, stages))}
        record.put(f"servers/{names}", {"load_seconds": server.load_seconds, **memory})
        record.put(f"servers/{names}/coordinator_peak_mb", peak_megabytes(server.process.pid))


def run(job: Job) -> None:
    ceilings = measure_ceilings(job)
    rows = [row for row in ROWS if row.name in job.settings.rows]
    rates: dict[str, float] = {}
    for checkpoint in dict.fromkeys(row.setup.checkpoint for row in rows):
        for setup in dict.fromkeys(row.setup for row in rows if row.setup.checkpoint == checkpoint):
            chosen = [row for row in rows if row.setup == setup]
            with job.record.attempt(" ".join(row.name for row in chosen)):
                run_setup(job, setup, chosen, ceilings, rates)
        if not job.settings.keep:
            job.store.delete(checkpoint)
