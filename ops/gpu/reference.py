"""The models of transformers with a checkpoint's weights, built where they run, and their log-probabilities."""

from typing import Any

import torch
from transformers import AttentionInterface
from weights import Weights, empty_model

HEADS_AT_ONCE = 4
ROWS_AT_ONCE = 512
Q8_BLOCK = 32


def attend_by_heads(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **options: Any
) -> tuple[torch.Tensor, None]:
    """Causal SDPA over a whole prompt, a few heads at a time, since in F32 it may hold all of their scores."""
    group = query.shape[1] // key.shape[1]
    inputs = (query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1))
    outputs = [
        torch.nn.functional.scaled_dot_product_attention(
            queries.contiguous(), keys.contiguous(), values.contiguous(), is_causal=True, scale=options["scaling"]
        )
        for queries, keys, values in zip(*(tensor.split(HEADS_AT_ONCE, 1) for tensor in inputs), strict=True)
    ]
    return torch.cat(outputs, 1).transpose(1, 2).contiguous(), None


AttentionInterface.register("by_heads", attend_by_heads)


def round_to_q8_0(matrix: torch.Tensor) -> torch.Tensor:
    """As GGML defines it: halves round away from zero, and the scale is stored as F16."""
    values = matrix.to(torch.float32, copy=True)
    for blocks in values.view(-1, Q8_BLOCK).split(1 << 20):
        scales = blocks.abs().amax(1, keepdim=True) / 127
        blocks.copy_((blocks.abs() * (1 / scales) + 0.5).floor() * blocks.sign() * scales.half().float())
    return values


def build_model(weights: Weights, dtype: torch.dtype, attention: str, q8_0: bool = False) -> Any:
    """`q8_0` rounds every matrix, which is what `--quantization q8_0` does to a dense model."""
    options = {"experts_implementation": "grouped_mm"} if "num_experts_per_tok" in weights.checkpoint.config else {}
    model = empty_model(weights.checkpoint, attn_implementation=attention, **options)

    def tensor(name: str) -> torch.Tensor:
        values = weights.values(name)
        if q8_0 and values.dim() == 2:
            values = round_to_q8_0(values)
        # Loading a checkpoint leaves this in F32 too.
        return values if name.endswith("correction_bias") else values.to(dtype)

    model.requires_grad_(False).load_state_dict({name: tensor(name) for name in model.state_dict()}, assign=True)
    # Its frequencies are no weights, and stay in F32.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(weights.device)
    return model.eval()


def log_probabilities(model: Any, tokens: list[int], asked: list[list[int]]) -> torch.Tensor:
    """Row i has those of the tokens `asked[i]`, after `tokens[: i + 1]`."""
    states = model.model(torch.tensor([tokens], device=model.device), use_cache=False).last_hidden_state[0]
    columns = torch.tensor(asked, device=model.device)
    pieces = zip(states[: len(asked)].split(ROWS_AT_ONCE), columns.split(ROWS_AT_ONCE), strict=True)
    return torch.cat([model.lm_head(rows).float().log_softmax(-1).gather(1, ids) for rows, ids in pieces]).cpu()


class Routing:
    """Counts the rows that each expert of a mixture's last layer gets, until it is read."""

    def __init__(self, model: Any) -> None:
        self._counts: torch.Tensor | None = None
        experts = getattr(model.model.layers[-1].mlp, "experts", None)
        self._hook = None if experts is None else experts.register_forward_pre_hook(self._count)

    def _count(self, experts: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        counts = inputs[1].flatten().bincount(minlength=experts.num_experts).cpu()
        self._counts = counts if self._counts is None else self._counts + counts

    def read(self) -> dict[str, float] | None:
        if self._hook is None or self._counts is None:
            return None
        self._hook.remove()
        busiest = self._counts.max() / self._counts.float().mean()
        return {"experts_used": int(self._counts.count_nonzero()), "busiest_over_mean": float(busiest)}
