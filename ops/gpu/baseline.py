"""The speed rows in transformers on PyTorch, with the same weights and no HTTP.

It has neither Q8_0 nor stages, so those rows are set against its one stream in BF16.
"""

import statistics
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from card import release_memory, seconds_each, torch_device
from job import Job
from reference import Routing, build_model
from rows import ROUNDS, ROWS, Row
from transformers import StaticCache
from vocabulary import random_prompt
from weights import Weights

EAGER_STEPS = 3
GRAPH_STEPS = 16
# For the steps of all ways of decoding. Attention reads the whole of a static cache, so it is no longer than that.
CACHE_ROOM = 2 * (1 + ROUNDS) * (EAGER_STEPS + GRAPH_STEPS) + 8


def median_seconds(device: torch.device, work: Callable[[], object], repeats: int) -> float:
    return statistics.median([seconds_each(device, work, repeats) for _ in range(1 + ROUNDS)][1:])


class Decoder:
    """Greedy steps over a static cache. All of their state is in tensors, so that a graph of one can be replayed."""

    def __init__(self, model: Any, prompts: torch.Tensor) -> None:
        self.model = model
        streams, length = prompts.shape
        slots = (length + CACHE_ROOM + 15) // 16 * 16
        self.cache = StaticCache(config=model.config, max_cache_len=slots)
        self.slots = torch.arange(slots, device=prompts.device)
        self.positions = torch.full((streams, 1), length, device=prompts.device)
        self.tokens = model(prompts, past_key_values=self.cache, logits_to_keep=1).logits.argmax(-1)

    def step(self) -> None:
        mask = (self.slots <= self.positions)[:, None, None]
        output = self.model(self.tokens, attention_mask=mask, position_ids=self.positions, past_key_values=self.cache)
        self.tokens.copy_(output.logits.argmax(-1))
        self.positions.add_(1)

    def captured(self) -> Any:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step()
            # A step that waits for the card fails here, rather than in a capture, which may leave CUDA unusable.
            torch.cuda.set_sync_debug_mode("error")
            try:
                self.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self.step()
        return graph


def decoding_rates(job: Job, model: Any, prompts: torch.Tensor, is_mixture: bool) -> Iterator[tuple[str, float]]:
    """Tokens per second for each setting that works."""
    decoder, device = Decoder(model, prompts), prompts.device
    for experts in ["grouped_mm", "batched_mm"] if is_mixture else [None]:
        if experts:
            model.set_experts_implementation(experts)
        setting = "sdpa, static cache" + (f", {experts} experts" if experts else "")
        yield setting, len(prompts) / median_seconds(device, decoder.step, EAGER_STEPS)
        if device.type == "cuda":
            try:
                seconds = median_seconds(device, decoder.captured().replay, GRAPH_STEPS)
            except RuntimeError:
                job.record.say(f"{setting} can't be replayed as a graph: {traceback.format_exc()}")
            else:
                yield f"{setting}, CUDA graph", len(prompts) / seconds


def prefill_rates(job: Job, model: Any, prompts: torch.Tensor, is_mixture: bool) -> Iterator[tuple[str, float]]:
    def prefill() -> None:
        model(prompts, logits_to_keep=1).logits.argmax(-1)

    if is_mixture:
        routing = Routing(model)
        prefill()
        job.record.put("routing_in_last_layer", routing.read())
    setting = "sdpa, grouped_mm experts" if is_mixture else "sdpa"
    yield setting, prompts.numel() / median_seconds(prompts.device, prefill, 1)


def time_model(job: Job, name: str, rows: list[Row]) -> None:
    checkpoint, device = job.size.checkpoints[name], torch_device(job)
    model = build_model(Weights(checkpoint, device), torch.bfloat16, "sdpa")
    # Prefill is first, since decoding changes the experts' setting.
    for work in ("prefill", "one stream", "streams"):
        if not (alike := [row for row in rows if row.work == work]):
            continue
        length, streams = alike[0].prompt_length(job.size), alike[0].streams(job.size)
        prompts = torch.tensor([random_prompt(checkpoint.vocab, length, seed) for seed in range(streams)])
        rates = prefill_rates if work == "prefill" else decoding_rates
        tried: dict[str, float] = {}
        with job.record.attempt(alike[0].name):
            for setting, rate in rates(job, model, prompts.to(device), "num_experts" in checkpoint.config):
                tried[setting] = rate
                best = max(tried, key=lambda setting: tried[setting])
                for row in alike:
                    job.record.put(f"rows/{row.name}", {"tokens_per_second": tried[best], "setting": best})
                job.record.put(f"tried/{alike[0].name}", tried)


def run(job: Job) -> None:
    torch.set_grad_enabled(False)
    rows = [row for row in ROWS if row.name in job.settings.rows]
    for name in dict.fromkeys(row.setup.checkpoint for row in rows):
        with job.record.attempt(name):
            time_model(job, name, [row for row in rows if row.setup.checkpoint == name])
        release_memory(torch_device(job))
