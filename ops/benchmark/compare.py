"""Runs the benchmark's rows against Baton and its peers in turn, and prints medians and ratios as Markdown.

    python3 ops/benchmark/compare.py LLAMA_CPP_BINARIES IK_LLAMA_BINARIES GGUF_FOLDER [--rows A1 B2 M]

docs/performance.md says how to prepare the three folders. Nothing else should be running. Linux only.
"""

import argparse
import json
import mmap
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from statistics import median

import ik_llama
from ik_llama import IkLlama
from servers import HERE, LARGE, MIXTURE, SMALL, Programs, Server, Setup, peak_megabytes, running

Report = dict[str, float]

ANSWER_TOKENS = 64
# The ratios to aim for on one host: over ik_llama.cpp, and for row A1 to the rate of a scan of memory.
IK_TARGET, MEMORY_TARGET = 1.1, 0.85


@dataclass(frozen=True)
class Work:
    name: str
    figure: str
    flags: tuple[object, ...] = ()


DECODE = Work("decode", "decode_tokens_per_s")
PREFILL = Work("prefill", "prefill_tokens_per_s", ("--prompt-tokens", 512, "--max-tokens", 1))
STREAMS = Work("8 streams", "throughput_tokens_per_s", ("--streams", 8))
LONG = Work("decode after 4,096 tokens", DECODE.figure, ("--prompt-tokens", 4096))
LONG_PREFILL = Work("prefill of 4,096 tokens", PREFILL.figure, LONG.flags)
CHAT = Work("chat prompts", DECODE.figure, ("--prompts", HERE / "chat-prompts.json"))
COPY = Work("copy prompts", DECODE.figure, ("--prompts", HERE / "copy-prompts.json"))
CHAT_STREAMS = Work("chat prompts, 8 streams", STREAMS.figure, (*CHAT.flags, "--streams", 8))
CHAT_CROWD = Work("chat prompts, 64 streams", STREAMS.figure, (*CHAT.flags, "--streams", 64))
READING = Work(
    "8 streams, 512 tokens in and 8 out", STREAMS.figure, ("--streams", 8, "--prompt-tokens", 512, "--max-tokens", 8)
)
CROWD = Work("256 clients", STREAMS.figure, ("--streams", 256, "--max-tokens", 16))


@dataclass(frozen=True)
class Row:
    name: str
    setup: Setup
    work: Work
    # The ratio to aim for: over the peer, or over Baton without the mirrors, replicas or speculation that are on trial.
    target: float
    # Other set-ups of Baton to compare with: each one's description, itself, and the ratio to aim for.
    also: tuple[tuple[str, Setup, float], ...] = ()

    def rivals(self) -> list[tuple[str, Setup, float]]:
        """Of several with one description, the fastest counts."""
        if self.name == "F3":
            first = ("Baton, no mirrors", replace(self.setup, mirror=False), self.target)
        elif self.setup.replicas > 1:
            one = replace(self.setup, hosts=self.setup.hosts // self.setup.replicas, replicas=1)
            first = ("Baton, 1 replica", one, self.target)
        elif self.setup.speculate == "off":
            layouts = (False, True) if self.setup.hosts > 1 else (False,)
            peers = [replace(self.setup, peer=True, all_remote=all_remote) for all_remote in layouts]
            return [*(("llama.cpp", peer, self.target) for peer in peers), *self.also]
        else:
            first = ("Baton, no speculation", replace(self.setup, speculate="off", draft=None), self.target)
        return [first, *self.also]

    def meets_ik_llama(self) -> bool:
        return self.setup.hosts == 1


ONE, TWO, FAR = Setup(threads=2), Setup(hosts=2), Setup(hosts=2, delay_ms=10)
FOUR = Setup(hosts=4, delay_ms=10)
Q4 = replace(ONE, model=LARGE, weights="q4_k_m")
EXPERTS = replace(ONE, model=MIXTURE)
DRAFTED = replace(FOUR, model=LARGE, speculate="auto", draft=SMALL)
DRAFTED_RIVALS = (
    ("Baton, 1 host (S5)", Setup(model=LARGE), 1.4),
    ("The same, drafted", replace(DRAFTED, hosts=1, delay_ms=0), 0),
    ("llama.cpp, 4 hosts, drafted", replace(DRAFTED, peer=True), 0),
)
ROWS = [
    Row("A1", ONE, DECODE, 1.5),
    Row("A2", ONE, PREFILL, 2.2),
    Row("A3", ONE, STREAMS, 2.5),
    Row("A4", replace(ONE, model=LARGE), DECODE, 1.5),
    Row("A5", replace(ONE, weights="bf16"), DECODE, 1.3),
    Row("A6", ONE, LONG, 2),
    Row("A7", ONE, LONG_PREFILL, 2.2),
    Row("Q1", Q4, DECODE, 1.3),
    Row("Q2", Q4, PREFILL, 1.5),
    Row("E1", EXPERTS, DECODE, 1.3),
    Row("E2", EXPERTS, PREFILL, 1.3),
    Row("E3", EXPERTS, STREAMS, 1.3),
    Row("B1", TWO, DECODE, 1.8, (("Baton, 1 host", Setup(), 0.95),)),
    Row("B2", TWO, PREFILL, 2.2),
    Row("B3", TWO, STREAMS, 4),
    Row("C1", FAR, DECODE, 1.55),
    Row("C2", FAR, STREAMS, 4.5),
    Row("C3", FOUR, DECODE, 1.75),
    Row("C4", FAR, PREFILL, 3, (("Baton, no delay", TWO, 0.9),)),
    Row("F3", TWO, PREFILL, 0.95),
    Row("F3", TWO, STREAMS, 0.95),
    Row("R1", replace(TWO, replicas=2), READING, 1.7, (("One pipeline of both hosts", TWO, 0),)),
    Row("S1", replace(FOUR, model=SMALL, speculate="auto"), CHAT, 2),
    Row("S2", replace(FOUR, model=SMALL, speculate="auto"), COPY, 3),
    Row("S3", replace(TWO, model=SMALL, speculate="auto"), CHAT, 0.97),
    Row("S3", replace(TWO, model=SMALL, speculate="auto"), CHAT_STREAMS, 0.97),
    Row("S3", replace(TWO, model=SMALL, speculate="auto"), CHAT_CROWD, 0.97),
    Row("S4", DRAFTED, CHAT, 2, DRAFTED_RIVALS),
]


def bench(programs: Programs, server: Server, work: Work, seed: int) -> Report:
    command = [programs.baton, "bench", server.url, "--json", "--rounds", 1, "--seed", seed, *work.flags]
    report: Report = json.loads(subprocess.check_output([str(word) for word in command]))
    return report


def describe(setup: Setup) -> str:
    parts = [setup.model.size, setup.weights, f"{setup.hosts} hosts" if setup.hosts > 1 else f"{setup.threads} threads"]
    parts += [f"{setup.replicas} replicas"] * (setup.replicas > 1)
    parts += [f"{setup.delay_ms} ms links"] * bool(setup.delay_ms) + [setup.speculate] * (setup.speculate != "off")
    return ", ".join(parts) + (f", drafted by the {setup.draft.size}" if setup.draft else "")


def warm_up(programs: Programs, server: Server) -> None:
    bench(programs, server, replace(DECODE, flags=("--streams", 8, "--max-tokens", 4)), 0)


def ik_rate(programs: Programs, peer: IkLlama, work: Work, seed: int, prompt_tokens: int) -> float:
    if work.figure == PREFILL.figure:
        return peer.prefill(prompt_tokens)
    if work.figure == DECODE.figure:
        return peer.decode(prompt_tokens, ANSWER_TOKENS)
    with ExitStack() as stack:
        server = peer.serve(stack)
        warm_up(programs, server)
        return bench(programs, server, work, seed)[work.figure]


def run_rows(programs: Programs, ik_binaries: Path, rows: list[Row], rounds: int) -> None:
    """For rows that read other figures off the same requests.

    The programs take turns within each round, on the same prompts, so that a slow spell hits them all.
    """
    first = rows[0]
    setups = [first.setup, *(setup for _, setup, _ in first.rivals())]
    reports: list[list[Report]] = [[] for _ in setups]
    file = programs.gguf / first.setup.gguf_name()
    iks = [IkLlama(ik_binaries, file, first.setup.threads, repacks) for repacks in (False, True)]
    ik_rates: dict[tuple[Row, IkLlama], list[float]] = {
        (row, ik): [] for row in rows if row.meets_ik_llama() for ik in iks
    }
    bandwidths = []
    with ExitStack() as stack:
        servers = [stack.enter_context(running(programs, setup)) for setup in setups]
        for server in servers:
            warm_up(programs, server)
        for seed in range(1, rounds + 1):
            for server, its_reports in zip(servers, reports, strict=True):
                its_reports.append(bench(programs, server, first.work, seed))
            for (row, ik), rates in ik_rates.items():
                rates.append(ik_rate(programs, ik, row.work, seed, round(reports[0][-1]["prompt_tokens"])))
            if first.name == "A1":
                bandwidths.append(memory_bandwidth(first.setup.threads))

    for row in rows:
        ours, *theirs = (median(report[row.work.figure] for report in each) for each in reports)
        # Each has a rival's description, its rate, its variant, and the ratio to aim for.
        lines = [
            (name, rate, ", all RPC" * setup.all_remote, target)
            for (name, setup, target), rate in zip(row.rivals(), theirs, strict=True)
        ]
        if row.meets_ik_llama():
            lines += [("ik_llama.cpp", median(ik_rates[row, ik]), " -rtr" * ik.repacks, IK_TARGET) for ik in iks]
        if bandwidths:
            limit = median(bandwidths) / row.setup.weight_bytes(0, row.setup.model.layers)
            lines.append((f"memory, at {median(bandwidths) / 1e9:.0f} GB/s", limit, "", MEMORY_TARGET))
        work = row.work.name
        if row.setup.speculate != "off":
            per_verification = median(report["tokens_per_verification"] for report in reports[0])
            work += f"; {per_verification:.2f} tokens per verification"
        lead = f"{row.name} | {describe(row.setup)} | {work} | {ours:.1f}"
        for _, variants in groupby(lines, lambda line: line[0]):
            name, rate, variant, target = max(variants)
            verdict = "" if ours / rate >= target else ", missed"
            print(
                f"| {lead} | {name}{variant} | {rate:.1f} | {ours / rate:.2f} | {target or ''}{verdict} |", flush=True
            )
            lead = " | | | "


def read_rate(start: float) -> float:
    """Bytes per second at which this process scans a buffer far larger than any cache, for a second from `start`."""
    with mmap.mmap(-1, 512 << 20, flags=mmap.MAP_PRIVATE) as buffer:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer[::4096] = b"\1" * (len(buffer) // 4096)
        time.sleep(max(0, start - time.monotonic()))
        begun, scans = time.monotonic(), 0
        while time.monotonic() < begun + 1:
            buffer.find(b"\2")
            scans += 1
        return scans * len(buffer) / (time.monotonic() - begun)


def memory_bandwidth(threads: int) -> float:
    with ProcessPoolExecutor(threads) as pool:
        return sum(pool.map(read_rate, [time.monotonic() + 1.5] * threads))


def run_memory(programs: Programs) -> None:
    """Peaks since each process started, with a KV cache small enough for the clients to fill."""
    print("\n| Set-up | Process | Peak resident MB | Limit |\n| --- | --- | --- | --- |")
    for setup in (TWO, replace(TWO, weights="bf16"), replace(ONE, model=LARGE), Q4):
        setup = replace(setup, kv_tokens=4096)
        with running(programs, setup) as server:
            bench(programs, server, CROWD, 1)
            limits = [("coordinator", server.processes[-1].pid, 200.0)]
            for stage in server.get("/cluster")["stages"]:
                first, end = stage["layers"]
                kv_bytes = setup.kv_tokens * (end - first) * setup.model.layer_kv_bytes
                limit = (1.15 * setup.weight_bytes(first, end) + kv_bytes + stage["mirror_bytes"]) / 1e6 + 100
                limits.append((f"layers {first}-{end - 1}", stage["pid"], limit))
            for name, pid, limit in limits:
                peak = peak_megabytes(pid)
                verdict = "" if peak <= limit else ", missed"
                print(f"| {describe(setup)} | {name} | {peak:.0f} | {limit:.0f}{verdict} |", flush=True)


def main() -> None:
    names = [*dict.fromkeys(row.name for row in ROWS), "M"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="llama.cpp's folder with llama-server and ggml-rpc-server")
    parser.add_argument("ik", type=Path, help="ik_llama.cpp's folder with llama-bench and llama-server")
    parser.add_argument("gguf", type=Path, help="the folder with the GGUF files")
    parser.add_argument("--baton", type=Path, default=HERE.parents[1] / "target/release/baton")
    parser.add_argument("--rows", nargs="+", choices=names, default=names, help="M is the memory check")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    programs = Programs(args.baton.resolve(), args.peer.resolve(), args.gguf.resolve())
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    rows = [row for row in ROWS if row.name in args.rows]
    needed = [programs.baton]
    for row in rows:
        if any(setup.peer for _, setup, _ in row.rivals()):
            needed += [programs.peer / "llama-server", programs.peer / "ggml-rpc-server"]
            models = filter(None, (row.setup.model, row.setup.draft))
            needed += [programs.gguf / replace(row.setup, model=model).gguf_name() for model in models]
        needed += [args.ik / program for program in ik_llama.PROGRAMS if row.meets_ik_llama()]
    for path in needed:
        if not path.exists():
            parser.error(f"{path} is missing; make it first")

    print("| Row | Set-up | Work | Baton, tokens/s | Against | Its tokens/s | Ratio | Target |\n" + "| --- " * 8 + "|")
    for _, alike in groupby(rows, lambda row: (row.setup, row.work.flags)):
        run_rows(programs, args.ik.resolve(), list(alike), args.rounds)
    if "M" in args.rows:
        run_memory(programs)


if __name__ == "__main__":
    main()
