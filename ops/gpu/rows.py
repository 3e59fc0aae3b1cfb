"""The speed rows, and the bytes and operations that their targets count."""

from dataclasses import dataclass
from typing import Literal

from shapes import Checkpoint, Size

ROUNDS = 3
DECODE_PROMPT = 32
BYTES_PER_WEIGHT = {"none": 2, "q8_0": 34 / 32}


@dataclass(frozen=True)
class Setup:
    checkpoint: str
    quantization: str = "none"
    stages: int = 1


@dataclass(frozen=True)
class Row:
    name: str
    description: str
    setup: Setup
    work: Literal["one stream", "streams", "prefill"]
    # A share of the copy bandwidth for decoding and of the product's rate for prefill, or of the row `against`.
    target: float
    against: str | None = None

    def streams(self, size: Size) -> int:
        return size.streams if self.work == "streams" else 1

    def prompt_length(self, size: Size) -> int:
        return {"one stream": DECODE_PROMPT, "streams": size.stream_context, "prefill": size.long_prompt}[self.work]


ROWS = [
    Row("G1", "8B, one stream", Setup("dense"), "one stream", 0.85),
    Row("G2", "8B, 32 streams", Setup("dense"), "streams", 0.80),
    Row("G3", "8B, prefill", Setup("dense"), "prefill", 0.75),
    Row("G4", "8B in Q8_0, one stream", Setup("dense", quantization="q8_0"), "one stream", 0.75),
    Row("G5", "30B-A3B, one stream", Setup("mixture"), "one stream", 0.60),
    Row("G6", "30B-A3B, prefill", Setup("mixture"), "prefill", 0.40),
    Row("G7", "8B on two stages, one stream", Setup("dense", stages=2), "one stream", 0.93, against="G1"),
]


def active_layer_weights(checkpoint: Checkpoint) -> int:
    """Those that one token is multiplied by, in all layers."""
    config = checkpoint.config
    attention = 2 * config["head_dim"] * (config["num_attention_heads"] + config["num_key_value_heads"])
    if "num_experts" in config:
        ffn = 3 * config["moe_intermediate_size"] * config["num_experts_per_tok"] + config["num_experts"]
    else:
        ffn = 3 * config["intermediate_size"]
    return int(checkpoint.layers * config["hidden_size"] * (attention + ffn))


def head_weights(checkpoint: Checkpoint) -> int:
    return int(checkpoint.vocab * checkpoint.config["hidden_size"])


def step_bytes(checkpoint: Checkpoint, quantization: str, cached_tokens: float) -> float:
    """What a step of decoding must read: the active weights once, and the 16-bit keys and values of all streams."""
    config = checkpoint.config
    token_bytes = checkpoint.layers * 2 * config["num_key_value_heads"] * config["head_dim"] * 2
    weights = active_layer_weights(checkpoint) + head_weights(checkpoint)
    return float(weights * BYTES_PER_WEIGHT[quantization] + cached_tokens * token_bytes)


def prefill_flops(checkpoint: Checkpoint, tokens: int) -> float:
    """With causal attention, which is half of the square, and the LM head for the last token only."""
    config = checkpoint.config
    attention = checkpoint.layers * 2 * config["num_attention_heads"] * config["head_dim"] * tokens * (tokens + 1)
    return float(2 * active_layer_weights(checkpoint) * tokens + 2 * head_weights(checkpoint) + attention)
