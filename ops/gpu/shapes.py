"""The models that the run makes, as `config.json` describes them, and the sizes of the work that they are given."""

from dataclasses import dataclass, replace
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Config
    # The rows and columns that share a scale, if its matrices are stored as FP8.
    fp8_block: int | None = None

    @property
    def family(self) -> str:
        return str(self.config["model_type"])

    @property
    def layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def vocab(self) -> int:
        return int(self.config["vocab_size"])

    @property
    def has_mtp_head(self) -> bool:
        return "mtp_num_hidden_layers" in self.config or "num_nextn_predict_layers" in self.config

    def cut(self, name: str, layers: int) -> "Checkpoint":
        return replace(self, name=name, config=self.config | {"num_hidden_layers": layers})


COMMON = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "eos_token_id": 1}
QWEN3 = COMMON | {
    "vocab_size": 151_936,
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
QWEN3_8B = QWEN3 | {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_key_value_heads": 8,
}
QWEN3_30B_A3B = QWEN3 | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_5_9B = COMMON | {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mtp_num_hidden_layers": 1,
    "max_position_embeddings": 262_144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
# Three layers of its 61, and experts an eighth as wide, since one layer of the real ones takes 45 GB in F32.
DEEPSEEK_V3_CUT = COMMON | {
    "model_type": "deepseek_v3",
    "vocab_size": 129_280,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 2,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163_840,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}

# What the tiny size puts in place of these keys, in a config that has them.
TINY_SHAPE = {
    "vocab_size": 256,
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts": 8,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}


def shrink(config: Config) -> Config:
    tiny = {key: TINY_SHAPE.get(key, value) for key, value in config.items()}
    if "kv_lora_rank" in config:
        tiny |= {"num_hidden_layers": 3, "num_key_value_heads": tiny["num_attention_heads"]}
    if "mrope_section" in config["rope_parameters"]:
        tiny["rope_parameters"] = config["rope_parameters"] | {"mrope_section": [2, 1, 1]}
    return tiny


def checkpoints(configs: list[Config], fp8_block: int) -> dict[str, Checkpoint]:
    """Those whose names end in `-cut` have the whole one's widths and few layers."""
    dense, mixture, hybrid = map(Checkpoint, ("dense", "mixture", "hybrid"), configs)
    cut = [
        dense.cut("dense-cut", 3),
        mixture.cut("mixture-cut", 3),
        replace(mixture.cut("mixture-fp8-cut", 3), fp8_block=fp8_block),
        hybrid.cut("hybrid-cut", 4),
        Checkpoint("deepseek-cut", configs[3], fp8_block),
    ]
    return {checkpoint.name: checkpoint for checkpoint in [dense, mixture, hybrid, *cut]}


@dataclass(frozen=True)
class Variant:
    """A checkpoint, and how it is served, for the checks of accuracy and of the same bits."""

    name: str
    checkpoint: str
    quantization: str = "none"


VARIANTS = [
    Variant("dense", "dense-cut"),
    Variant("dense-q8_0", "dense-cut", "q8_0"),
    Variant("mixture", "mixture-cut"),
    Variant("mixture-fp8", "mixture-fp8-cut"),
    Variant("hybrid", "hybrid-cut"),
    Variant("deepseek", "deepseek-cut"),
]


@dataclass(frozen=True)
class Size:
    """Lengths are in tokens."""

    checkpoints: dict[str, Checkpoint]
    # Of a server that shares the card.
    context: int
    short_prompt: int
    long_prompt: int
    # Long enough for whole steps of every chunk size that is tried.
    chunked_prompt: int
    answer: int
    # Largest first. They reach every size of kernel, even if the scheduler cuts each in two.
    batches: tuple[int, ...]
    streams: int
    stream_context: int
    timed_tokens: int
    copy_bytes: int
    product_side: int


CONFIGS = [QWEN3_8B, QWEN3_30B_A3B, QWEN3_5_9B, DEEPSEEK_V3_CUT]
SIZES = {
    "real": Size(
        checkpoints(CONFIGS, fp8_block=128),
        context=8192,
        short_prompt=200,
        long_prompt=8000,
        chunked_prompt=2300,
        answer=64,
        batches=(140, 96, 48, 24, 12, 3),
        streams=32,
        stream_context=1000,
        timed_tokens=96,
        copy_bytes=4 << 30,
        product_side=8192,
    ),
    "tiny": Size(
        checkpoints([shrink(config) for config in CONFIGS], fp8_block=32),
        context=2048,
        short_prompt=40,
        long_prompt=300,
        chunked_prompt=130,
        answer=24,
        batches=(20, 3),
        streams=4,
        stream_context=40,
        timed_tokens=12,
        copy_bytes=1 << 24,
        product_side=256,
    ),
}
