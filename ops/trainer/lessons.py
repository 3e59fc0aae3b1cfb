"""Turns chats into what the head learns from: the trunk's hidden states, and its own odds for the next token."""

from pathlib import Path
from typing import Any

import torch
from chats import Chat
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

BATCH_TOKENS = 4000
TOP = 16

# One batch, padded on the right: `tokens`, `states`, `answer` (which tokens are the model's own), and for each of
# those, the trunk's `top_logits` for the token after it with their `top_columns` in the draft vocabulary.
Lesson = dict[str, Tensor]
Encoded = tuple[list[int], list[int]]


def encode(chats: list[Chat], tokenizer: Any) -> list[Encoded]:
    def ids(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    return [(ids(chat["prompt"]), ids(chat["answer"])) for chat in chats]


def commonest(encoded: list[Encoded], always: list[int], vocab: int, count: int) -> Tensor:
    """Among tokens seen equally often, lower ids win, since vocabularies list common tokens first."""
    counts = torch.bincount(torch.tensor([token for _, answer in encoded for token in answer]), minlength=vocab)
    counts[always] = counts.max() + 1
    return counts.argsort(descending=True, stable=True)[:count].sort().values


def batches(encoded: list[Encoded]) -> list[list[Encoded]]:
    """Chats of like length go together, so that little is padding."""
    groups: list[list[Encoded]] = [[]]
    for prompt, answer in sorted(encoded, key=lambda chat: len(chat[0]) + len(chat[1])):
        if groups[-1] and (len(groups[-1]) + 1) * (len(prompt) + len(answer)) > BATCH_TOKENS:
            groups.append([])
        groups[-1].append((prompt, answer))
    return groups


@torch.no_grad()
def prepare(folder: Path, encoded: list[Encoded], trunk: Any, draft_head: Tensor) -> list[Path]:
    """Writes each lesson to a file, unless it is already there."""
    folder.mkdir(exist_ok=True)
    groups = batches(encoded)
    paths = [folder / f"{number}.safetensors" for number in range(len(groups))]
    for path, group in zip(paths, tqdm(groups, "reading states", unit="batch"), strict=True):
        if path.exists():
            continue
        tokens = torch.zeros(len(group), sum(map(len, group[-1])), dtype=torch.long)
        own = torch.zeros_like(tokens, dtype=torch.bool)
        for row, (prompt, answer) in enumerate(group):
            tokens[row, : len(prompt) + len(answer)] = torch.tensor(prompt + answer)
            own[row, len(prompt) : len(prompt) + len(answer)] = True
        states = trunk(tokens.to(draft_head.device), use_cache=False).last_hidden_state
        top = (states[own].float() @ draft_head.T).topk(min(TOP, len(draft_head)))
        lesson = {"tokens": tokens, "answer": own, "states": states.bfloat16()}
        lesson |= {"top_logits": top.values, "top_columns": top.indices}
        save_file({name: tensor.cpu() for name, tensor in lesson.items()}, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return paths


def load(path: Path, device: torch.device) -> Lesson:
    return {name: tensor.to(device) for name, tensor in load_file(path).items()}
