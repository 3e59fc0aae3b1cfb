"""Seeded random weights that behave like a trained model's: sharp logits, selective attention and even routing.

Each tensor depends only on its name, the config and the kind of device, so the reference makes its own copy.
"""

import copy
import math
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from shapes import Checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

EMBEDDING = "model.embed_tokens.weight"
LOGIT_DEVIATION = 4.0
# Scores have about this deviation, at which a query attends to a few dozen keys of 8,000.
SCORE_DEVIATION = 2.3
# Attention averages tokens. At a gain of 1 they grow alike from layer to layer, and all go to the same experts.
ATTENTION_GAIN = 0.7
# About what a layer adds to the variance of the residual stream, which starts at 1.
LAYER_VARIANCE = 0.5
# Of the MTP block's results, so that it only disturbs the head's guess.
MTP_BLOCK_GAIN = 0.3
FP8_DEVIATION, FP8_LARGEST = 64.0, 448.0


@dataclass(frozen=True)
class Stored:
    """A tensor as a checkpoint has it. For FP8, each of `scales` multiplies a square block."""

    tensor: torch.Tensor
    scales: torch.Tensor | None = None


def empty_model(checkpoint: Checkpoint, **options: str) -> Any:
    """The model of transformers, with no memory behind its tensors."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(checkpoint.config)), **options)


def tensor_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """The trunk by the names in transformers, and any MTP head by Qwen's."""
    shapes = {name: tuple(tensor.shape) for name, tensor in empty_model(checkpoint).state_dict().items()}
    if checkpoint.has_mtp_head:
        last, hidden = f"model.layers.{checkpoint.layers - 1}.", checkpoint.config["hidden_size"]
        shapes |= {name.replace(last, "mtp.layers.0."): shape for name, shape in shapes.items() if last in name}
        shapes |= {f"mtp.{norm}.weight": (hidden,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        shapes["mtp.fc.weight"] = (hidden, 2 * hidden)
    return shapes


class Weights:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self.shapes = tensor_shapes(checkpoint)

    def is_fp8(self, name: str) -> bool:
        return self.checkpoint.fp8_block is not None and "_proj" in name

    def stored_bytes(self, name: str) -> int:
        return math.prod(self.shapes[name]) * (1 if self.is_fp8(name) else 2)

    def stored(self, name: str) -> Stored:
        shape = self.shapes[name]
        if len(shape) == 1:
            return Stored(self._vector(name))
        if name == EMBEDDING:
            return Stored(self._normal(name, 1.0))
        if name == "lm_head.weight":
            return Stored(self._lm_head(name))
        if name == "mtp.fc.weight":
            # It passes the embedding on, which comes first, with a little of everything else.
            matrix = self._normal(name, MTP_BLOCK_GAIN / math.sqrt(shape[-1]))
            matrix.diagonal().add_(1)
            return Stored(matrix)
        deviation = self._gain(name) / math.sqrt(shape[-1])
        return self._fp8(name, deviation) if self.is_fp8(name) else Stored(self._normal(name, deviation))

    def values(self, name: str) -> torch.Tensor:
        """Exactly what the stored tensor stands for."""
        stored, block = self.stored(name), self.checkpoint.fp8_block
        if stored.scales is None or block is None:
            return stored.tensor
        values = stored.tensor.float()
        scales = stored.scales.float().repeat_interleave(block, -2)[..., : values.shape[-2], :]
        for index, columns in enumerate(values.split(block, -1)):
            columns.mul_(scales[..., index, None])
        return values

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))

    def _normal(self, name: str, deviation: float, mean: float = 0.0) -> torch.Tensor:
        tensor = torch.empty(self.shapes[name], dtype=torch.bfloat16, device=self.device)
        return tensor.normal_(mean, deviation, generator=self._generator(name))

    def _uniform(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.rand(shape, dtype=torch.float32, device=self.device, generator=self._generator(f"{name} uniform"))

    def _vector(self, name: str) -> torch.Tensor:
        if name.endswith("A_log"):
            # Heads remember from ten tokens to a thousand.
            return self._normal(name, 1.2, mean=-4.5)
        if name.endswith("dt_bias"):
            return self._normal(name, 0.3)
        if name.endswith("correction_bias"):
            return self._normal(name, 0.01).float()
        scale = math.sqrt(SCORE_DEVIATION) if name.endswith(("q_norm.weight", "k_norm.weight")) else 1.0
        adds_one = self.checkpoint.family == "qwen3_5_text" and "linear_attn" not in name
        # Away from 1, so that a norm's weights can't be left out unseen.
        return self._normal(name, 0.15 * scale, mean=scale - adds_one)

    def _gain(self, name: str) -> float:
        block_gain = MTP_BLOCK_GAIN if name.startswith("mtp.") else 1.0
        if name.endswith(("o_proj.weight", "out_proj.weight")):
            return block_gain * ATTENTION_GAIN
        if name.endswith("experts.down_proj") and self.checkpoint.family == "qwen3_moe":
            # A weighted mean of experts is smaller than each.
            return math.sqrt(self.checkpoint.config["num_experts_per_tok"] / 2)
        return block_gain if "down_proj" in name else 1.0

    def _fp8(self, name: str, deviation: float) -> Stored:
        *experts, rows, columns = self.shapes[name]
        block = self.checkpoint.fp8_block or 1
        codes = self._normal(name, FP8_DEVIATION).clamp_(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn)
        # Scales differ more than random weights would make them, so that the wrong one shows.
        spread = 0.5 + self._uniform(name, (*experts, math.ceil(rows / block), math.ceil(columns / block)))
        scales = spread * (deviation / FP8_DEVIATION)
        return Stored(codes, scales if self.checkpoint.family == "deepseek_v3" else scales.bfloat16())

    def _lm_head(self, name: str) -> torch.Tensor:
        """With an MTP head, row t + 1 leans towards token t's embedding, by an amount that differs from row to row.

        The head then nearly always drafts t + 1 after t, and the trunk, in which little of the embedding is left by
        the last layer, agrees about half of the time.
        """
        vocab, hidden = self.shapes[name]
        rows = self._normal(name, 1.0)
        if self.checkpoint.has_mtp_head:
            embedding_share = 1 / math.sqrt(1 + LAYER_VARIANCE * self.checkpoint.layers)
            # The cosine at which the logit of t + 1 equals the largest of the others.
            even = math.sqrt(2 * math.log(vocab) / hidden) / embedding_share
            cosines = (even * (0.3 + 1.6 * self._uniform(name, (vocab - 1, 1)))).clamp(max=1)
            rows[1:].mul_((1 - cosines**2).sqrt().bfloat16())
            rows[1:].addcmul_(self._normal(EMBEDDING, 1.0)[:-1], cosines.bfloat16())
        return rows.mul_(LOGIT_DEVIATION / math.sqrt(hidden))
