"""Times synthetic mixtures of experts of 5 GB against dense models that read the same bytes for a token.

    python3 ops/benchmark/experts.py

The checkpoints are written to a temporary folder. Nothing else should be running. Linux only.
"""

import argparse
import json
import math
import random
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from compare import DECODE, PREFILL, bench
from servers import HERE, Programs, Server, peak_megabytes

ROOT = HERE.parents[1]
# The layers of Qwen3-30B-A3B, with the vocabulary of a test fixture.
HIDDEN, HEADS, KV_HEADS, HEAD_DIM, EXPERTS, WIDTH, VOCAB = 2048, 32, 4, 128, 128, 768, 270
KV_TOKENS, BLOCK = 4096, 128
BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
LAYERS = {"F8_E4M3": 8, "BF16": 4}

Tensor = tuple[str, str, list[int]]


def tensors(dtype: str, dense_width: int | None) -> Iterator[Tensor]:
    def linear(name: str, outputs: int, inputs: int) -> Iterator[Tensor]:
        yield f"{name}_proj.weight", dtype, [outputs, inputs]
        if dtype == "F8_E4M3":
            yield f"{name}_proj.weight_scale_inv", "F32", [outputs // BLOCK, inputs // BLOCK]

    yield from [("model.embed_tokens.weight", "BF16", [VOCAB, HIDDEN]), ("model.norm.weight", "BF16", [HIDDEN])]
    for layer in (f"model.layers.{index}" for index in range(LAYERS[dtype])):
        for name in ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"):
            yield f"{layer}.{name}.weight", "BF16", [HEAD_DIM if "self_attn" in name else HIDDEN]
        for name, heads in [("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)]:
            yield from linear(f"{layer}.self_attn.{name}", heads * HEAD_DIM, HIDDEN)
        yield from linear(f"{layer}.self_attn.o", HIDDEN, HEADS * HEAD_DIM)
        yield f"{layer}.mlp.gate.weight", "BF16", [EXPERTS, HIDDEN]
        for ffn in [f"{layer}.mlp"] if dense_width else [f"{layer}.mlp.experts.{index}" for index in range(EXPERTS)]:
            width = dense_width or WIDTH
            yield from [*linear(f"{ffn}.gate", width, HIDDEN), *linear(f"{ffn}.up", width, HIDDEN)]
            yield from linear(f"{ffn}.down", HIDDEN, width)


def size(tensor: Tensor) -> int:
    return math.prod(tensor[2]) * BYTES[tensor[1]]


def write_weights(path: Path, index: list[Tensor]) -> None:
    """Each tensor is a random stretch of one random sequence."""
    chance, header, end = random.Random(0), {}, 0
    noise = struct.pack("<500009f", *(chance.gauss(0, 0.02) for _ in range(500_009)))
    values = {
        "BF16": memoryview(noise).cast("H")[1::2].tobytes() * 32,
        "F8_E4M3": bytes(byte & 0xBF for byte in chance.randbytes(500_009)) * 32,
        "F32": struct.pack("<f", 0.03) * 4096,
    }
    for name, dtype, shape in index:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size((name, dtype, shape))]}
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        for tensor in index:
            source = values[tensor[1]] if "norm" not in tensor[0] else b"\x80\x3f" * (HIDDEN + 2)
            start = 4 * chance.randrange((len(source) - size(tensor)) // 4)
            file.write(source[start : start + size(tensor)])


def write_config(folder: Path, dtype: str, chosen: int, is_dense: bool) -> None:
    config = {
        "model_type": "qwen3" if is_dense else "qwen3_moe",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": chosen * WIDTH,
        "moe_intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS[dtype],
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "num_experts": EXPERTS,
        "num_experts_per_tok": chosen,
        "tie_word_embeddings": True,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK] * 2} if dtype != "BF16" else None,
    }
    (folder / "config.json").write_text(json.dumps(config))


def measure(baton: Path, folder: Path, dtype: str, chosen: int, is_dense: bool) -> None:
    write_config(folder, dtype, chosen, is_dense)
    held, active = (folder / "model.safetensors").stat().st_size, sum(map(size, tensors(dtype, chosen * WIDTH)))
    with ExitStack() as stack:
        server, programs = Server(stack), Programs(baton, Path(), Path())
        flags = f"--stages 1 --threads 2 --device cpu --speculate off --no-prefix-cache --kv-cache-tokens {KV_TOKENS}"
        server.spawn(baton, "serve", folder, "--port", server.port, *flags.split())
        server.wait_until_ready()
        decode, prefill = (
            median(bench(programs, server, work, seed)[work.figure] for seed in (1, 2, 3)) for work in (DECODE, PREFILL)
        )
        peak = peak_megabytes(server.get("/cluster")["stages"][0]["pid"])
    limit = (1.15 * held + KV_TOKENS * LAYERS[dtype] * 4 * KV_HEADS * HEAD_DIM) / 1e6 + 100
    kind = "dense" if is_dense else f"{chosen} of {EXPERTS} experts"
    print(
        f"| {dtype}, {kind} | {held / 1e6:.0f} | {active / 1e6:.0f} | {decode:.1f} | {decode * active / 1e9:.1f} "
        f"| {prefill:.0f} | {peak:.0f} | {limit:.0f}{'' if peak <= limit else ', missed'} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baton", type=Path, default=ROOT / "target/release/baton")
    baton = parser.parse_args().baton
    columns = (
        "Model | Weights, MB | Used for a token | Decode, tokens/s | Used GB/s | Prefill | Peak resident MB | Limit"
    )
    print(f"| {columns} |\n" + "| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            shutil.copy(ROOT / "tests/fixtures/tiny/qwen3_moe" / file, folder)
        for dtype in LAYERS:
            for dense_width, counts in [(8 * WIDTH, [8]), (None, [8, 24])]:
                write_weights(folder / "model.safetensors", list(tensors(dtype, dense_width)))
                for chosen in counts:
                    measure(baton, folder, dtype, chosen, dense_width is not None)


if __name__ == "__main__":
    main()
