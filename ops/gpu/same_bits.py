"""The same tokens and log-probabilities, bit for bit, however a request is split, batched, drafted or interrupted."""

import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from answers import TOP, Scored, ask, difference, rescore, scores, streamed_scores
from job import Job
from processes import eventually
from publish import checkpoint_folder
from server import Flags, Server, serving, sharing
from shapes import VARIANTS, Checkpoint, Variant
from streams import streaming
from vocabulary import random_prompt

# With room to spare, since stages on one card divide what is free, and a small stage gets a small share.
SERVER_GB = 15
MOST_SERVERS = 5
BATCH_ANSWER = 10
HEARTBEAT_LIMIT_S = 10
HEARTBEATS_S = 1.0

Answers = dict[str, list[Scored]]


@dataclass(frozen=True)
class Change:
    """One way in which a server differs from the plain one."""

    name: str
    flags: Flags = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)


TWO_STAGES = Change("2 stages", {"--stages": 2})
THREE_STAGES = Change("3 stages", {"--stages": 3, "--stage-timeout": 8})
SPECULATION = Change("speculation")
NO_GRAPHS = Change("no graphs", variables={"BATON_CUDA_GRAPHS": "0"})


def chunks(tokens: int) -> Change:
    return Change(f"chunks of {tokens}", {"--max-num-batched-tokens": tokens})


# Starting a server costs more than asking it, so each tries several changes. If it differs, they are tried singly.
SETUPS = [[THREE_STAGES, chunks(512)], [TWO_STAGES, chunks(100)], [NO_GRAPHS, chunks(16)], [SPECULATION, chunks(300)]]


def first_difference(got: Answers, want: Answers) -> str | None:
    found = ((name, difference(answer, want[name])) for name, answer in got.items())
    return next((f"{name}: {differs}" for name, differs in found if differs), None)


@dataclass(frozen=True)
class Trial:
    job: Job
    variant: Variant
    folder: Path

    @property
    def checkpoint(self) -> Checkpoint:
        return self.job.size.checkpoints[self.variant.checkpoint]

    def prompt(self, length: int, seed: int = 0) -> list[int]:
        return random_prompt(self.checkpoint.vocab, length, seed)

    def verdict(self, what: str, differs: str | None) -> None:
        self.job.record.put(f"{self.variant.name}/{what}", "differs" if differs else "same")
        self.check(differs is None, f"{what}: {differs}")

    def check(self, holds: bool, failure: str) -> None:
        self.job.record.check(holds, f"{self.variant.name}, {failure}")

    @contextmanager
    def serve(self, changes: list[Change]) -> Iterator[Server]:
        flags = sharing(self.job, sequences=max(self.job.size.batches))
        flags |= {
            "--no-prefix-cache": None,
            "--stages": 1,
            "--quantization": self.variant.quantization,
            "--speculate": "off",
        }
        variables: dict[str, str] = {}
        for change in changes:
            flags |= change.flags
            variables |= change.variables
        if SPECULATION in changes:
            flags["--speculate"] = "mtp" if self.checkpoint.has_mtp_head else "ngram"
        title = ", ".join([self.variant.name, *(change.name for change in changes)])
        with serving(self.job, title, self.folder, flags, variables=variables) as server:
            count, wanted = len(server.stages()), flags["--stages"]
            self.check(count == wanted, f"{count} stages serve instead of {wanted}")
            yield server

    def batch(self, server: Server, seeds: range, is_recorded: bool = False) -> Answers:
        """One request's prompts all reach the scheduler at once, so they decode together."""
        prompts = [self.prompt(3 + seed % 5, seed) for seed in seeds]
        reply = server.complete({"prompt": prompts, "max_tokens": BATCH_ANSWER, "logprobs": TOP}, trace="step")
        if is_recorded:
            mean = len(seeds) * BATCH_ANSWER / reply["trace"]["steps"]
            self.job.record.put(f"{self.variant.name}/streams per step/of {len(seeds)}", round(mean))
        return {f"stream {seeds[choice['index']]}": scores(choice) for choice in reply["choices"]}

    def answers(self, server: Server) -> Answers:
        size = self.job.size
        # Among three tokens an answer soon repeats itself, so that n-gram drafts are both right and wrong.
        few_tokens = {str(token): 100 for token in self.prompt(3)}
        return {
            "long prompt": ask(server, self.prompt(size.chunked_prompt), size.answer, echo=True),
            "sampled": ask(server, self.prompt(9), size.answer, temperature=0.9, top_p=0.9, top_k=40, seed=1),
            "repetitive": ask(server, self.prompt(9), 2 * size.answer, logit_bias=few_tokens, temperature=5, seed=1),
            **self.batch(server, range(max(size.batches))),
        }

    def plain(self) -> Answers:
        """The answers of one stage with no drafts, which is also asked for them in other ways."""
        size = self.job.size
        with self.serve([]) as server:
            want = self.answers(server)
            got = [self.batch(server, range(count), is_recorded=True) for count in size.batches]
            got += [self.batch(server, range(seed, seed + 1)) for seed in (0, max(size.batches) - 1)]
            differences = (first_difference(answers, want) for answers in got)
            self.verdict(f"batches of {', '.join(map(str, size.batches))} and 1", next(filter(None, differences), None))
            decoded = want["long prompt"][size.chunked_prompt :]
            scored = rescore(server, self.prompt(size.chunked_prompt), decoded)
            self.verdict("decode against prefill", difference(decoded, scored))
            if self.job.settings.is_gpu:
                is_reused = eventually(lambda: server.metric("stage_graph_reuses_total"), HEARTBEAT_LIMIT_S)
                self.check(is_reused, "no CUDA graph was reused")
            self.check(server.metric("failovers_total") == 0, "the plain server lost a stage")
            return want

    def check_effects(self, server: Server, changes: list[Change]) -> None:
        self.check(server.metric("failovers_total") == 0, "a server lost a stage")
        if SPECULATION in changes:
            drafts = int(server.metric("spec_decode_num_draft_tokens_total"))
            accepted = int(server.metric("spec_decode_num_accepted_tokens_total"))
            self.job.record.put(f"{self.variant.name}/drafts", {"accepted": accepted, "rejected": drafts - accepted})
            self.check(0 < accepted < drafts, f"{accepted} of {drafts} drafts were accepted")
        if NO_GRAPHS in changes and self.job.settings.is_gpu:
            # The counters come with a stage's heartbeats.
            time.sleep(HEARTBEATS_S)
            self.check(server.metric("stage_graph_captures_total") == 0, "graphs were captured although they were off")

    def kill_a_stage(self, server: Server) -> None:
        """Kills the middle stage under an answer that is too long to end first, and reads on well past that point."""
        prompt, before = self.prompt(self.job.size.short_prompt), server.metric("generation_tokens_total")
        victim, length = server.stages()[1]["pid"], self.job.size.context - len(prompt)
        with streaming(server, [{"prompt": prompt, "max_tokens": length, "logprobs": TOP}]) as streams:
            streams.read_until(lambda stream: stream.count >= 8)
            os.kill(victim, signal.SIGKILL)
            enough = server.metric("generation_tokens_total") - before + self.job.size.answer
            streams.read_until(lambda stream: stream.count >= enough)
        events = streams.each[0].events()
        got = streamed_scores(events)
        is_replaced = victim not in [stage["pid"] for stage in server.stages()]
        self.check(is_replaced and len(got) < length, "the stage was not replaced in mid-answer")
        self.verdict("killed stage", difference(got, ask(server, prompt, len(got))))

    def changed(self, changes: list[Change], plain: Future[Answers]) -> None:
        name = ", ".join(change.name for change in changes)
        with self.job.record.attempt(f"{self.variant.name}, {name}"):
            with self.serve(changes) as server:
                got = self.answers(server)
                self.check_effects(server, changes)
                if THREE_STAGES in changes:
                    self.kill_a_stage(server)
            differs = first_difference(got, plain.result())
            self.verdict(name, differs)
            for change in changes if differs else []:
                with self.serve([change]) as server:
                    self.verdict(change.name, first_difference(self.answers(server), plain.result()))


def run(job: Job) -> None:
    fitting = 3 if job.settings.is_tiny else int((job.settings.card_gb or 0) * 0.8 // SERVER_GB)
    with ThreadPoolExecutor(max(1, min(fitting, MOST_SERVERS))) as pool:
        for variant in VARIANTS:
            if variant.name in job.settings.models:
                with job.record.attempt(variant.name):
                    trial = Trial(job, variant, checkpoint_folder(job, variant.checkpoint))
                    # The pool begins its tasks in order, so those that wait for this one can't keep it from running.
                    plain = pool.submit(trial.plain)
                    for changes in SETUPS:
                        pool.submit(trial.changed, changes, plain)
