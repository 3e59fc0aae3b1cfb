"""The training loop, which can be stopped and resumed."""

import random
import time
from dataclasses import dataclass
from pathlib import Path

import lessons
import torch
from head import Head
from lessons import Lesson
from torch import Tensor
from tqdm import tqdm

TEACHER_TEMPERATURE = 0.7
WARM_UP_STEPS = 10
# In this last part of training, every other batch also takes the head's own guesses as input, as later drafts do.
CHAINED_SHARE = 0.3
SAVE_EVERY_S = 60


@dataclass
class Fitter:
    head: Head
    embedding: Tensor
    draft_head: Tensor
    paths: list[Path]
    mixed_precision: bool

    def lesson(self, index: int) -> Lesson:
        return lessons.load(self.paths[index], self.draft_head.device)

    def start(self, earlier: Path | None) -> None:
        sample = [self.lesson(index) for index in range(0, len(self.paths), len(self.paths) // 16 + 1)]
        tokens = torch.cat([each["tokens"][each["answer"]] for each in sample])
        states = torch.cat([each["states"][:, :-1][each["answer"][:, 1:]] for each in sample])
        next_states = torch.cat([each["states"][each["answer"]] for each in sample])
        self.head.start(self.embedding[tokens].float(), states.float(), next_states.float(), earlier)

    def loss(self, lesson: Lesson, chained: bool) -> tuple[Tensor, float]:
        """Also how often the first draft is the trunk's own favourite among the tokens that may be drafted."""
        embedded, states = self.embedding[lesson["tokens"][:, 1:]].float(), lesson["states"].float()
        own, odds = lesson["answer"][:, 1:], (lesson["top_logits"] / TEACHER_TEMPERATURE).softmax(-1)
        inputs, target, losses, hits = states[:, :-1], states[:, 1:][own], [], []
        for _ in range(1 + chained):
            with torch.autocast(states.device.type, torch.bfloat16, self.mixed_precision):
                guesses = self.head(embedded, inputs).float()
                logits = guesses[own] @ self.draft_head.T
            scores = logits.float().log_softmax(-1).gather(-1, lesson["top_columns"])
            losses.append(
                (guesses[own] - target).square().mean() / target.square().mean() - (odds * scores).sum(-1).mean()
            )
            hits.append((logits.argmax(-1) == lesson["top_columns"][:, 0]).float().mean().item())
            inputs = torch.cat([states[:, :1], torch.where(own[:, :-1, None], guesses[:, :-1], states[:, 1:-1])], 1)
        return torch.stack(losses).mean(), hits[0]

    def fit(self, checkpoint: Path, epochs: int, rate: float, earlier: Path | None) -> None:
        matrices = [weight for weight in self.head.parameters() if weight.dim() == 2]
        vectors = [weight for weight in self.head.parameters() if weight.dim() != 2]
        optimisers = [torch.optim.Muon(matrices, weight_decay=0.1), torch.optim.AdamW(vectors, weight_decay=0)]
        done = 0
        if checkpoint.exists():
            done, weights, states = torch.load(checkpoint, self.draft_head.device)
            self.head.load_state_dict(weights)
            for optimiser, state in zip(optimisers, states, strict=True):
                optimiser.load_state_dict(state)
        else:
            self.start(earlier)

        count, saved, recent = len(self.paths), time.monotonic(), None
        order = [index for epoch in range(epochs) for index in random.Random(epoch).sample(range(count), count)]
        bar = tqdm(range(done, len(order)), "training", len(order), initial=done, unit="batch")
        for step in bar:
            left = 1 - step / len(order)
            loss, hits = self.loss(self.lesson(order[step]), chained=left < CHAINED_SHARE and step % 2 == 0)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
            for optimiser, share in zip(optimisers, (1, 0.3), strict=True):
                optimiser.param_groups[0]["lr"] = rate * share * min(left, (step + 1) / WARM_UP_STEPS)
                optimiser.step()
                optimiser.zero_grad()
            recent = hits if recent is None else 0.95 * recent + 0.05 * hits
            bar.set_postfix_str(f"first drafts right in training: {recent:.1%}", refresh=False)
            if time.monotonic() > saved + SAVE_EVERY_S or step + 1 == len(order):
                states = [optimiser.state_dict() for optimiser in optimisers]
                torch.save((step + 1, self.head.state_dict(), states), checkpoint.with_suffix(".part"))
                checkpoint.with_suffix(".part").replace(checkpoint)
                saved = time.monotonic()
