"""Baton's log-probabilities against those of transformers in F32, with its own error in BF16 as the yardstick."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from answers import TOP, Scored, ask
from card import release_memory, torch_device
from job import Job
from publish import checkpoint_folder
from reference import Routing, build_model, log_probabilities
from server import serving, sharing
from shapes import VARIANTS, Variant
from vocabulary import random_prompt
from weights import Weights

# A near tie between experts that falls the other way gives one position a large error, in any implementation. So the
# median is held closely to the yardstick's, and the large errors only by their number and their largest.
MEDIAN_FACTOR = 1.5
OUTLIER_MEDIANS = 4
OUTLIER_FACTOR = 1.5
LARGEST_FACTOR = 3.0
# Of the likeliest token, on average. Below it the logits would be too flat to show a fault.
LEAST_TOP_PROBABILITY = 0.05

Answers = dict[str, list[Scored]]


def served_answers(job: Job, variant: Variant, folder: Path) -> Answers:
    """For each context, the scores of a prompt followed by those of the tokens decoded after it."""
    vocab, size = job.size.checkpoints[variant.checkpoint].vocab, job.size
    flags = sharing(job, sequences=8) | {"--speculate": "off", "--quantization": variant.quantization}
    with serving(job, variant.name, folder, flags) as server:
        lengths = {"short": size.short_prompt, "long": size.long_prompt}
        return {name: ask(server, random_prompt(vocab, n), size.answer, echo=True) for name, n in lengths.items()}


def asked_tokens(row: Scored) -> list[int]:
    return [row.token, *sorted(row.top, key=lambda token: -row.top[token])[:TOP]]


def served_values(answer: list[Scored]) -> torch.Tensor:
    rows = [[row.logprob, *(row.top[token] for token in asked_tokens(row)[1:])] for row in answer[1:]]
    return torch.tensor(rows, dtype=torch.float32)


def reference_values(job: Job, variant: Variant, answers: Answers, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    weights = Weights(job.size.checkpoints[variant.checkpoint], torch_device(job))
    model = build_model(weights, dtype, "by_heads", q8_0=variant.quantization == "q8_0")
    routing = Routing(model)
    values = {
        name: log_probabilities(model, [row.token for row in answer], [asked_tokens(row) for row in answer[1:]])
        for name, answer in answers.items()
    }
    if (spread := routing.read()) and dtype == torch.float32:
        job.record.put(f"{variant.name}/routing", spread)
    return values


def judge(job: Job, name: str, ours: torch.Tensor, yardstick: torch.Tensor, largest_allowed: float) -> None:
    """The arguments hold each position's error."""
    medians = [float(errors.median()) for errors in (ours, yardstick)]
    outliers: list[float] = [int((errors > OUTLIER_MEDIANS * medians[1]).sum()) for errors in (ours, yardstick)]
    largest = [float(errors.max()) for errors in (ours, yardstick)]
    # The terms with a root allow for chance among few positions.
    median_allowed = medians[1] * (MEDIAN_FACTOR + 2 / math.sqrt(len(ours)))
    outliers_allowed = OUTLIER_FACTOR * outliers[1] + 3 * math.sqrt(outliers[1] + 1) + 0.005 * len(ours)
    figures: dict[str, list[float]] = {"median": medians, "outliers": outliers, "largest": largest}
    job.record.put(name, {"positions": len(ours), **figures})
    for what, allowed in {"median": median_allowed, "outliers": outliers_allowed, "largest": largest_allowed}.items():
        got, theirs = figures[what]
        job.record.check(got <= allowed, f"{name}: {what} of {got:.3g} against {theirs:.3g} for transformers in BF16")


def compare(job: Job, variant: Variant, answers: Answers) -> None:
    truth = reference_values(job, variant, answers, torch.float32)
    release_memory(torch_device(job))
    rounded = reference_values(job, variant, answers, torch.bfloat16)
    ours = {name: (served_values(answer) - truth[name]).abs().amax(1) for name, answer in answers.items()}
    yardstick = {name: (rounded[name] - truth[name]).abs().amax(1) for name in answers}

    sharpness = float(truth["long"][:, 1].exp().mean())
    job.record.put(f"{variant.name}/top_probability", sharpness)
    job.record.check(sharpness > LEAST_TOP_PROBABILITY, f"{variant.name}: Baton's likeliest tokens are unlikely")
    largest_allowed = LARGEST_FACTOR * max(float(errors.max()) for errors in yardstick.values())
    answer = job.size.answer
    for name in answers:
        for phase, positions in (("prompt", slice(None, -answer)), ("decoded", slice(-answer, None))):
            key = f"{variant.name}/{name}_{phase}"
            judge(job, key, ours[name][positions], yardstick[name][positions], largest_allowed)


def run(job: Job) -> None:
    torch.set_grad_enabled(False)
    # cuDNN would convolve F32 in TF32, and takes seconds to load and to plan.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    job.record.put("errors", "each pair is Baton, then transformers in BF16; nats from transformers in F32")
    asked: dict[Variant, Future[Answers]] = {}
    with ThreadPoolExecutor(2) as pool:
        for variant in VARIANTS:
            if variant.name in job.settings.models:
                with job.record.attempt(variant.name):
                    folder = checkpoint_folder(job, variant.checkpoint)
                    asked[variant] = pool.submit(served_answers, job, variant, folder)
        for variant, answers in asked.items():
            with job.record.attempt(variant.name):
                compare(job, variant, answers.result())
            release_memory(torch_device(job))
