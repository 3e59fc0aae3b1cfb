"""A reply's tokens and log-probabilities, and where two replies part."""

from dataclasses import dataclass
from typing import Any

from server import Server
from vocabulary import token_id

# Log-probabilities are asked of this many likeliest tokens, besides the chosen one.
TOP = 2


@dataclass(frozen=True)
class Scored:
    """One position. The first of a prompt has no log-probabilities."""

    token: int
    logprob: float | None
    top: dict[int, float]


def scores(choice: Any) -> list[Scored]:
    """From a choice of a completion or a chat, whole or a piece of a stream."""
    logprobs = choice.get("logprobs") or {"content": []}
    if "content" in logprobs:
        rows = [
            (row["token"], row["logprob"], {other["token"]: other["logprob"] for other in row["top_logprobs"]})
            for row in logprobs["content"]
        ]
    else:
        rows = list(zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True))
    return [
        Scored(token_id(text), logprob, {token_id(other): value for other, value in (top or {}).items()})
        for text, logprob, top in rows
    ]


def streamed_scores(events: list[tuple[float, Any]]) -> list[Scored]:
    return [row for _, event in events for choice in event["choices"] for row in scores(choice)]


def ask(server: Server, prompt: list[int], max_tokens: int, **options: object) -> list[Scored]:
    reply = server.complete({"prompt": prompt, "max_tokens": max_tokens, "logprobs": TOP, **options})
    return scores(reply["choices"][0])


def rescore(server: Server, prompt: list[int], answer: list[Scored]) -> list[Scored]:
    """The answer's positions, computed as part of a prompt."""
    return ask(server, prompt + [row.token for row in answer], 0, echo=True)[len(prompt) :]


def difference(got: list[Scored], want: list[Scored]) -> str | None:
    """None if they have the same bits, which JSON's shortest digits preserve."""
    if not want or len(got) != len(want):
        return f"{len(got)} positions against {len(want)}"
    for position, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if ours != theirs:
            return f"position {position} of {len(want)} has {ours} against {theirs}"
    return None
